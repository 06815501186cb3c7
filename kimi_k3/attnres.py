"""Attention residuals: each token attends over its own earlier blocks in place of summing them all."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.ops import rms_norm, widen


@register_dataclass
@dataclass(frozen=True)
class MixWeights:
    norm: Float[Array, "width"]
    query: Float[Array, "1 width"]


@register_dataclass
@dataclass(frozen=True)
class Stream:
    """What consecutive tokens of one sequence carry from layer to layer.

    The bank has its final size from the start and `layer` is data, so all layers of a kind share one
    compiled program. Rows past `length` are padding and stay zero.
    """

    total: Float[Array, "tokens width"]  # the running sum of the current block
    bank: Float[Array, "depth tokens width"]  # the embedding, then the sums of the finished blocks
    layer: Int[Array, ""]  # attention layers entered so far
    length: Int[Array, ""]

    @property
    def valid(self) -> Bool[Array, "tokens"]:
        return jnp.arange(len(self.total)) < self.length

    def add(self, update: Float[Array, "tokens width"]) -> Self:
        return replace(self, total=self.total + update)


def begin(config: Config, embeddings: Float[Array, "tokens width"], length: Int[Array, ""] | int) -> Stream:
    bank = jnp.zeros((config.bank_size, *embeddings.shape), embeddings.dtype)
    return Stream(embeddings, bank, jnp.int32(0), jnp.int32(length))


@jax.named_scope("mix")
def mix(config: Config, weights: MixWeights | None, stream: Stream) -> Float[Array, "tokens width"]:
    """Attend over depth: a softmax blend of the banked blocks and the running sum."""
    if weights is None or config.block_size is None:
        return stream.total
    values = widen(jnp.concatenate([stream.bank, stream.total[None]]))
    filled = jnp.append(jnp.arange(config.bank_size) * config.block_size < stream.layer, True)
    scores = jnp.sum(rms_norm(values, weights.norm, config.eps) * weights.query, axis=-1, keepdims=True)
    blend = jax.nn.softmax(scores, axis=0, where=filled[:, None, None])
    return jnp.sum(blend * values, axis=0).astype(stream.total.dtype)


def enter_layer(config: Config, stream: Stream) -> Stream:
    """Count a layer. At the start of a block, bank the running sum and begin a new one."""
    if config.block_size is not None:
        block, starts = stream.layer // config.block_size, stream.layer % config.block_size == 0
        entry = jnp.where(starts, stream.total, stream.bank[block])
        bank = jax.lax.dynamic_update_index_in_dim(stream.bank, entry, block, axis=0)
        stream = replace(stream, bank=bank, total=jnp.where(starts, 0, stream.total))
    return replace(stream, layer=stream.layer + 1)
