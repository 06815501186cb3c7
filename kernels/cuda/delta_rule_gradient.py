"""The gradient of KDA's delta rule for a prompt: the two kernels of `delta_rule.py`, from the last to the first.

The memory's gradient passes back through a segment's scan chunks. Then each scan chunk works out its terms' by itself.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda import delta_rule, terms
from kimi_k3.kernels.cuda.delta_rule import TOKENS, VALUES, Memories, ScanChunks, Steps
from kimi_k3.kernels.cuda.tiles import Schedule, Span, count_up, divide, launch, read, side, write

SUMMED_VALUES = 32  # of a memory's columns, at a time


@jax.custom_vjp
def differentiable(memories: Memories, segments: Int[Array, "segments 2"], *terms: Array) -> tuple[Memories, Array]:
    return delta_rule.delta_rule(memories, segments, *terms)


def _keeping(memories: Memories, segments: Array, *terms: Array) -> tuple[tuple[Memories, Array], tuple[Any, ...]]:
    result, chunks, steps = delta_rule.scan(memories, segments, terms, keeps_steps=True)
    return result, (segments, terms, chunks, steps)


def _gradient(kept: tuple[Any, ...], gradients: tuple[Memories, Array]) -> tuple[Any, ...]:
    segments, unpadded, chunks, steps = kept
    query, key, _, log_decay, _ = map(delta_rule.padded, unpadded)
    of_after, of_reads = gradients[0], delta_rule.padded(gradients[1])
    decay = jnp.exp(log_decay)
    of_steps, of_before = _across_chunks(of_after, segments, chunks, of_reads)
    of_query, of_key, of_decay, of_strength = _within_chunks(query, key, decay, of_reads, steps, of_steps)

    rows = count_up(len(unpadded[0]))[:, None]
    is_live = ((segments[:, 0] <= rows) & (rows < segments.sum(axis=1))).any(axis=1)[:, None, None]
    of_terms = of_query, of_key, of_steps.errors, of_decay, of_strength[..., None]
    return of_before, None, *(jnp.where(is_live, gradient[: len(rows)], 0) for gradient in of_terms)


differentiable.defvjp(_keeping, _gradient)


def _across_chunks(of_after: Memories, segments: Array, chunks: ScanChunks, of_reads: Array) -> tuple[Steps, Memories]:
    """The gradient of the memory after each scan chunk, and those of its errors and corrections."""
    (_, heads, size), keys = of_reads.shape, Span(0, side(chunks.fade.shape[-1]))

    def kernel(of_after: Any, segments: Any, chunks: ScanChunks, of_reads: Any, out: Steps, of_before: Any) -> None:
        values, head, segment = Span(pl.program_id(0), side(size, VALUES)), pl.program_id(1), pl.program_id(2)
        start, count = segments[segment, 0], segments[segment, 1]
        steps = divide(count + TOKENS - 1, TOKENS)

        def include(step: Array, of_state: Float[Array, "value key"]) -> Float[Array, "value key"]:
            chunk = Span(divide(start, TOKENS) + steps - 1 - step, TOKENS)
            query, key, late = (terms.split(read(ref, chunk, head, keys)) for ref in chunks[:3])
            solver, overlap = (terms.split(read(ref, chunk, head, Span(0, TOKENS))) for ref in chunks[4:])
            of_read = terms.split(read(of_reads, chunk, head, values).T)
            of_corrections = terms.dot(of_read, overlap, (1, 0), terms.dot(terms.split(of_state), late, (1, 1)))
            of_errors = terms.dot(terms.split(of_corrections), solver, (1, 0))
            write(out.memories, chunk.number, head, values, keys, values=of_state)
            write(out.errors, chunk, head, values, values=of_errors.T)
            write(out.corrections, chunk, head, values, values=of_corrections.T)
            added = terms.dot(terms.split(-of_errors), key, (1, 0), terms.dot(of_read, query, (1, 0)))
            return read(chunks.fade, chunk.number, head, keys) * of_state + added

        if of_after is None:
            jax.lax.fori_loop(0, steps, include, jnp.zeros((values.size, keys.size), jnp.float32))
        else:
            of_state = jax.lax.fori_loop(0, steps, include, read(of_after, segment, head, keys, values).T)
            write(of_before, segment, head, keys, values, values=of_state.T)

    stack = jnp.stack(of_after) if of_after else None
    results = Steps.outline(chunks, of_reads), None if stack is None else jax.ShapeDtypeStruct(stack.shape, jnp.float32)
    grid = pl.cdiv(size, side(size, VALUES)), heads, len(segments)
    call = launch(kernel, grid, results, Schedule(4), name="across_chunks_back")
    of_steps, of_before = call(stack, segments, chunks, of_reads)
    return of_steps, None if of_before is None else list(of_before)


class _OfMemory(NamedTuple):
    """The gradients of the parts of `ScanChunks` that meet the memory."""

    faded_query: Float[Array, "16 key"]
    faded_key: Float[Array, "16 key"]
    late_key: Float[Array, "16 key"]
    fade: Float[Array, "key"]


def _within_chunks(query: Array, key: Array, decay: Array, of_reads: Array, steps: Steps, of_steps: Steps) -> Any:
    """The gradients of the query, the key, the log-decay and the strength."""
    (tokens, heads, size), value_size = key.shape, of_reads.shape[-1]
    whole, all_values = Span(0, side(size)), Span(0, side(value_size))

    def kernel(query: Any, key: Any, decay: Any, of_reads: Any, steps: Steps, of_steps: Steps, *results: Any) -> None:
        head, chunk = pl.program_id(0), Span(pl.program_id(1), TOKENS)
        order = count_up(TOKENS)[:, None]
        queries, keys = read(query, chunk, head, whole), read(key, chunk, head, whole)
        of_read, of_errors = (read(ref, chunk, head, all_values) for ref in (of_reads, of_steps.errors))
        # A correction is its strength times its residual: its error, less what the earlier corrections recall.
        residuals, of_scaled = (read(ref, chunk, head, all_values) for ref in (steps.errors, of_steps.corrections))

        def include(step: Array, running: tuple[Array, ...]) -> tuple[Array, ...]:
            """Token s, from the last to the first, with each later one. `since` has the decay between them."""
            of_query, of_later_key, of_earlier_key, residuals, of_scaled, since, until_end = running
            s = TOKENS - 1 - step
            earlier, decays = (read(ref, chunk.number * TOKENS + s, head, whole) for ref in (key, decay))
            correction = read(steps.corrections, chunk.number * TOKENS + s, head, all_values)
            since = jnp.where(order == s, 1, since)
            faded = earlier * since
            overlap = jnp.where(order > s, jnp.sum(keys * faded, axis=1, keepdims=True), 0)
            of_query_overlap = jnp.sum(of_read * correction, axis=1, keepdims=True)
            of_overlap = jnp.where(order > s, -jnp.sum(of_errors * correction, axis=1, keepdims=True), 0)
            of_faded = (of_query_overlap * queries + of_overlap * keys) * since
            return (
                of_query + of_query_overlap * faded,
                of_later_key + of_overlap * faded,
                jnp.where(order == s, jnp.sum(of_faded, axis=0), of_earlier_key),
                residuals - overlap * correction,
                of_scaled - jnp.where(order == s, jnp.sum(overlap * of_errors, axis=0), 0),
                since * decays,
                until_end * jnp.where(order < s, decays, 1),
            )

        zeros = jnp.zeros_like(keys)
        running = jax.lax.fori_loop(0, TOKENS, include, (zeros, zeros, zeros, residuals, of_scaled, zeros, zeros + 1))
        of_query, of_later_key, of_earlier_key, residuals, of_scaled, since, until_end = running

        of_memory = _of_memory(chunk, head, whole, value_size, of_reads, steps, of_steps)
        of_query += of_memory.faded_query * since
        of_later_key += of_memory.faded_key * since
        of_late_key = of_memory.late_key * until_end
        # A token's decay acts on all that reaches it or a later token from before it.
        of_decay = _sums(order <= count_up(TOKENS)[None], queries * of_query + keys * (of_later_key - of_earlier_key))
        of_decay += _sums(order > count_up(TOKENS)[None], keys * of_late_key)
        of_decay += jnp.sum(jnp.where(order == TOKENS - 1, since, 0), axis=0) * of_memory.fade
        for ref, values in zip(
            results, (of_query, of_later_key + of_earlier_key + of_late_key, of_decay), strict=False
        ):
            write(ref, chunk, head, whole, values=values)
        write(results[3], chunk, head, values=jnp.sum(of_scaled * residuals, axis=1))

    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (*[key.shape] * 3, (tokens, heads))]
    call = launch(kernel, (heads, tokens // TOKENS), results, Schedule(warps=4), name="within_chunks_back")
    return call(query, key, decay, of_reads, steps, of_steps)


def _of_memory(
    chunk: Span, head: Array, keys: Span, value_size: int, of_reads: Any, steps: Steps, of_steps: Steps
) -> _OfMemory:
    def include(number: Array, sums: _OfMemory) -> _OfMemory:
        values = Span(number, side(value_size, SUMMED_VALUES))
        before, of_after = (read(both.memories, chunk.number, head, values, keys) for both in (steps, of_steps))
        refs = of_reads, of_steps.errors, steps.corrections
        of_read, of_errors, corrections = (terms.split(read(ref, chunk, head, values)) for ref in refs)
        held = terms.split(before)
        return _OfMemory(
            sums.faded_query + terms.dot(of_read, held, (1, 0)),
            sums.faded_key - terms.dot(of_errors, held, (1, 0)),
            sums.late_key + terms.dot(corrections, terms.split(of_after), (1, 0)),
            sums.fade + jnp.sum(before * of_after, axis=0),
        )

    zeros = jnp.zeros((TOKENS, keys.size), jnp.float32)
    empty = _OfMemory(zeros, zeros, zeros, jnp.zeros(keys.size, jnp.float32))
    return jax.lax.fori_loop(0, pl.cdiv(value_size, side(value_size, SUMMED_VALUES)), include, empty)


def _sums(chosen: Array, rows: Float[Array, "16 key"]) -> Float[Array, "16 key"]:
    """For each token, the sum of the rows that it has `chosen`."""
    return terms.dot([jnp.where(chosen, 1.0, 0.0).astype(jnp.bfloat16)], terms.split(rows), (1, 0))
