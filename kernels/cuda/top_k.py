"""The places of each row's k highest scores, in ascending order, without a sort.

A program holds a block of a row in its registers, finds the k-th highest score by bisecting on its bits, and writes out
those that it keeps, in their order. What the blocks keep is a shorter row, and the same kernel then takes that.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda.tiles import Run, Schedule, count_up, launch, read, scatter, side

BLOCK = 16_384
LOWEST = int(np.iinfo(np.int32).min)


def ranks_of(scores: Float[Array, "..."]) -> Int[Array, "..."]:
    """Integers in the order of the scores. -0.0 has the rank of 0.0."""
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.where(bits < 0, LOWEST - bits, bits)


def top_k(ranks: Int[Array, "rows width"], counts: Int[Array, "rows"], k: int) -> Int[Array, "rows k"]:
    """Among the first `counts` of each row; the lower of two equal ones wins. A row of fewer than k is undefined."""
    if 2 * k > BLOCK:  # the rows would not get shorter
        inside = count_up(ranks.shape[1]) < counts[:, None]
        return jnp.sort(jax.lax.top_k(jnp.where(inside, ranks, LOWEST), k)[1], axis=1)
    places = None
    while places is None or ranks.shape[1] > k:
        size = side(ranks.shape[1], BLOCK)
        ranks, places = _best_of_blocks(ranks, places, counts, k, size)
        counts = counts // size * k + jnp.minimum(counts % size, k)
    return places


def _best_of_blocks(ranks: Array, places: Array | None, counts: Array, k: int, size: int) -> list[Array]:
    """The ranks and the places of each block's k best. The last block of a row may give fewer."""
    rows, blocks = len(ranks), pl.cdiv(ranks.shape[1], size)

    def kernel(ranks: Any, places: Any, counts: Any, best_ranks: Any, best_places: Any) -> None:
        number, row = pl.program_id(0), pl.program_id(1)
        block = Run(number * size, size, counts[row])

        @pl.when(block.start < block.stop)
        def _() -> None:
            order = block.start + count_up(size)
            values = jnp.where(order < block.stop, read(ranks, row, block), LOWEST)

            def refine(bit: Array, least: Array) -> Array:
                higher = least + (jnp.int32(1) << 31 - bit)  # at first it wraps around, from LOWEST to 0
                return jnp.where(jnp.sum(values >= higher, dtype=jnp.int32) >= k, higher, least)

            least = jax.lax.fori_loop(jnp.int32(0), jnp.int32(32), refine, jnp.int32(LOWEST))
            is_above, is_tied = values > least, values == least
            room = k - jnp.sum(is_above, dtype=jnp.int32)
            both = jnp.cumsum(is_above.astype(jnp.int32) + (is_tied.astype(jnp.int32) << 16))
            above, tied = both & 0xFFFF, both >> 16
            is_kept = is_above | (is_tied & (tied <= room))
            targets = number * k + above + jnp.minimum(tied, room) - 1
            scatter(best_ranks, row, targets, values, is_kept)
            scatter(best_places, row, targets, order if places is None else read(places, row, block), is_kept)

    results = [jax.ShapeDtypeStruct((rows, blocks * k), jnp.int32)] * 2
    schedule = Schedule(warps=max(1, size // 1024))
    return list(launch(kernel, (blocks, rows), results, schedule, name="top_k")(ranks, places, counts))
