"""`Replay`: the routing policy that chooses the experts of an earlier run."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.ops import top_k
from kimi_k3.router import Scores, weigh
from kimi_k3.sites import Lengths, key_of
from kimi_k3.traced import is_concrete_array

RUNS = (
    "Replay takes the result of `logits`, `activations` or `forward`, or of any call with "
    "capture='expert_ids,expert_weights'"
)
LESS = 0.9999  # weights whose sum is below this share of the whole were not renormalised
FROM_THE_START = "Replay needs the routes of a sequence's tokens from its first on"


class Replay:
    """At each position it chooses the experts that `run` chose there, and weighs them by the present scores.

    model.logits(prompt, policy=Replay(model.logits(prompt)), edits=edit)  # the edit's effect with the routes held

    The tokens need not be the same. Those that are generated past the run's end choose their own best experts, as
    many as the run had in that layer.
    """

    def __init__(self, run: Any) -> None:
        ids, weights = _routes_of(run)
        self._ids = jnp.asarray(ids, jnp.int32)  # [MoE layers, tokens, k]
        self._is_used = jnp.asarray(weights) != 0
        self._counts = self._is_used.sum(axis=2).max(axis=1)  # each layer's k
        self._least_sums = jnp.asarray(weights).sum(axis=2).min(axis=1)  # of a token's weights, in each layer
        self._highest = int(np.max(ids)) if isinstance(ids, np.ndarray) else 0

    def __call__(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        layers, tokens, k = self._ids.shape
        if layers > len(config.moe_layers) or self._highest >= config.moe.experts:
            raise K3Error(
                f"The run to replay is another model's: it has {layers} layers with experts, and chose expert "
                f"{self._highest}. This one has {len(config.moe_layers)}, with {config.moe.experts} each."
            )
        if scores.positions is None:
            raise K3Error("Replay needs the tokens' positions.")
        place = jnp.asarray(np.searchsorted(config.moe_layers, np.arange(config.layers)))[scores.layer]
        positions = jnp.minimum(scores.positions, tokens - 1)
        is_past = scores.positions[:, None] >= tokens
        ids = jnp.where(is_past, top_k(scores.selection, k), self._ids[place, positions])
        keep = jnp.where(is_past, jnp.arange(k) < self._counts[place], self._is_used[place, positions])
        is_lone = (self._counts[place] == 1) & (self._least_sums[place] < LESS * config.moe.scaling)  # as under k@3=1
        plain = config.moe.scaling * jnp.where(keep, jnp.take_along_axis(scores.affinity, ids, axis=-1), 0)
        return ids, jnp.where(is_lone, plain, weigh(config, scores, ids, keep))

    def require_suited(self, moe_layers: int, lengths: Sequence[Lengths]) -> None:
        layers, tokens, _ = self._ids.shape
        if layers < moe_layers:
            raise K3Error(f"The run to replay has routes for {layers} layers, and this model needs {moe_layers}.")
        if (longest := max(lengths).prompt) > tokens:
            raise K3Error(f"The run to replay has {tokens} tokens, and the prompt has {longest}.")


def _routes_of(run: Any) -> tuple[Any, Any]:
    if routings := getattr(run, "routings", None):
        if is_concrete_array(positions := routings[0].scores.positions) and positions[0]:
            raise K3Error(f"{FROM_THE_START}. This run went on from a state, at position {positions[0]}.")
        return jnp.stack([one.ids for one in routings]), jnp.stack([one.weights for one in routings])
    if len(getattr(run, "expert_ids", ())):
        return np.array(run.expert_ids), np.array(run.expert_weights)
    if any(key.startswith(("expert_ids@", "expert_weights@")) for key in getattr(run, "_captured_in_part", ())):
        raise K3Error(f"{FROM_THE_START}. Capture expert_ids and expert_weights without `positions` or `reduce`.")
    captured = getattr(run, "captured", {})
    layers = sorted(int(key.partition("@")[2]) for key in captured if key.startswith("expert_ids@"))
    routes: list[Any] = [
        [captured.get(key_of(site, layer)) for layer in layers] for site in ("expert_ids", "expert_weights")
    ]
    shapes = {np.shape(array) for arrays in routes for array in arrays}
    if len(shapes) != 1 or len(shapes.pop()) != 2:
        raise K3Error(f"{RUNS}. This {type(run).__name__} has no such routes.")
    return np.stack(routes[0]), np.stack(routes[1])
