"""The captures and edits of one call of `forward`: a `Visit` for each layer, and what the user asked for of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from kimi_k3.captures import CaptureLike, resolve
from kimi_k3.config import Config
from kimi_k3.edits import Edit, needs_lengths, require_clear_rows, trace_edits
from kimi_k3.errors import K3Error
from kimi_k3.hooks import Visit, reads_of
from kimi_k3.index_k import IndexK
from kimi_k3.router import Policy, Scores, TopK
from kimi_k3.sites import OF_KEYS, OF_QUERIES, At, Hooks, Lengths
from kimi_k3.stages import TRAITS, Stage, traceable
from kimi_k3.symbolic.layers import at_of
from kimi_k3.traced import is_concrete_array, kept_value


class Visits:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        index_k: IndexK,
        at: At,
        dtype: DTypeLike,
        capture: CaptureLike,
        edits: Sequence[Edit],
        keys: int | None,
    ) -> None:
        """`keys` is how many of them a site in OF_KEYS has. With None it has the state's capacity."""
        count = len(at.tokens)
        self._at = at
        self._keys = keys
        self._wanted = [(wanted, wanted.capture.rows(count, count)) for wanted in resolve(config, capture)]
        k = _count_k(config, policy, at) if edits else 0
        edits_by_layer = trace_edits(config, edits, [count], k, dtype, index_k=index_k)[count]
        lengths = Lengths(*[jnp.full(count, at.positions[-1] + 1)] * 2) if needs_lengths(edits) else None
        if keys is not None:
            require_clear_rows(edits, [Lengths(count, count)])
        asked = [rows for wanted, rows in self._wanted if wanted.site in OF_QUERIES]
        self._queries: Any = np.unique(np.concatenate(asked)) if asked else None
        checked = frozenset[str]() if isinstance(policy, TopK) else frozenset({"expert_ids"})
        self._visits = []
        for layer in range(config.layers):
            layer_edits = edits_by_layer.get(layer, {})
            where = at._replace(layer=layer)
            sites = self._captured_in(layer)
            hooks = Hooks(
                sites,
                layer_edits,
                reads_of(layer_edits),
                at=where,
                queries=self._queries,
                lengths=lengths,
                checked=checked,
            )
            self._visits.append(Visit(layer, hooks, _require))

    def wants(self, layer: int, site: str) -> bool:
        return site in self._captured_in(layer)

    def compiled(self, layer: int, stage: Stage, *arguments: Any) -> Any:
        """Run a stage or a part as one program. Layers of one kind that have the same hooks are traced once."""
        return self._visits[layer].run(stage, _compiled(stage), *arguments)

    def eager(self, layer: int, stage: Stage, *arguments: Any) -> Any:
        return self._visits[layer].run(stage, traceable(stage), *arguments)

    def captured(self) -> dict[str, Array]:
        captured = {}
        for wanted, rows in self._wanted:
            value = self._visits[wanted.layer].values[wanted.site]
            value = value[np.searchsorted(self._queries, rows) if wanted.site in OF_QUERIES else rows]
            if wanted.site in OF_KEYS:
                value = value[..., : self._keys]
            at = at_of(wanted.layer, self._at.positions[rows], self._at.tokens[rows])
            try:
                captured[wanted.key] = wanted.capture.reduce(value, at) if wanted.capture.reduce else value
            except jax.errors.UnexpectedTracerError as error:
                raise kept_value(f"The reduction of {wanted.capture.site}") from error
        return captured

    def _captured_in(self, layer: int) -> frozenset[str]:
        return frozenset(wanted.site for wanted, _ in self._wanted if wanted.layer == layer)


def _require(is_sound: Array, complaint: str) -> None:
    if is_concrete_array(is_sound) and not np.all(np.asarray(is_sound)):  # under `jit` it cannot be known
        raise K3Error(complaint)


@functools.cache
def _compiled(stage: Stage) -> Callable[..., Any]:
    return jax.jit(traceable(stage), static_argnums=TRAITS[stage].static)


def _count_k(config: Config, policy: Policy, at: At) -> int:
    if not config.moe_layers:
        return 0
    scores = jnp.zeros((len(at.tokens), config.moe.experts))
    layer: Any = np.int32(config.moe_layers[0])
    outline = Scores(scores, scores, layer, at.tokens, at.positions, jnp.zeros((len(scores), config.width)))
    return jax.eval_shape(lambda: policy(config, outline))[0].shape[1]
