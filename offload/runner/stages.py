"""The model's functions, compiled one by one so that weights can be paged between them.

Weights are arguments, so a stage compiles once for each kind of layer and shape of chunk, whatever the depth.
One that is `hooked` also takes captures and edits, as `sites=`, and compiles again for each kind of those.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimi_k3 import attnres, kda, model, moe, router, vision
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels import backend
from kimi_k3.ops import widen
from kimi_k3.sites import NO_SITES, At, Sites, hooked

OPTIONS = {
    "xla_allow_excess_precision": False,  # or what is rounded to bf16 would depend on what XLA fuses
    # A GPU's kernels are otherwise chosen by timing them, and another choice rounds differently.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}

Place = Int[Array, "2"]  # a chunk's first row in its group, and its number of tokens


class _ByBackEnd:
    """A stage on a Mac, where the CPU takes XLA's options and the GPU's plugins do not."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        update_wrapper(self, function, updated=())
        self._on_xla = jax.jit(function, compiler_options=OPTIONS, **options)
        self._on_plugin = jax.jit(function, **options)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._chosen()(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen(), name)

    def lower(self, *arguments: Any, **keywords: Any) -> Any:
        return self._chosen().lower(*arguments, **keywords)

    def trace(self, *arguments: Any, **keywords: Any) -> Any:
        return self._chosen().trace(*arguments, **keywords)

    def _chosen(self) -> Any:
        return self._on_xla if backend.platform() in backend.FULL else self._on_plugin


stage: Any = partial(jax.jit, compiler_options=OPTIONS) if sys.platform == "linux" else _ByBackEnd

begin = stage(attnres.begin, static_argnames=("config", "kernels"))
bank_sum = stage(attnres.bank_sum, static_argnames="config", donate_argnames="stream")
init_layer_state = stage(model.init_layer_state, static_argnums=(0, 1, 2, 3))
repeat_step = stage(kda.repeat_step, static_argnames="kernels", donate_argnames="memory")
embedded = stage(hooked(model.embedded), donate_argnames="stream")
after_attention = stage(hooked(model.after_attention), static_argnames="config", donate_argnames="stream")
router_logits = stage(router.router_logits)
prepare = stage(hooked(moe.prepare), static_argnames="config")
visit_experts = stage(hooked(moe.visit_experts))
combine = stage(hooked(moe.combine), static_argnames="config", donate_argnames="stream")
dense = stage(hooked(model.dense), static_argnames="config", donate_argnames="stream")
lens = stage(hooked(model.lens), static_argnames="config")
unembed = stage(model.unembed)
embed_patches = stage(vision.embed)
vision_block = stage(vision.block, static_argnames="config", donate_argnames="x")
project = stage(vision.project, static_argnames="config")
add = stage(partial(jax.tree.map, jnp.add))
copy = stage(partial(jax.tree.map, jnp.copy))


@partial(stage, static_argnames="dtype")
def look_up(table: Float[Array, "tokens width"], places: Int[Array, "rows"], dtype: Any) -> Float[Array, "rows width"]:
    """A place past the end gives zeros."""
    return table.at[places].get(mode="fill", fill_value=0).astype(dtype)


@partial(stage, static_argnames="config", donate_argnames="stream")
@hooked
def before_attention(
    config: Config, weights: model.AttentionWeights, stream: Stream, sites: Sites = NO_SITES
) -> tuple[Stream, model.Projected, Float[Array, "rows channels"]]:
    """The last result is empty, for `attend` to fill."""
    heads = jnp.zeros((len(stream.total), weights.mixer.output.shape[1]), stream.total.dtype)
    return *model.before_attention(config, weights, stream, sites), widen(heads)


@partial(stage, static_argnames=("config", "rows"), donate_argnames=("heads", "state"))
@hooked
def attend(
    config: Config,
    weights: model.Mixer,
    projected: model.Projected,
    place: Place,
    rows: int,
    heads: Float[Array, "all channels"],
    state: model.LayerState,
    sites: Sites = NO_SITES,
) -> tuple[Float[Array, "all channels"], model.LayerState]:
    """Fill in one chunk's rows of its group's heads."""
    own = jax.tree.map(partial(_rows_of, start=place[0], rows=rows), projected)
    values, state = model.attend(config, weights, own, jnp.arange(rows) < place[1], state, sites)
    return jax.lax.dynamic_update_slice_in_dim(heads, values, place[0], axis=0), state


def _rows_of(stacked: Array, start: Int[Array, ""], rows: int) -> Array:
    """As integers, since XLA's CPU back end would widen the whole of a bf16 array before slicing it."""
    if len(stacked) == rows or stacked.dtype != jnp.bfloat16:
        return jax.lax.dynamic_slice_in_dim(stacked, start, rows)
    return jax.lax.dynamic_slice_in_dim(stacked.view(jnp.uint16), start, rows).view(jnp.bfloat16)


