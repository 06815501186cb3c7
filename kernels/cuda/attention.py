"""Flash attention for the packed rows of MLA prompts.

With hundreds of queries, it is less work to expand the cache into each head's keys and values than to attend in the
latent's own space. So a block of the cache is expanded, and then folded into a running softmax, and then the next.

In float32, both sides of a product have several terms. Two float16 a side take three products where three bf16 take
six, so queries, keys, values and shares are scaled by powers of two into float16's range. The shared key has no bound
that is known beforehand, and keeps its bf16 terms.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda import terms, tiled_product
from kimi_k3.kernels.cuda.products import PROMPT
from kimi_k3.kernels.cuda.terms import Terms
from kimi_k3.kernels.cuda.tiles import (
    Run,
    Schedule,
    Span,
    count_up,
    divide,
    exp2,
    is_hopper,
    launch,
    padded,
    read,
    settled,
    side,
    write,
)
from kimi_k3.kernels.formats import Adapted, Dense, Matrix, base_of, unscaled

EXPANDED_KEYS = 4096  # at a time
# In one sum on the tensor cores. They truncate as they add, so values of one sign lose 1e-8 of their sum for each key.
SUMMED_KEYS: dict[Callable[[Array], Terms], int] = {terms.rounded: 4096, terms.split_halves: 512}
EXPANDING = {"bfloat16": PROMPT, "float32": PROMPT._replace(columns=32)}


class Blocks(NamedTuple):
    queries: int
    keys: int
    schedule: Schedule


# For Hopper, and then for other GPUs.
BLOCKS = {
    "bfloat16": (Blocks(128, 64, Schedule(8, 3)), Blocks(64, 32, Schedule(4, 2))),
    "float32": (Blocks(128, 64, Schedule(8, 1)), Blocks(32, 16, Schedule(2, 1))),
}


class Softmax(NamedTuple):
    """Over the keys so far. Scores are in bits, since the GPU's exponential has base 2."""

    peak: Float[Array, "heads tokens"]
    mass: Float[Array, "heads tokens"]
    weighted: Float[Array, "heads tokens value"]


class Queries(NamedTuple):
    own: Terms  # [heads, tokens, key]
    shared: Terms  # [heads, tokens, shared]
    unit: Float[Array, "heads tokens"]  # that both have been divided by


class Tiles(NamedTuple):
    """The queries that each program takes. They belong to one segment."""

    row: Int[Array, "tiles"]  # the first
    tokens: Int[Array, "tiles"]
    first_key: Int[Array, "tiles"]  # of their sequence
    position: Int[Array, "tiles"]  # of the first


