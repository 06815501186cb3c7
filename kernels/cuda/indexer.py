"""Choosing each token's keys for sparse attention: an indexer's scores for a block of tokens, and then their top-k.

A prompt is bound by arithmetic, so its keys are first split into two float16, and a program takes several tokens. A
decoded token is bound by memory, so it splits the keys as it reads them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.blocks import in_blocks
from kimi_k3.kernels.cuda import delta_rule, terms
from kimi_k3.kernels.cuda.terms import Terms
from kimi_k3.kernels.cuda.tiles import Run, Schedule, Span, divide, is_hopper, launch, padded, read, side, write
from kimi_k3.kernels.cuda.top_k import ranks_of, top_k

MOST_SCORES = 1 << 26  # held at once
# A prompt's segments begin at multiples of this, so the tokens of a tile have the same first key.
ROW_STEP = delta_rule.TOKENS


class Tiling(NamedTuple):
    heads: int  # of all its tokens together
    keys: int  # at a time
    run: int  # of keys, for each program
    schedule: Schedule


# For Hopper, and then for other GPUs.
PROMPT = Tiling(128, 64, 4096, Schedule(4)), Tiling(64, 32, 4096, Schedule(2, 2))
DECODING = Tiling(1, 64, 512, Schedule(4))


class Split(NamedTuple):
    """Rows that are the sum of their terms, times a unit if they have one."""

    terms: Terms  # [rows, size]
    units: Float[Array, "rows"] | None


def choose_for_prompt(
    queries: Float[Array, "tokens heads size"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "caches capacity size"],
    spans: Int[Array, "tokens 2"],
    k: int,
) -> Int[Array, "tokens k"]:
    """As `cpu.rows.choose_keys`."""
    tiling = PROMPT[not (is_hopper() and keys.shape[2] <= 128)]
    return _choose(queries, weights, _in_halves(keys.reshape(-1, keys.shape[2])), keys.shape[1], spans, k, tiling)


def choose_for_decoding(
    queries: Float[Array, "tokens heads size"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "caches capacity size"],
    spans: Int[Array, "tokens 2"],
    k: int,
) -> Int[Array, "tokens k"]:
    return _choose(queries, weights, Split([keys.reshape(-1, keys.shape[2])], None), keys.shape[1], spans, k, DECODING)


def _in_halves(rows: Float[Array, "rows size"]) -> Split:
    if rows.dtype == jnp.bfloat16:
        return Split([rows], None)
    fit = terms.fitting(jnp.abs(rows).max(axis=1))
    return Split(terms.split_halves(rows * fit[:, None]), 1 / fit)


def _choose(queries: Array, weights: Array, keys: Split, capacity: int, spans: Array, k: int, tiling: Tiling) -> Array:
    def of_block(queries: Array, weights: Array, spans: Array) -> Array:
        return top_k(_ranks(queries, weights, keys, capacity, spans, tiling), spans[:, 1], k)

    rows = max(ROW_STEP, MOST_SCORES // pl.next_power_of_2(capacity))
    return in_blocks(of_block, rows, queries, weights, spans)


def _ranks(
    queries: Array, weights: Array, keys: Split, capacity: int, spans: Array, tiling: Tiling
) -> Int[Array, "tokens width"]:
    """Of each token's scores. Those past its keys are undefined."""
    count, _, size = queries.shape
    heads = side(queries.shape[1])
    together = min(ROW_STEP, max(1, tiling.heads // heads))
    tokens = count + -count % together
    rows = padded(padded(queries, 1, heads), 0, tokens).reshape(-1, size)
    asking = _in_halves(rows) if keys.units is not None else Split(terms.split(rows), None)
    weights = padded(padded(weights.astype(jnp.float32), 1, heads), 0, tokens).ravel()
    weights = weights if asking.units is None else weights * asking.units
    by_tile = padded(spans, 0, tokens).reshape(-1, together, 2)
    tiles = jnp.stack([by_tile[:, 0, 0], by_tile[:, :, 1].max(axis=1)], axis=1)
    whole = Span(0, side(size))

    def kernel(asking: list[Any], weights: Any, keys: Split, tiles: Any, result: Any) -> None:
        tile, start = pl.program_id(0), pl.program_id(1) * tiling.run
        first, stop = tiles[tile, 0], tiles[tile, 1]

        @pl.when(start < stop)
        def _() -> None:
            its_heads = Span(tile, together * heads)
            query, weight = [read(term, its_heads, whole) for term in asking], read(weights, its_heads)

            def score(step: Array, _: None) -> None:
                block = Run(first + start + step * tiling.keys, tiling.keys, first + stop)
                key = [read(term, block, whole) for term in keys.terms]
                products = terms.dot(terms.split(key[0]) if keys.units is None else key, query, (1, 1))
                scores = (weight * jnp.maximum(products, 0)).reshape(tiling.keys, together, heads).sum(axis=2)
                if keys.units is not None:
                    scores *= read(keys.units, block)[:, None]
                columns = Run(start + step * tiling.keys, tiling.keys)
                write(result, Span(tile, together), columns, values=ranks_of(scores).T)

            steps = divide(jnp.minimum(stop - start, tiling.run) - 1, tiling.keys) + 1
            jax.lax.fori_loop(0, steps, score, None)

    result = jax.ShapeDtypeStruct((tokens, capacity + -capacity % tiling.keys), jnp.int32)
    call = launch(kernel, (len(tiles), pl.cdiv(capacity, tiling.run)), result, tiling.schedule, name="index_scores")
    return call(list(asking.terms), weights, keys, tiles)[:count]
