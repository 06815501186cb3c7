"""KDA's delta rule for a prompt, in scan chunks of 16 tokens as in `kda.chunked`, and as accurate as float32.

One kernel works out what each scan chunk does, whatever memory it meets. Another carries the memory through them.
Decays are only ever multiplied, so none is too strong: nothing is divided by one, and no large logarithms cancel.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.cuda.tiles import Schedule, Span, count_up, launch, read, side, write

TOKENS = 16
VALUES = 64  # the columns of a head's memory that one program holds


class ScanChunks(NamedTuple):
    faded_query: Float[Array, "tokens heads key"]  # as it reads the memory that its scan chunk began with
    faded_key: Float[Array, "tokens heads key"]  # likewise
    late_key: Float[Array, "tokens heads key"]  # as it stands at its scan chunk's end
    fade: Float[Array, "chunks heads key"]
    solver: Float[Array, "tokens heads 16"]  # from errors against that memory to corrections
    query_overlap: Float[Array, "tokens heads 16"]


def delta_rule(
    memory: Float[Array, "heads key value"],
    query: Float[Array, "tokens heads key"],
    key: Float[Array, "tokens heads key"],
    value: Float[Array, "tokens heads value"],
    log_decay: Float[Array, "tokens heads key"],
    strength: Float[Array, "tokens heads 1"],
) -> tuple[Float[Array, "heads key value"], Float[Array, "tokens heads value"]]:
    """The new memory, and what each token reads."""
    tokens = len(key)
    query, key, value, log_decay, strength = (
        jnp.pad(term, ((0, -tokens % TOKENS), (0, 0), (0, 0))) for term in (query, key, value, log_decay, strength)
    )
    chunks = _within_chunks(query, key, jnp.exp(log_decay), strength[..., 0])
    memory, reads = _across_chunks(memory, chunks, value)
    return memory, reads[:tokens]


def _within_chunks(query: Array, key: Array, decay: Array, strength: Array) -> ScanChunks:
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


def _across_chunks(memory: Array, chunks: ScanChunks, value: Array) -> list[Array]:
    (tokens, heads, size), keys = value.shape, Span(0, side(memory.shape[1]))

    def kernel(memory: Any, chunks: ScanChunks, value: Any, new_memory: Any, reads: Any) -> None:
        own, head = Span(pl.program_id(0), side(size, VALUES)), pl.program_id(1)

        def step(number: Array, state: Float[Array, "value key"]) -> Float[Array, "value key"]:
            chunk, held = Span(number, TOKENS), terms.split(state)
            query, key, late = (terms.split(read(ref, chunk, head, keys)) for ref in chunks[:3])
            solver, overlap = (terms.split(read(ref, chunk, head, Span(0, TOKENS))) for ref in chunks[4:])
            errors = read(value, chunk, head, own).T - terms.dot(held, key, (1, 1))
            corrections = terms.split(terms.dot(terms.split(errors), solver, (1, 1)))
            write(
                reads,
                chunk,
                head,
                own,
                values=terms.dot(corrections, overlap, (1, 1), terms.dot(held, query, (1, 1))).T,
            )
            return read(chunks.fade, number, head, keys) * state + terms.dot(corrections, late, (1, 0))

        state = jax.lax.fori_loop(0, tokens // TOKENS, step, read(memory, head, keys, own).T)
        write(new_memory, head, keys, own, values=state.T)

    results = [jax.ShapeDtypeStruct(like.shape, jnp.float32) for like in (memory, value)]
    grid = pl.cdiv(size, side(size, VALUES)), heads
    return launch(kernel, grid, results, Schedule(4), input_output_aliases={0: 0}, name="across_chunks")(
        memory, chunks, value
    )
