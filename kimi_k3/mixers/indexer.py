"""K3.1's indexer: a small attention that scores the earlier positions for each token, and keeps the best.

    score[t, s] = sum over heads j of weight[t, j] * max(0, query[t, j] . key[s]) / sqrt(heads * size)

The choice has no gradient. Among equal scores the lower position wins, and no position is kept by right, not even the
token's own.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config, IndexerConfig
from kimi_k3.kernels import Kernels, Matrix, matmul, matmuls, target
from kimi_k3.kernels.blocks import in_blocks
from kimi_k3.mixers.cache import Keys
from kimi_k3.ops import einsum, rms_norm, top_k, tuned, widen
from kimi_k3.segments import Segments
from kimi_k3.tensor_specs import Scope

QUERY_BLOCK, KEY_BLOCK = 32, 512  # that the definition scores at once

Spans = Int[Array, "tokens 2"]  # each row's first key, with the caches laid end to end, and its number of keys


class Indexed(NamedTuple):
    """What each token gives the indexer. Its queries are made only if it has keys to drop."""

    key: Float[Array, "tokens size"]
    query_latent: Float[Array, "tokens rank"]
    head_weights: Float[Array, "tokens heads"]


class Choice(NamedTuple):
    kept: Int[Array, "tokens k"]  # ascending, and then -1
    is_finite: Bool[Array, "tokens"]  # whether all that the row gave the indexer was


@register_dataclass
@dataclass(frozen=True)
class Indexer:
    query: Matrix
    key: Matrix
    key_gain: Float[Array, "size"]
    key_bias: Float[Array, "size"]
    head_weights: Matrix

    @classmethod
    def specs(cls, config: Config, scope: Scope) -> Self:
        sizes = sizes_of(config)
        return cls(
            query=scope.matrix("wq_b", sizes.heads * sizes.head_size, config.mla.query_rank or 0, "indexer"),
            key=scope.matrix("wk", sizes.head_size, config.width, "indexer"),
            key_gain=scope.gain("k_norm", sizes.head_size),
            key_bias=scope.bias("k_norm", sizes.head_size),
            head_weights=scope.matrix("weights_proj", sizes.heads, config.width, "indexer"),
        )

    @jax.named_scope("indexer")
    def project(
        self, config: Config, x: Float[Array, "tokens width"], query_latent: Float[Array, "tokens rank"]
    ) -> Indexed:
        """The key's norm is a LayerNorm."""
        key, head_weights = matmuls(x, self.key, self.head_weights)
        centred = widen(key) - _sum_by_halves(widen(key)) / key.shape[1]
        normed = rms_norm(centred, self.key_gain, sizes_of(config).eps, self.key.kernels) + self.key_bias
        return jax.lax.stop_gradient(Indexed(normed.astype(x.dtype), query_latent, head_weights))

    @jax.named_scope("indexer")
    def choose(self, config: Config, indexed: Indexed, segments: Segments, keys: Keys) -> Choice:
        """Each row's best positions. `keys` are the indexer's own, and k is at most their capacity."""
        k = min(sizes_of(config).top_k, keys.entries.shape[1])
        spans = keys.spans(segments)
        drops = spans[:, 1] > k
        order = jnp.arange(k, dtype=jnp.int32)
        everything = Choice(jnp.where(order < spans[:, 1:], order, -1), jnp.isfinite(indexed.key).all(axis=1))

        def the_best() -> Choice:
            queries = self._queries(indexed.query_latent)
            dropping = spans.at[:, 1].multiply(drops)
            best = best_keys(queries, indexed.head_weights, keys.entries, dropping, k, self.key.kernels)
            is_finite = jnp.isfinite(queries).all(axis=(1, 2)) & jnp.isfinite(indexed.head_weights).all(axis=1)
            return Choice(jnp.where(drops[:, None], best, everything.kept), everything.is_finite & (is_finite | ~drops))

        if k == keys.entries.shape[1]:
            return everything
        if segments.is_decoding and target.platform() == "gpu":  # where the host would wait for the `cond`
            return the_best()
        return jax.lax.cond(drops.any(), the_best, lambda: everything)

    def scores(self, indexed: Indexed, spans: Spans, keys: Keys) -> Float[Array, "tokens capacity"]:
        """For a capture. The choice never holds them all."""
        return index_scores(self._queries(indexed.query_latent), indexed.head_weights, keys.entries, spans)

    def _queries(self, query_latent: Float[Array, "tokens rank"]) -> Float[Array, "tokens heads size"]:
        return matmul(query_latent, self.query).reshape(len(query_latent), -1, len(self.key_gain))


def sizes_of(config: Config) -> IndexerConfig:
    assert config.indexer
    return config.indexer


def best_keys(
    queries: Float[Array, "tokens heads size"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "caches capacity size"],
    spans: Spans,
    k: int,
    kernels: Kernels,
) -> Int[Array, "tokens k"]:
    """In ascending order. A row has more than k keys, or else none, and then its result is undefined."""

    def definition(queries: Array, weights: Array, keys: Array, spans: Array) -> Array:
        def of_block(queries: Array, weights: Array, spans: Array) -> Array:
            return jnp.sort(top_k(index_scores(queries, weights, keys, spans), k), axis=1)

        return in_blocks(of_block, QUERY_BLOCK, queries, weights, spans)

    arguments = jax.lax.stop_gradient((queries, weights, keys, spans))
    return tuned(kernels.choose_keys and partial(kernels.choose_keys, k=k), definition, *arguments)


def index_scores(
    queries: Float[Array, "tokens heads size"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "caches capacity size"],
    spans: Spans,
) -> Float[Array, "tokens capacity"]:
    """Those past a row's keys are -inf. Blocks of one shape keep the bits from depending on the capacity."""
    _, heads, size = queries.shape
    capacity = keys.shape[1]
    first, count = spans[:, :1], spans[:, 1:]

    def of_block(start: Int[Array, ""]) -> Float[Array, "tokens block"]:
        positions = start + jnp.arange(KEY_BLOCK, dtype=jnp.int32)
        block = keys.reshape(-1, size).at[first + positions].get(mode="clip")
        products = einsum(widen(queries), widen(block), "tokens heads size, tokens keys size -> tokens heads keys")
        scores = _sum_by_halves(widen(weights)[..., None] * jnp.maximum(products, 0))[:, 0] * (heads * size) ** -0.5
        scores = jnp.where(scores == 0, 0, scores)  # or -0.0 would rank below it
        return jnp.where(positions < count, scores, -jnp.inf)

    blocks = jax.lax.map(of_block, jnp.arange(0, capacity, KEY_BLOCK, dtype=jnp.int32))
    return blocks.swapaxes(0, 1).reshape(len(queries), -1)[:, :capacity]


def _sum_by_halves(values: Float[Array, "tokens count *rest"]) -> Float[Array, "tokens 1 *rest"]:
    """XLA would choose the order of a sum by the number of tokens."""
    count = values.shape[1]
    padding = (1 << (count - 1).bit_length()) - count
    values = jnp.pad(values, [(0, 0), (0, padding), *[(0, 0)] * (values.ndim - 2)])
    while values.shape[1] > 1:
        values = jnp.add(*jnp.split(values, 2, axis=1))
    return values
