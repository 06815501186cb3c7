"""The stages of a layer's first half, for any kind of attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.attnres import Stream, TapWeights, enter_layer, tap
from kimi_k3.config import Config
from kimi_k3.kernels import matmul
from kimi_k3.kernels.formats import STATIC
from kimi_k3.mixers import Mixer, State
from kimi_k3.mixers.interface import SITE_NAMES
from kimi_k3.ops import widen
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import stage


@register_dataclass
@dataclass(frozen=True)
class AttentionWeights:
    before: TapWeights
    mixer: Mixer
    after: TapWeights


@register_dataclass
@dataclass(frozen=True)
class Segments:
    """Runs of rows that belong to different sequences. Without `places`, all the rows are one sequence's tokens."""

    places: Int[Array, "segments 2"] | None = None  # each one's first row, and its number of tokens
    rows: int = field(default=0, metadata=STATIC)  # of each one, with its padding


@stage(sites=["attn_mix", "attn_in"], overwrites=["stream"])
@jax.named_scope("before_attention")
def before_attention(
    config: Config, weights: AttentionWeights, stream: Stream, sites: Sites = NO_SITES
) -> tuple[Stream, Any]:
    """Mix and normalise the stream, and project each row for the mixer."""
    x = sites("attn_in", tap(config, weights.before, stream, sites, "attn_mix"))
    projected = weights.mixer.project(config, x)
    return enter_layer(config, stream), projected


@stage(sites=SITE_NAMES, overwrites=["states", "heads"])
@jax.named_scope("attend")
def attend(
    config: Config,
    mixer: Mixer,
    projected: Any,
    segments: Segments,
    states: Sequence[State],
    heads: Float[Array, "rows channels"] | None = None,
    sites: Sites = NO_SITES,
) -> tuple[Float[Array, "rows channels"], list[State]]:
    """The one stage in which tokens meet. Rows outside the segments keep what `heads` has, or are zeros."""
    if segments.places is None:
        every_row = jnp.ones(len(jax.tree.leaves(projected)[0]), bool)
        values, state = mixer.attend(config, projected, every_row, states[0], sites)
        return values, [state]
    heads = empty_heads(mixer, projected) if heads is None else heads
    # XLA must not share work between segments, or a sequence's bits would depend on its neighbours.
    apart = jax.lax.optimization_barrier if len(states) > 1 else lambda values: values
    new_states = []
    for place, state in zip(segments.places, states, strict=True):
        weights, all_rows, place = apart((mixer, projected, place))
        rows = jax.tree.map(partial(_rows_of, start=place[0], rows=segments.rows), all_rows)
        values, state = weights.attend(config, rows, jnp.arange(segments.rows) < place[1], state, sites)
        heads = apart(jax.lax.dynamic_update_slice_in_dim(heads, values, place[0], axis=0))
        new_states.append(state)
    return heads, new_states


def empty_heads(mixer: Mixer, projected: Any) -> Float[Array, "rows channels"]:
    like = jax.tree.leaves(projected)[0]
    return widen(jnp.zeros((len(like), mixer.output.shape[1]), like.dtype))


def _rows_of(stacked: Array, start: Int[Array, ""], rows: int) -> Array:
    """As integers, since XLA's CPU back end would widen the whole of a bf16 array before slicing it."""
    if len(stacked) == rows or stacked.dtype != jnp.bfloat16:
        return jax.lax.dynamic_slice_in_dim(stacked, start, rows)
    return jax.lax.dynamic_slice_in_dim(stacked.view(jnp.uint16), start, rows).view(jnp.bfloat16)


@stage(sites=["attn_out", "mlp_mix", "mlp_in"], overwrites=["stream"])
@jax.named_scope("after_attention")
def after_attention(
    config: Config,
    weights: AttentionWeights,
    stream: Stream,
    heads: Float[Array, "rows channels"],
    sites: Sites = NO_SITES,
) -> tuple[Stream, Float[Array, "rows width"]]:
    """Returns the stream, and the input of the layer's second half."""
    stream = add_attention(weights.mixer, stream, heads, sites)
    return stream, mlp_input(config, weights.after, stream, sites)


@stage(sites=["attn_out"])
def add_attention(
    mixer: Mixer, stream: Stream, heads: Float[Array, "rows channels"], sites: Sites = NO_SITES
) -> Stream:
    return stream.add(sites("attn_out", matmul(heads.astype(stream.total.dtype), mixer.output)))


@stage(sites=["mlp_mix", "mlp_in"])
def mlp_input(
    config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES
) -> Float[Array, "rows width"]:
    return sites("mlp_in", tap(config, weights, stream, sites, "mlp_mix"))
