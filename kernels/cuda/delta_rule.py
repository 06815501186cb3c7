"""KDA's delta rule, as accurate as float32. A prompt goes in scan chunks of 16 tokens, as in `kda.chunked`.

One kernel works out what each scan chunk does, whatever memory it meets. Another carries the memory through them.
Decays are only ever multiplied, so none is too strong: nothing is divided by one, and no large logarithms cancel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.cuda.tiles import Schedule, Span, count_up, divide, launch, read, settled, side, write

TOKENS = 16
VALUES = 64  # the columns of a head's memory that one program holds

Memories = list[Float[Array, "heads key value"]] | None  # of each segment. None if they begin empty, and are not wanted


class ScanChunks(NamedTuple):
    faded_query: Float[Array, "tokens heads key"]  # as it reads the memory that its scan chunk began with
    faded_key: Float[Array, "tokens heads key"]  # likewise
    late_key: Float[Array, "tokens heads key"]  # as it stands at its scan chunk's end
    fade: Float[Array, "chunks heads key"]
    solver: Float[Array, "tokens heads 16"]  # from errors against that memory to corrections
    query_overlap: Float[Array, "tokens heads 16"]


class Steps(NamedTuple):
    """What passes through each scan chunk, which a gradient needs."""

    memories: Float[Array, "chunks heads value key"]  # that it began with
    errors: Float[Array, "tokens heads value"]
    corrections: Float[Array, "tokens heads value"]

    @staticmethod
    def outline(chunks: ScanChunks, value: Array) -> Any:
        count, heads, key_size = chunks.fade.shape
        shapes = (count, heads, value.shape[-1], key_size), value.shape, value.shape
        return Steps._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


def delta_rule(
    memories: Memories,
    segments: Int[Array, "segments 2"],
    query: Float[Array, "tokens heads key"],
    key: Float[Array, "tokens heads key"],
    value: Float[Array, "tokens heads value"],
    log_decay: Float[Array, "tokens heads key"],
    strength: Float[Array, "tokens heads 1"],
) -> tuple[Memories, Float[Array, "tokens heads value"]]:
    """Each segment's new memory, and what each token reads. What padding reads is undefined.

    A segment has its first row, which begins a scan chunk, and its number of tokens. Padding has no decay or strength.
    """
    return scan(memories, segments, (query, key, value, log_decay, strength), keeps_steps=False)[0]


def scan(
    memories: Memories, segments: Array, terms: tuple[Array, ...], keeps_steps: bool
) -> tuple[tuple[Memories, Array], ScanChunks, Steps | None]:
    """The result of `delta_rule`, and what its gradient needs."""
    query, key, value, log_decay, strength = map(padded, terms)
    chunks = within_chunks(query, key, jnp.exp(log_decay), strength[..., 0])
    after, reads, steps = across_chunks(memories, segments, chunks, value, keeps_steps)
    return (after, reads[: len(terms[0])]), chunks, steps


def padded(term: Float[Array, "tokens heads size"]) -> Array:
    """To whole scan chunks."""
    return jnp.pad(term, ((0, -len(term) % TOKENS), (0, 0), (0, 0)))


def step(
    memories: Memories, segments: Int[Array, "segments 2"], *terms: Float[Array, "tokens heads size"]
) -> tuple[Memories, Float[Array, "tokens heads value"]]:
    """Likewise in decoding, where a segment has at most one token and may begin anywhere."""
    (_, heads, key_size), value_size = terms[1].shape, terms[2].shape[-1]
    keys, width = Span(0, side(key_size)), side(value_size, VALUES)

    def kernel(memory: Any, segments: Any, terms: Any, new_memory: Any, reads: Any) -> None:
        values, head, segment = Span(pl.program_id(0), width), pl.program_id(1), pl.program_id(2)
        query, key, value, log_decay, strength = terms

        @pl.when(segments[segment, 1] > 0)
        def _() -> None:
            row = segments[segment, 0]
            asked, written, decay = (read(ref, row, head, keys)[:, None] for ref in (query, key, log_decay))
            state = settled(jnp.exp(decay) * read(memory, segment, head, keys, values))
            error = read(value, row, head, values) - jnp.sum(written * state, axis=0)
            state += written * (strength[row, head, 0] * error)
            write(new_memory, segment, head, keys, values, values=state)
            write(reads, row, head, values, values=jnp.sum(asked * state, axis=0))

    before = jnp.stack(memories) if memories else jnp.zeros((len(segments), heads, key_size, value_size), jnp.float32)
    results = [jax.ShapeDtypeStruct(like.shape, jnp.float32) for like in (before, terms[2])]
    grid = pl.cdiv(value_size, width), heads, len(segments)
    call = launch(kernel, grid, results, Schedule(4), input_output_aliases={0: 0}, name="delta_step")
    after, reads = call(before, segments, terms)
    return list(after) if memories else None, reads


def within_chunks(query: Array, key: Array, decay: Array, strength: Array) -> ScanChunks:
    (tokens, heads, size), whole = key.shape, Span(0, side(key.shape[-1]))

    def kernel(query: Any, key: Any, decay: Any, strength: Any, *results: Any) -> None:
        head, chunk, out = pl.program_id(0), Span(pl.program_id(1), TOKENS), ScanChunks(*results)
        queries, keys = read(query, chunk, head, whole), read(key, chunk, head, whole)
        strengths, order = read(strength, chunk, head), count_up(TOKENS)
        late, fade = keys, jnp.ones(whole.size, jnp.float32)
        inverse = overlap = jnp.zeros((TOKENS, TOKENS), jnp.float32)
        for s in reversed(range(TOKENS)):  # `queries` and `keys` have faded back to just after token s
            earlier, decays = (read(ref, chunk.number * TOKENS + s, head, whole) for ref in (key, decay))
            lower = jnp.where(order > s, strengths * jnp.sum(keys * earlier, axis=1), 0)
            column = (order == s) - jnp.sum(inverse * lower, axis=1)  # of (1 + lower)^-1, by substitution
            inverse = jnp.where(order == s, column[:, None], inverse)
            overlap = jnp.where(
                (order == s) & (order[:, None] >= s), jnp.sum(queries * earlier, axis=1)[:, None], overlap
            )
            since = jnp.where(order[:, None] >= s, decays, 1)
            queries, keys, fade = queries * since, keys * since, fade * decays
            late *= jnp.where(order[:, None] < s, decays, 1)
        for ref, values in zip(out[:3], (queries, keys, late), strict=True):
            write(ref, chunk, head, whole, values=values)
        write(out.fade, chunk.number, head, whole, values=fade)
        write(out.solver, chunk, head, Span(0, TOKENS), values=inverse * strengths)
        write(out.query_overlap, chunk, head, Span(0, TOKENS), values=overlap)

    shapes = *[key.shape] * 3, (tokens // TOKENS, heads, size), *[(tokens, heads, TOKENS)] * 2
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = launch(kernel, (heads, tokens // TOKENS), results, Schedule(2), name="within_chunks")
    return ScanChunks(*call(query, key, decay, strength))


def across_chunks(
    memories: Memories, segments: Array, chunks: ScanChunks, value: Array, keeps_steps: bool
) -> tuple[Memories, Float[Array, "tokens heads value"], Steps | None]:
    (_, heads, size), keys = value.shape, Span(0, side(chunks.fade.shape[-1]))

    def kernel(before: Any, segments: Any, chunks: ScanChunks, value: Any, after: Any, reads: Any, steps: Any) -> None:
        values, head, segment = Span(pl.program_id(0), side(size, VALUES)), pl.program_id(1), pl.program_id(2)
        start, count = segments[segment, 0], segments[segment, 1]

        def include(number: Array, state: Float[Array, "value key"]) -> Float[Array, "value key"]:
            chunk, held = Span(number, TOKENS), terms.split(state)
            query, key, late = (terms.split(read(ref, chunk, head, keys)) for ref in chunks[:3])
            solver, overlap = (terms.split(read(ref, chunk, head, Span(0, TOKENS))) for ref in chunks[4:])
            errors = read(value, chunk, head, values).T - terms.dot(held, key, (1, 1))
            corrections = terms.dot(terms.split(errors), solver, (1, 1))
            each = terms.split(corrections)
            found = terms.dot(each, overlap, (1, 1), terms.dot(held, query, (1, 1)))
            write(reads, chunk, head, values, values=found.T)
            if steps:
                write(steps.memories, number, head, values, keys, values=state)
                write(steps.errors, chunk, head, values, values=errors.T)
                write(steps.corrections, chunk, head, values, values=corrections.T)
            return read(chunks.fade, number, head, keys) * state + terms.dot(each, late, (1, 0))

        @pl.when(count > 0)
        def _() -> None:
            empty = jnp.zeros((values.size, keys.size), jnp.float32)
            state = empty if before is None else read(before, segment, head, keys, values).T
            state = jax.lax.fori_loop(divide(start, TOKENS), divide(start + count - 1, TOKENS) + 1, include, state)
            if after is not None:
                write(after, segment, head, keys, values, values=state.T)

    before = jnp.stack(memories) if memories else None
    results = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, jnp.float32), (before, value))
    results += (Steps.outline(chunks, value) if keeps_steps else None,)
    grid = pl.cdiv(size, side(size, VALUES)), heads, len(segments)
    aliases = {0: 0} if memories else {}
    call = launch(kernel, grid, results, Schedule(4), input_output_aliases=aliases, name="across_chunks")
    after, reads, steps = call(before, segments, chunks, value)
    return None if after is None else list(after), reads, steps
