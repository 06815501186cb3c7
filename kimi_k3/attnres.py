"""Attention residuals: each token attends over its own earlier blocks in place of summing them all."""

from dataclasses import dataclass, field, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import PLAIN, Kernels
from kimi_k3.kernels.formats import STATIC
from kimi_k3.ops import rms_norm, tuned, widen
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import stage


@register_dataclass
@dataclass(frozen=True)
class MixWeights:
    norm: Float[Array, "width"]
    query: Float[Array, "1 width"]


@register_dataclass
@dataclass(frozen=True)
class TapWeights:
    """How a sublayer reads the stream: an AttnRes mix, then a norm."""

    mix: MixWeights | None
    norm: Float[Array, "width"]


@register_dataclass
@dataclass(frozen=True)
class Stream:
    """What tokens carry from layer to layer.

    The bank has its final size from the start and `layer` is data, so all layers of a kind share one
    compiled program. A row of zeros, which is padding, stays zero.
    """

    total: Float[Array, "tokens width"]  # the running sum of the current block
    bank: Float[Array, "depth tokens width"]  # the embedding, then the sums of the finished blocks
    layer: Int[Array, ""]  # attention layers entered so far
    kernels: Kernels = field(metadata=STATIC)  # that mix and normalise it

    def add(self, update: Float[Array, "tokens width"]) -> Self:
        return replace(self, total=self.total + update)

    def without_bank(self) -> Self:
        """For a layer's second half, which would only hand the bank back."""
        return replace(self, bank=cast(Array, None))


@stage()
def begin(config: Config, embeddings: Float[Array, "tokens width"], kernels: Kernels = PLAIN) -> Stream:
    bank = jnp.zeros((config.bank_size, *embeddings.shape), embeddings.dtype)
    return Stream(embeddings, bank, jnp.int32(0), kernels)


def tap(
    config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES, site: str = ""
) -> Float[Array, "tokens width"]:
    return rms_norm(mix(config, weights.mix, stream, sites, site), weights.norm, config.eps, stream.kernels)


@jax.named_scope("mix")
def mix(
    config: Config, weights: MixWeights | None, stream: Stream, sites: Sites = NO_SITES, site: str = ""
) -> Float[Array, "tokens width"]:
    """Attend over depth: a softmax blend of the banked blocks and the running sum. Its weights are the `site`."""
    if weights is None or config.block_size is None:
        return stream.total
    banked = -(-stream.layer // config.block_size)

    def definition(bank: Array, banked: Array, total: Array, gain: Array, query: Array) -> Array:
        return _blend(_shares(config, bank, banked, total, gain, query), bank, total)

    total = sites.apart(stream.total)  # which the site would be a second reader of
    arguments = stream.bank, banked, total, weights.norm, weights.query
    mixed = sites.apart(tuned(stream.kernels.blend, definition, *arguments, eps=config.eps))
    if not sites.wants(site):
        return mixed

    bank, total, gain, query = sites.apart((stream.bank, total, weights.norm, weights.query))  # to share no work

    def shares_of(bank: Array, total: Array) -> Array:
        return _shares(config, bank.swapaxes(0, 1), banked, total, gain, query).T

    def blend(shares: Array, bank: Array, total: Array) -> Array:
        return _blend((shares * _filled(config, banked)).T, bank.swapaxes(0, 1), total)

    by_token = bank.swapaxes(0, 1), total
    return sites.redone(site, mixed, sites.by_token(shares_of, *by_token), blend, *by_token)


def _shares(
    config: Config,
    bank: Float[Array, "depth tokens width"],
    banked: Int[Array, ""],
    total: Float[Array, "tokens width"],
    gain: Float[Array, "width"],
    query: Float[Array, "1 width"],
) -> Float[Array, "depth+1 tokens"]:
    values = widen(jnp.concatenate([bank, total[None]]))
    scores = jnp.sum(rms_norm(values, gain, config.eps) * query, axis=-1)
    return jax.nn.softmax(scores, axis=0, where=_filled(config, banked)[:, None])


def _filled(config: Config, banked: Int[Array, ""]) -> Bool[Array, "depth+1"]:
    return jnp.append(jnp.arange(config.bank_size) < banked, True)


def _blend(
    shares: Float[Array, "depth+1 tokens"],
    bank: Float[Array, "depth tokens width"],
    total: Float[Array, "tokens width"],
) -> Float[Array, "tokens width"]:
    return jnp.sum(shares[..., None] * widen(jnp.concatenate([bank, total[None]])), axis=0).astype(total.dtype)


def starts_block(config: Config, layer: int) -> bool:
    return config.block_size is not None and layer % config.block_size == 0


@stage(overwrites=["stream"])
def bank_sum(config: Config, stream: Stream) -> Stream:
    """Before a layer that starts a block. `mix` sees the new entry only once that layer has been entered.

    Within a stage that every layer runs, this would copy the whole bank each time.
    """
    assert config.block_size is not None
    block = stream.layer // config.block_size
    return replace(stream, bank=jax.lax.dynamic_update_index_in_dim(stream.bank, stream.total, block, axis=0))


def enter_layer(config: Config, stream: Stream) -> Stream:
    """Count a layer. At the start of a block, the running sum begins again."""
    if config.block_size is not None:
        stream = replace(stream, total=jnp.where(stream.layer % config.block_size == 0, 0, stream.total))
    return replace(stream, layer=stream.layer + 1)