@partial(stage, static_argnames=("config", "policy", "rows"))
@hooked
def choose(
    config: Config,
    policy: router.Policy,
    bias: Float[Array, "experts"],
    logits: Float[Array, "all experts"],
    place: Place,
    rows: int,
    at: At,
    sites: Sites = NO_SITES,
) -> router.Routing:
    """A policy sees one chunk, with all its padding, wherever the chunk lies in its group."""
    order = jnp.arange(rows)
    own = logits.at[jnp.where(order < place[1], place[0] + order, len(logits))].get(mode="fill", fill_value=0)
    routing = router.choose(config, policy, bias, own, at, sites)
    return replace(routing, scores=replace(routing.scores, tokens=None, positions=None))  # so that none need be sent


@partial(stage, static_argnames=("config", "policy", "chunks"))
def route(
    config: Config, policy: router.TopK, weights: router.RouterWeights, x: Array, live: Int[Array, "rows"], chunks: int
) -> tuple[Float[Array, "rows experts"], tuple[Int[Array, "rows k"], Float[Array, "rows k"]]]:
    """The router's logits and the choices of a group of equal chunks. Rows that are not `live` get weights of 0.

    Each chunk is weighed by itself, since XLA's sums follow an array's shape.
    """
    apart, at = jax.lax.optimization_barrier, At(0, live, live)
    logits = apart(router.router_logits(weights, x))
    routing = router.choose(config, policy, weights.bias, logits, at)
    each = zip(*(jnp.split(own, chunks) for own in apart((routing.scores.affinity, routing.ids))), strict=True)
    weighed = [apart(router.weigh(config, replace(routing.scores, affinity=own), ids)) for own, ids in each]
    return logits, (routing.ids, jnp.where(live[:, None], jnp.concatenate(weighed), 0))


@stage
@hooked
def visit_shared(output: Float[Array, "rows width"], sites: Sites = NO_SITES) -> Float[Array, "rows width"]:
    return sites("shared_out", output)


@partial(stage, static_argnames="config")
def replay(config: Config, routing: router.Routing, ids: Int[Array, "rows k"]) -> router.Routing:
    """Another sequence's choice of experts, weighted by this one's scores."""
    return router.Routing(ids, router.weigh(config, routing.scores, ids), routing.scores)


@partial(stage, static_argnames="config")
def reweigh(
    config: Config, routing: router.Routing, weights: Float[Array, "rows k"], affinity: Float[Array, "rows experts"]
) -> router.Routing:
    """After `replay`, for a policy with weights of its own: the other sequence's, changed as the scores have."""
    theirs = replace(routing.scores, affinity=affinity)
    new, old = (router.weigh(config, scores, routing.ids, weights != 0) for scores in (routing.scores, theirs))
    return replace(routing, weights=jnp.where(old != 0, weights * (new / old), 0).astype(routing.weights.dtype))


stack_slots = stage(partial(jnp.stack, axis=1))
put_rows = stage(partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)
get_rows = stage(partial(jax.lax.dynamic_slice_in_dim, axis=0), static_argnums=2)


@partial(stage, donate_argnames="pool")
def put_columns(pool: Float[Array, "pool columns"], parts: list[Any], start: Int[Array, ""]) -> Array:
    """Write `parts` side by side into the pool from row `start`, converted to the pool's type."""
    rows = jnp.concatenate([part.astype(pool.dtype) for part in parts], axis=1)
    return jax.lax.dynamic_update_slice_in_dim(pool, rows, start, axis=0)


@partial(stage, static_argnums=(2, 3, 4))
def get_columns(pool: Float[Array, "pool all"], start: Int[Array, ""], rows: int, columns: int, dtype: str) -> Array:
    return jax.lax.dynamic_slice_in_dim(pool, start, rows)[:, :columns].astype(dtype)


@partial(stage, static_argnames="config")
@hooked
def final(
    config: Config, weights: model.TapWeights, stream: Stream, rows: Int[Array, "rows"], sites: Sites = NO_SITES
) -> Float[Array, "rows width"]:
    """Those rows of the head's input. One past the end is zeros, which cost the CPU's kernels nothing."""
    return model.final(config, weights, stream, sites).at[rows].get(mode="fill", fill_value=0)


@stage
def first_non_finite(
    first: Int[Array, "rows"],
    layer: Int[Array, ""],
    values: Float[Array, "rows size"],
    scores: tuple[Array, Array] | None,
) -> Int[Array, "rows"]:
    """For each row, the first layer with a non-finite value, or -1.

    `scores` are the router's logits and bias, since a NaN among them may not reach the stream.
    """
    sound = jnp.isfinite(values).all(axis=-1)
    if scores is not None:
        sound &= ~jnp.isnan(scores[0] + scores[1]).any(axis=-1)
    return jnp.where(sound | (first >= 0), first, layer)
