"""MLA for decoded tokens, in the latent's own space, as accurate as float32.

A token's keys are cut into runs for different programs, and a second kernel merges them. The cuts depend on the token's
number of keys alone, and so do its bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.cuda.tiles import Run, Schedule, Span, count_up, divide, gather, launch, read, side, write

HEADS, KEYS, COLUMNS = 32, 64, 64  # of a tile
LEAST_RUN, MOST_RUNS = 128, 128


class Partial(NamedTuple):
    """A softmax over one run of keys."""

    peak: Float[Array, "tokens runs heads"]
    mass: Float[Array, "tokens runs heads"]
    weighted: Float[Array, "tokens runs heads value"]


def attend(
    query: Float[Array, "tokens heads entry"],
    keys: Float[Array, "caches capacity entry"],
    spans: Int[Array, "tokens 2"],
    value_size: int,
    kept: Int[Array, "tokens k"] | None = None,
) -> Float[Array, "tokens heads value"]:
    """As `cpu.rows.attend`, but a token without keys gives NaN."""
    runs = min(MOST_RUNS, pl.cdiv((keys if kept is None else kept).shape[1], LEAST_RUN))
    return _merge(_each_run(query, keys.reshape(-1, keys.shape[-1]), spans, kept, runs, value_size), spans)


def _run_size(count: Int[Array, ""]) -> Int[Array, ""]:
    return LEAST_RUN * (divide(jnp.maximum(count, 1) - 1, LEAST_RUN * MOST_RUNS) + 1)


def _each_run(query: Array, keys: Array, spans: Array, kept: Array | None, runs: int, value_size: int) -> Partial:
    tokens, heads, entry_size = query.shape
    value_tiles = [Span(number, COLUMNS) for number in range(pl.cdiv(value_size, COLUMNS))]

    def kernel(query: Any, keys: Any, spans: Any, kept: Any, *results: Any) -> None:
        some, run, token = Span(pl.program_id(0), side(heads, HEADS)), pl.program_id(1), pl.program_id(2)
        size = _run_size(spans[token, 1])
        first = spans[token, 0] + run * size
        stop = jnp.minimum(first + size, spans[token, 0] + spans[token, 1])

        def include(step: Array, running: Any) -> Any:
            peak, mass, weighted = running
            block = Run(first + step * KEYS, KEYS, stop)
            if kept is not None:
                rows = spans[token, 0] + read(kept, token, Run(run * size + step * KEYS, KEYS, spans[token, 1]))

            def tile(columns: Span) -> list[Array]:
                return terms.split(read(keys, block, columns) if kept is None else gather(keys, rows, columns))

            def add_scores(number: Array, scores: Array) -> Array:
                columns = Span(number, COLUMNS)
                return scores + terms.dot(terms.split(read(query, token, some, columns)), tile(columns), (1, 1))

            scores = jnp.zeros((some.size, KEYS), jnp.float32)
            scores = jax.lax.fori_loop(0, pl.cdiv(entry_size, COLUMNS), add_scores, scores)
            scores = jnp.where(block.start + count_up(KEYS)[None] < stop, scores, -jnp.inf)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            shares, rescale = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
            each = terms.split(shares)
            added = (terms.dot(each, tile(columns), (1, 0)) for columns in value_tiles)
            weighted = [rescale[:, None] * old + new for old, new in zip(weighted, added, strict=True)]
            return new_peak, rescale * mass + shares.sum(axis=1), weighted

        @pl.when(first < stop)
        def _() -> None:
            zeros = jnp.zeros(some.size, jnp.float32)
            empty = zeros - jnp.inf, zeros, [jnp.zeros((some.size, COLUMNS), jnp.float32)] * len(value_tiles)
            peak, mass, weighted = jax.lax.fori_loop(0, divide(stop - first - 1, KEYS) + 1, include, empty)
            out = Partial(*results)
            write(out.peak, token, run, some, values=peak)
            write(out.mass, token, run, some, values=mass)
            for columns, values in zip(value_tiles, weighted, strict=True):
                write(out.weighted, token, run, some, columns, values=values)

    shapes = (tokens, runs, heads), (tokens, runs, heads), (tokens, runs, heads, value_size)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    grid = pl.cdiv(heads, side(heads, HEADS)), runs, tokens
    return Partial(*launch(kernel, grid, results, Schedule(8), name="attend_runs")(query, keys, spans, kept))


def _merge(partial: Partial, spans: Array) -> Array:
    tokens, _, heads, value_size = partial.weighted.shape
    whole = Span(0, side(value_size))

    def kernel(partial: Partial, spans: Any, result: Any) -> None:
        head, token = pl.program_id(0), pl.program_id(1)
        size = _run_size(spans[token, 1])

        def include(run: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            peak, mass, total = running
            new_peak = jnp.maximum(peak, partial.peak[token, run, head])
            rescale, share = jnp.exp(peak - new_peak), jnp.exp(partial.peak[token, run, head] - new_peak)
            total = rescale * total + share * read(partial.weighted, token, run, head, whole)
            return new_peak, rescale * mass + share * partial.mass[token, run, head], total

        empty = jnp.float32(-jnp.inf), jnp.float32(0), jnp.zeros(whole.size, jnp.float32)
        _, mass, total = jax.lax.fori_loop(0, jax.lax.div(spans[token, 1] + size - 1, size), include, empty)
        write(result, token, head, whole, values=total / mass)

    result = jax.ShapeDtypeStruct((tokens, heads, value_size), jnp.float32)
    return launch(kernel, (heads, tokens), result, Schedule(2), name="merge_runs")(partial, spans)
