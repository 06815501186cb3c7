"""The stages of a layer's first half, for any kind of attention."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float

from kimi_k3.attnres import Stream, TapWeights, enter_layer, tap
from kimi_k3.config import Config
from kimi_k3.kernels import matmul
from kimi_k3.mixers import Mixer
from kimi_k3.mixers.interface import SITE_NAMES, States
from kimi_k3.segments import Segments, Stacked, stacked, unstacked
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import stage


@register_dataclass
@dataclass(frozen=True)
class AttentionWeights:
    before: TapWeights
    mixer: Mixer
    after: TapWeights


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
    states: States | Stacked,
    heads: Float[Array, "rows channels"] | None = None,
    sites: Sites = NO_SITES,
) -> tuple[Float[Array, "rows channels"], States | Stacked]:
    """The one stage in which tokens meet. Rows outside the segments keep what `heads` has, or are zeros."""
    each = unstacked(states.states) if isinstance(states, Stacked) else states
    values, after = mixer.attend(config, projected, segments, each, sites)
    if heads is not None:
        values = jnp.where(segments.live[:, None], values, heads)
    return values, Stacked(stacked(after)) if after and isinstance(states, Stacked) else after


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
