"""MLA for a prompt's tokens that each keep some of their keys.

No two tokens need have a key in common, so attention stays in the latent's own space, where a token's heads are the
rows of a product. One kernel gathers its keys for the scores, and another gathers them again for the weighted sum: a
query and a sum for all heads would not fit a program together. The terms are as in `attention.py`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.blocks import in_blocks
from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.cuda.attention import SUMMED_KEYS
from kimi_k3.kernels.cuda.products import multiply_by_head
from kimi_k3.kernels.cuda.terms import Terms
from kimi_k3.kernels.cuda.tiles import (
    Schedule,
    Span,
    count_up,
    divide,
    exp2,
    gather,
    is_hopper,
    launch,
    padded,
    read,
    side,
    write,
)
from kimi_k3.kernels.formats import Matrix
from kimi_k3.kernels.product import with_factors_by_head

MOST_SCORES = 1 << 26  # held at once


class Tiling(NamedTuple):
    heads: int
    keys: int
    columns: int
    schedule: Schedule


# For Hopper, and then for other GPUs.
SCORING = Tiling(128, 128, 32, Schedule(4, 3)), Tiling(32, 64, 32, Schedule(4, 2))
SUMMING = Tiling(128, 32, 256, Schedule(8, 5)), Tiling(32, 32, 128, Schedule(4, 2))


class Entries(NamedTuple):
    """The keys of all caches, or for each head a query of the same form."""

    latent: list[Array]  # its terms
    shared: list[Array]


class Kept(NamedTuple):
    rows: Int[Array, "tokens k"]  # of the entries
    counts: Int[Array, "tokens"]


def attend(
    own: Float[Array, "tokens heads key"],
    shared: Float[Array, "tokens heads shared"],
    caches: Float[Array, "caches capacity entry"],
    spans: Int[Array, "tokens 2"],
    kept: Int[Array, "tokens k"],
    expand: Matrix,
    longest: Float[Array, ""],
) -> Float[Array, "tokens heads value"]:
    """`spans` and `kept` are as for `cpu.rows.attend`. No latent is longer than `longest`. No keys give NaN."""
    _, heads, key_size = own.shape
    dtype, is_exact = caches.dtype, caches.dtype == jnp.float32
    split = terms.split_halves if is_exact else terms.rounded
    latents, shared_keys = jnp.split(caches.reshape(-1, caches.shape[2]), [expand.shape[1]], axis=1)
    latent_fit = terms.fitting(longest) if is_exact else jnp.float32(1)
    shared_size = side(shared.shape[2])
    entries = Entries(split(latents * latent_fit), terms.split(padded(shared_keys, 1, shared_size)))

    def of_block(own: Array, shared: Array, spans: Array, kept: Array) -> Array:
        query = with_factors_by_head(multiply_by_head, own.astype(dtype), expand, range(key_size), transposed=True)
        fit = terms.fitting(jnp.abs(query).max(axis=2, keepdims=True)) if is_exact else jnp.ones_like(own[..., :1])
        shared = padded(shared * (fit * latent_fit), 2, shared_size).astype(dtype)
        queries = Entries(split(query * fit), terms.split(shared))
        units = math.log2(math.e) / (fit[..., 0] * latent_fit)
        kept = padded(kept, 1, kept.shape[1] + -kept.shape[1] % SCORING[0].keys)
        keys = Kept(spans[:, :1] + jnp.maximum(kept, 0), spans[:, 1])  # never another sequence's, which may be NaN
        scores, peaks = _score(queries, units, entries, keys)
        weighted = _weigh(scores, peaks, entries.latent, keys, split) / latent_fit
        values = range(key_size, expand.shape[0] // heads)
        found = with_factors_by_head(multiply_by_head, weighted.astype(dtype), expand, values, transposed=False)
        return found.astype(jnp.float32)

    rows = max(1, MOST_SCORES // pl.next_power_of_2(heads * max(kept.shape[1], expand.shape[1])))
    return in_blocks(of_block, rows, own, shared, spans, kept)


def _score(
    queries: Entries, units: Float[Array, "tokens heads"], entries: Entries, kept: Kept
) -> tuple[Float[Array, "tokens heads k"], Float[Array, "tokens heads"]]:
    """In bits, since the GPU's exponential has base 2; and each head's highest."""
    tokens, heads = units.shape
    tiling = SCORING[not is_hopper()]
    head_tile, blocks = side(heads, tiling.heads), pl.cdiv(kept.rows.shape[1], tiling.keys)

    def kernel(queries: Entries, units: Any, entries: Entries, kept: Kept, result: Any, peaks: Any) -> None:
        keys, some, token = Span(pl.program_id(0), tiling.keys), Span(pl.program_id(1), head_tile), pl.program_id(2)
        count = kept.counts[token]

        @pl.when(keys.number * keys.size < count)
        def _() -> None:
            rows = read(kept.rows, token, keys)

            def add(query: list[Any], entry: list[Any], scores: Array) -> Array:
                size = entry[0].shape[1]
                width = side(size, tiling.columns // max(1, len(entry) - 1))  # three terms take more room

                def add_columns(number: Array, scores: Array) -> Array:
                    columns = Span(number, width)
                    left = [read(term, token, some, columns) for term in query]
                    return terms.dot(left, [gather(term, rows, columns) for term in entry], (1, 1), scores)

                return jax.lax.fori_loop(0, pl.cdiv(size, width), add_columns, scores)

            scores = jnp.zeros((some.size, keys.size), jnp.float32)
            scores = add(queries.shared, entries.shared, scores)
            scores = add(queries.latent, entries.latent, scores)
            is_kept = keys.number * keys.size + count_up(keys.size)[None] < count
            scores = jnp.where(is_kept, scores * read(units, token, some)[:, None], -jnp.inf)
            write(result, token, some, keys, values=scores)
            write(peaks, token, keys.number, some, values=scores.max(axis=1))

    shapes = (tokens, heads, blocks * tiling.keys), (tokens, blocks, heads)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = launch(kernel, (blocks, pl.cdiv(heads, head_tile), tokens), results, tiling.schedule, name="sparse_scores")
    scores, peaks = call(queries, units, entries, kept)
    is_written = count_up(blocks)[:, None] * tiling.keys < kept.counts[:, None, None]
    return scores, jnp.where(is_written, peaks, -jnp.inf).max(axis=1)


def _weigh(
    scores: Array, peaks: Array, latents: Terms, kept: Kept, split: Callable[[Array], list[Array]]
) -> Float[Array, "tokens heads latent"]:
    """The latents' mean under the softmax of the scores. A program sums one part of a token's keys."""
    summed_keys = SUMMED_KEYS[split]
    (tokens, heads, width), latent_size = scores.shape, latents[0].shape[1]
    tiling = SUMMING[not is_hopper()]
    head_tile, column_tile = side(heads, tiling.heads), side(latent_size, tiling.columns)
    column_tiles, parts = pl.cdiv(latent_size, column_tile), pl.cdiv(width, summed_keys)
    lift = float(terms.HALF_PEAK * (latents[0].dtype == jnp.float16))

    def kernel(scores: Any, peaks: Any, latents: list[Any], kept: Kept, sums: Any, masses: Any) -> None:
        part = divide(pl.program_id(0), column_tiles)
        columns = Span(pl.program_id(0) - part * column_tiles, column_tile)
        some, token = Span(pl.program_id(1), head_tile), pl.program_id(2)
        count = jnp.clip(kept.counts[token] - part * summed_keys, 0, summed_keys)
        peak = read(peaks, token, some)[:, None]

        def include(step: Array, running: tuple[Array, Array]) -> tuple[Array, Array]:
            keys = Span(part * (summed_keys // tiling.keys) + step, tiling.keys)
            shares = exp2(read(scores, token, some, keys), jnp.float32(1), -peak) * 2**lift
            rows = read(kept.rows, token, keys)
            total = terms.dot(split(shares), [gather(term, rows, columns) for term in latents], (1, 0), running[0])
            return total, running[1] + shares.sum(axis=1)

        empty = jnp.zeros((some.size, columns.size), jnp.float32), jnp.zeros(some.size, jnp.float32)
        total, mass = jax.lax.fori_loop(0, divide(count + tiling.keys - 1, tiling.keys), include, empty)
        write(sums, part, token, some, columns, values=total)
        write(masses, part, token, some, values=mass)

    shapes = (parts, tokens, heads, latent_size), (parts, tokens, heads)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    grid = parts * column_tiles, pl.cdiv(heads, head_tile), tokens
    sums, masses = launch(kernel, grid, results, tiling.schedule, name="sparse_sum")(scores, peaks, list(latents), kept)
    return sum(sums[1:], sums[0]) / sum(masses[1:], masses[0])[..., None]