def attend(
    own: Float[Array, "tokens heads key"],
    shared: Float[Array, "tokens heads shared"],
    caches: Float[Array, "caches capacity entry"],
    segments: Int[Array, "segments 4"],
    expand: Matrix,
    longest: Float[Array, ""],
) -> Float[Array, "tokens heads value"]:
    """Causal attention within each segment, which has the fields of `Tiles`. Padding gives NaN.

    Keys are counted with the caches laid end to end. No latent is longer than `longest`.
    """
    cache, tiles = _end_to_end(caches, Tiles(*segments.T))
    (tokens, heads, key_size), latent_size, tiling = own.shape, expand.shape[1], EXPANDING[cache.dtype.name]
    expansion = _Expansion(expand, cache.dtype)
    parts = expansion.weights, expansion.scales, expansion.lengths
    weights, scales, lengths = (part.reshape(heads, -1, *part.shape[1:]) for part in parts)
    value_size, is_exact = weights.shape[1] - key_size, cache.dtype == jnp.float32
    size, split = side(max(key_size, value_size)), terms.split_halves if is_exact else terms.rounded
    blocks = BLOCKS[cache.dtype.name][not (is_hopper() and size <= 128)]
    if is_exact:
        fit = terms.fitting(longest * lengths)
        weights, scales = weights * fit[..., None].astype(weights.dtype), scales / fit
    weights = jnp.stack([padded(part, 1, size) for part in jnp.split(weights, [key_size], axis=1)], axis=1)

    tiles = _cut(tiles, tokens, blocks.queries)
    own, shared = (x.swapaxes(0, 1) for x in (own * scales[:, :key_size], shared))
    fit = terms.fitting(jnp.abs(own).max(axis=-1, keepdims=True)) if is_exact else jnp.ones_like(own[..., :1])
    shared = padded(shared * fit, 2, side(shared.shape[2])).astype(cache.dtype)
    queries = Queries(split(padded(own * fit, 2, size)), terms.split(shared), math.log2(math.e) / fit[..., 0])

    keys = min(EXPANDED_KEYS, len(cache) + -len(cache) % tiling.rows)
    cache = padded(cache, 0, len(cache) + -len(cache) % keys)

    def include(number: Array, softmax: Softmax) -> Softmax:
        latents, shared_keys = jnp.split(jax.lax.dynamic_slice_in_dim(cache, number * keys, keys), [latent_size], 1)
        here = tiles._replace(first_key=tiles.first_key - number * keys)
        tops = jnp.arange(0, keys, tiling.rows)[:, None]
        is_seen = (here.tokens > 0) & (here.first_key < tops + tiling.rows)
        is_seen &= tops < here.first_key + here.position + here.tokens
        owners = jnp.where(is_seen.any(axis=1), 0, -1).astype(jnp.int32)
        stack = Dense(weights.reshape(1, -1, weights.shape[-1]))
        each = terms.split(expansion.inputs(latents, tiling))
        expanded = tiled_product.multiply(each, stack, len(each), owners, tiling, split)
        entries = expanded, terms.split(padded(shared_keys, 1, shared.shape[2]))
        return _fold(softmax, queries, entries, here, split, blocks)

    softmax = jax.lax.fori_loop(0, len(cache) // keys, include, _empty(heads, tokens, size))
    return (softmax.weighted / softmax.mass[..., None]).swapaxes(0, 1)[..., :value_size] * scales[:, key_size:]


class _Expansion:
    """The matrix from latents to keys and values. An adapter's `b` is more columns of it, which meet `latents @ a.T`.

    They come last, so with zeros there every sum keeps its bits.
    """

    def __init__(self, expand: Matrix | Adapted, dtype: Any) -> None:
        self.weights, self.scales = unscaled(base_of(expand))
        self.lengths = jnp.linalg.norm(self.weights.astype(jnp.float32), axis=-1)  # a bound, for a latent of length 1
        self._a = None
        if isinstance(expand, Adapted):
            b = expand.b / self.scales[:, None]
            b_terms = [b] if self.weights.dtype == jnp.float32 else terms.split(b.astype(dtype))
            self.weights = jnp.concatenate([self.weights, *b_terms], axis=1)
            self.lengths += jnp.sum(jnp.abs(b) * jnp.linalg.norm(expand.a, axis=1), axis=1)
            self._a, self._copies = Dense(expand.a[None]), len(b_terms)

    def inputs(self, latents: Float[Array, "keys latent"], tiling: Any) -> Float[Array, "keys columns"]:
        if self._a is None:
            return latents
        each = terms.split(latents)
        [[low]] = tiled_product.multiply(each, self._a, len(each), None, tiling)
        return jnp.concatenate([latents, *[low.astype(latents.dtype)] * self._copies], axis=1)


def _end_to_end(caches: Array, segments: Tiles) -> tuple[Array, Tiles]:
    """Blocks of expanded keys must cut each cache where they would if it were alone."""
    count, capacity, _ = caches.shape
    if count == 1:
        return caches[0], segments
    room = pl.next_power_of_2(capacity) if capacity < EXPANDED_KEYS else capacity + -capacity % EXPANDED_KEYS
    joined = padded(caches, 1, room).reshape(count * room, -1)
    return joined, segments._replace(first_key=segments.first_key // capacity * room)


def _cut(segments: Tiles, rows: int, size: int) -> Tiles:
    """Into tiles of so many queries. Those that are not needed have none."""
    counts = -(-segments.tokens // size)
    ends = jnp.cumsum(counts)
    numbers = count_up(pl.cdiv(rows, size) + len(counts) - 1)
    owners = jnp.sum(ends[:-1] <= numbers[:, None], axis=1)
    skipped = size * (numbers - (ends - counts)[owners])
    row, count, first_key, position = (column[owners] for column in segments)
    return Tiles(row + skipped, jnp.clip(count - skipped, 0, size), first_key, position + skipped)


def _fold(
    softmax: Softmax, queries: Queries, entries: Any, tiles: Tiles, split: Callable[[Array], Terms], blocks: Blocks
) -> Softmax:
    """Take in one block of expanded keys."""
    heads, _, size = softmax.weighted.shape

    def kernel(same: Softmax, queries: Queries, entries: Any, tiles: Tiles, *softmax: Any) -> None:
        head, (row, count, first_key, position) = pl.program_id(1), (column[pl.program_id(0)] for column in tiles)
        tokens = Run(row, blocks.queries, row + count)
        expanded, shared_keys = entries
        held, whole, narrow = expanded[0].shape[1], Span(0, size), Span(0, shared_keys[0].shape[1])
        base = jnp.maximum(first_key, 0)  # the sequence's first key in this block
        top = position + jnp.minimum(first_key, 0)  # the first query's place, counted from there

        @pl.when((count > 0) & (first_key < held) & (top + count > 0))
        def _() -> None:
            own = [read(term, head, tokens, whole) for term in queries.own]
            shared = [read(term, head, tokens, narrow) for term in queries.shared]
            unit = read(queries.unit, head, tokens)

            def include(step: Array, running: Softmax, masked: bool) -> Softmax:
                keys = Run(base + step * blocks.keys, blocks.keys, base + top + count if masked else None)
                key, value = ([read(term, 0, keys, Span(2 * head + n, size)) for term in expanded] for n in (0, 1))
                scores = terms.dot(shared, [read(term, keys, narrow) for term in shared_keys], (1, 1))
                scores = terms.dot(own, key, (1, 1), scores)
                if masked:
                    seen = step * keys.size + count_up(keys.size)[None] <= top + count_up(tokens.size)[:, None]
                    scores = jnp.where(seen, scores, -jnp.inf)
                peak = jnp.maximum(running.peak, unit * scores.max(axis=1))
                shares = exp2(scores, unit[:, None], -peak[:, None])
                shares = shares * 2.0**terms.HALF_PEAK if key[0].dtype == jnp.float16 else shares
                rescale = jnp.exp2(running.peak - peak)
                weighted = terms.dot(split(shares), value, (1, 0), rescale[:, None] * running.weighted)
                return Softmax(peak, rescale * running.mass + shares.sum(axis=1), weighted)

            clear = jnp.minimum(divide(jnp.maximum(top, 0), blocks.keys), held // blocks.keys)
            stop = jnp.minimum(divide(top + count - 1, blocks.keys) + 1, held // blocks.keys)
            steps = SUMMED_KEYS[split] // blocks.keys

            def add_part(part: Array, total: Softmax) -> Softmax:
                begin, end = part * steps, jnp.minimum(stop, (part + 1) * steps)
                middle = jnp.clip(clear, begin, end)
                new = _empty(tokens.size, size)._replace(peak=total.peak)
                new = jax.lax.fori_loop(begin, middle, partial(include, masked=False), new)
                new = jax.lax.fori_loop(middle, end, partial(include, masked=True), new)
                rescale = jnp.exp2(total.peak - new.peak)
                weighted = settled(rescale[:, None] * total.weighted) + new.weighted
                return Softmax(new.peak, settled(rescale * total.mass) + new.mass, weighted)

            places = (head, tokens), (head, tokens), (head, tokens, whole)
            total = Softmax(*(read(ref, *place) for ref, place in zip(softmax, places, strict=True)))
            total = jax.lax.fori_loop(0, divide(stop - 1, steps) + 1, add_part, total)
            for ref, place, values in zip(softmax, places, total, strict=True):
                write(ref, *place, values=values)

    results, grid = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in softmax], (len(tiles.row), heads)
    call = launch(kernel, grid, results, blocks.schedule, input_output_aliases={0: 0, 1: 1, 2: 2}, name="attend")
    return Softmax(*call(softmax, queries, entries, Tiles(*(column.astype(jnp.int32) for column in tiles))))


def _empty(*shape: int) -> Softmax:
    return Softmax(
        jnp.full(shape[:-1], -jnp.inf, jnp.float32), *(jnp.zeros(own, jnp.float32) for own in (shape[:-1], shape))
    )
