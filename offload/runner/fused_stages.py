"""Several stages in one call, for a GPU: it runs a decoded token's stage in less time than the host takes to call it.

Barriers keep XLA from fusing one stage with the next, so the bits are those of the separate calls.
"""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float, Int

from kimi_k3 import model, moe
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.experts import gpu_stages
from kimi_k3.offload.runner.stages import stage
from kimi_k3.ops import MLPWeights
from kimi_k3.router import TopK

# Each stage's function, for use inside another.
_before, _attend = inspect.unwrap(stages.before_attention), inspect.unwrap(stages.attend)
_route, _check = inspect.unwrap(stages.route), inspect.unwrap(stages.first_non_finite)
_apart = jax.lax.optimization_barrier
Check = tuple[Int[Array, "rows"], Int[Array, ""]]  # what `first_non_finite` has found so far, and the layer


def _attend_several(
    config: Config,
    weights: model.Mixer,
    projected: model.Projected,
    places: Int[Array, "chunks 2"],
    rows: int,
    heads: Float[Array, "all channels"],
    states: list[model.LayerState],
) -> tuple[Float[Array, "all channels"], list[model.LayerState]]:
    """A chunk of each of several sequences."""
    after = []
    for place, state in zip(places, states, strict=True):
        heads, state = _attend(config, *_apart((weights, projected, place)), rows, heads, state)
        heads = _apart(heads)
        after.append(state)
    return heads, after


attend_several = stage(
    _attend_several, static_argnames=("config", "rows"), donate_argnames=("heads", "states"), keep_unused=True
)


@partial(stage, static_argnames=("config", "rows"), donate_argnames=("stream", "states"), keep_unused=True)
def attention(
    config: Config,
    weights: model.AttentionWeights,
    stream: Stream,
    places: Int[Array, "chunks 2"],
    rows: int,
    states: list[model.LayerState],
) -> tuple[Stream, Float[Array, "all width"], list[model.LayerState]]:
    """The first half of a layer, for a whole group."""
    stream, *inside = _before(config, weights, stream)
    total, layer, projected, heads = _apart((stream.total, stream.layer, *inside))
    heads, states = _attend_several(config, weights.mixer, projected, places, rows, heads, states)
    return *model.after_attention(config, weights, replace(stream, total=total, layer=layer), heads), states


def _route_and_prepare(config: Config, policy: TopK, weights: moe.MoEWeights, x: Array, live: Array) -> tuple[Any, ...]:
    return *_route(config, policy, weights.router, x, live, len(x)), *moe.prepare(config, weights, _apart(x))


def _combine(
    config: Config,
    weights: moe.MoEWeights,
    stream: Stream,
    sums: list[Array],
    shared: Array,
    logits: Array,
    check: Check,
) -> tuple[Stream, Int[Array, "rows"]]:
    """`sums` has the routed experts' sum, or the GPU's part of it and the CPU's."""
    stream = moe.combine(config, weights, stream, _apart(sum(sums[1:], sums[0])), shared)
    return stream, _check(*check, _apart(stream.total), (logits, weights.router.bias))


route_and_prepare = stage(_route_and_prepare, static_argnames=("config", "policy"))
combine = stage(_combine, static_argnames="config", donate_argnames="stream")


@partial(stage, static_argnames=("config", "policy"), donate_argnames="stream")
def resident_mixture(
    config: Config,
    policy: TopK,
    weights: moe.MoEWeights,
    experts: MLPWeights,
    stream: Stream,
    x: Float[Array, "rows width"],
    live: Int[Array, "rows"],
    check: Check,
) -> tuple[Stream, Int[Array, "rows"], Int[Array, ""]]:
    """The second half of a decoded layer whose experts are all in a stack. The last result counts those used."""
    logits, choice, z, shared = _apart(_route_and_prepare(config, policy, weights, x, live))
    total, used = gpu_stages.apply_whole_stack(config, experts, gpu_stages.Inputs(z, *choice))
    return *_combine(config, weights, stream, [total], shared, logits, check), used
