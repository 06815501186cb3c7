"""The second stage: really zeroing or patching each top claim, as the arms of one sweep."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.edits import Edit
from kimi_k3.experiments.attribution.estimates import PATCHES, UPDATES, Estimates, Key
from kimi_k3.experiments.attribution.objective import Terms
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.offload.generation.logprobs import Scorer
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.router import Policy, Scores, TopK
from kimi_k3.stateful import StatefulPolicy

GROUPS = {"experts": ("expert",), "heads": ("head",), "layers": UPDATES, "tokens": ("token",), "patches": PATCHES}


def arm_for(study: Study, spec: RunSpec, found: Estimates, claim: Key, by_token: bool) -> Arm:
    (kind, layer, index), config = claim, study.config
    if kind == "expert":
        return Arm(str(claim), spec.with_policy(config, _without(spec.policy, layer, index), is_ours=True))
    if kind == "head":
        edit = Edit.zero(f"attn_heads@{layer}", index=index)
    elif kind in UPDATES:
        edit = Edit.zero(f"{kind}@{layer}")
    elif kind in PATCHES:
        vector = np.array([found.patches[claim]], np.float32)
        edit = Edit.replace(f"{UPDATES[PATCHES.index(kind)]}@{layer}", vector, positions=[index])
    elif by_token:
        edit = Edit("embedding", lambda value, at: jnp.where(at.tokens[:, None] == np.array([index]), 0, value))
    else:
        edit = Edit.zero("embedding", positions=[index])
    return Arm(str(claim), spec.with_edits(config, edit, study.runtime.settings.chunk_rows))


def _without(frozen: TopK | FrozenPolicy, layer: int, expert: int) -> Policy:
    """The expert's weight is 0, and no other takes its place."""
    given = frozen.function if isinstance(frozen, FrozenPolicy) else frozen
    function: Any = given.step if isinstance(given, StatefulPolicy) else given

    def without(config: Config, scores: Scores, *state: Any) -> Any:
        ids, weights, *after = function(config, scores, *state)
        return ids, jnp.where((scores.layer == layer) & (ids == expert), 0, weights), *after

    return StatefulPolicy(without, given.initial) if isinstance(given, StatefulPolicy) else without


class Values(Collector):
    """Stores each document's part of the objective under each arm."""

    def __init__(self, terms: list[Terms], last_only: bool) -> None:
        self._terms, self._last_only = terms, last_only
        self._scorers: dict[Place, tuple[Terms, Scorer]] = {}

    def first_logit(self, length: int) -> int:
        return length - 1 if self._last_only else 0

    def add_logits(self, starts: dict[Place, int], first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        for place, start in starts.items():
            self._add(place, first_token, np.asarray(logits)[start:])

    def _add(self, place: Place, first_token: int, logits: NDArray[np.float32]) -> None:
        chunk, terms = place.chunk, self._terms[place.document]
        if place not in self._scorers:
            own = terms.only((chunk.position <= terms.positions) & (terms.positions < chunk.stop))
            self._scorers[place] = own, Scorer(own.tokens, 0)
        own, scorer = self._scorers[place]
        scorer.add(first_token, logits[own.positions - (chunk.stop - chunk.logit_rows)])

    def tabulate_logits(self) -> Tables:
        scorers, self._scorers = self._scorers, {}
        rows = [
            {
                "document": place.document,
                "arm": place.arm,
                "value": float(own.weights @ [s.logprob for s in scorer.results()]),
            }
            for place, (own, scorer) in scorers.items()
            if not place.is_repeat
        ]
        return {"values": [pa.Table.from_pylist(rows)]} if rows else {}


def effects(study: Study, arms: int) -> list[float]:
    """Each arm's objective less the baseline's."""
    totals = np.zeros(arms)
    for part in study.store.parts("values"):
        np.add.at(totals, part["arm"].to_numpy(), part["value"].to_numpy())
    return (totals[1:] - totals[0]).tolist()
