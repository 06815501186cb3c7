"""Sorting tokens' choices by expert, on the GPU, and adding each expert's outputs back to their tokens.

In the sorted order each expert's choices fill whole tiles. A window is the consecutive tiles of one call.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda.tiles import Schedule, Span, count_up, divide, launch, read, side, write

NOWHERE = 2**30
COLUMNS = 1024  # of a token's sum, that one program adds to


class Sorted(NamedTuple):
    choices: Int[Array, "tiles rows"]  # each as `token * k + slot`; padding is NOWHERE
    weights: Float[Array, "tiles rows"]
    experts: Int[Array, "tiles"]  # NOWHERE after the last tile that is used
    ranks: Int[Array, "tiles"]  # likewise, but counting only the experts that were chosen
    places: Int[Array, "tokens k"]  # of each token's choices in `choices`, ascending; NOWHERE for a weight of 0


class Window(NamedTuple):
    start: Int[Array, ""]  # its first tile
    owners: Int[Array, "tiles"]  # each tile's matrix in a stack; -1 if it has none there
    choices: Int[Array, "rows"]
    weights: Float[Array, "rows"]


def sort(ids: Int[Array, "tokens k"], weights: Float[Array, "tokens k"], experts: int, tile_rows: int) -> Sorted:
    is_live = jax.lax.bitcast_convert_type(weights, jnp.uint32) << 1 != 0  # as NumPy sees it, if subnormal too
    keys, order = jax.lax.sort_key_val(jnp.where(is_live, ids, experts).ravel(), count_up(ids.size))
    firsts = _count_below(keys, count_up(experts + 1))
    tiles = -(-jnp.diff(firsts) // tile_rows)
    ends = jnp.cumsum(tiles)
    tile = count_up(min(ids.size, ids.size // tile_rows + experts))
    owners = _count_below(ends, tile + 1)
    entries = (firsts[owners] + (tile - (ends - tiles)[owners]) * tile_rows)[:, None] + count_up(tile_rows)
    is_used = owners < experts
    choices = jnp.where(is_used[:, None] & (entries < firsts[owners + 1][:, None]), order[entries], NOWHERE)
    places = jnp.full(ids.size, NOWHERE, jnp.int32).at[choices.ravel()].set(count_up(choices.size), mode="drop")
    return Sorted(
        choices,
        weights.ravel().at[choices].get(mode="fill", fill_value=0),
        jnp.where(is_used, owners, NOWHERE),
        jnp.where(is_used, jnp.cumsum(tiles > 0)[owners] - 1, NOWHERE),
        jnp.sort(places.reshape(ids.shape), axis=1),
    )


def window(table: Sorted, owners: Int[Array, "all"], count: int, skipped: Any, tiles: int) -> Window:
    """Of the tiles whose `owners` lie in a stack of `count` matrices, so many after the first `skipped`."""
    start = jnp.sum(owners < 0, dtype=jnp.int32) + skipped
    own = start + count_up(tiles)
    is_inside = owners.at[own].get(mode="fill", fill_value=NOWHERE) < count
    choices = jnp.where(is_inside[:, None], table.choices[own], NOWHERE)
    return Window(start, jnp.where(is_inside, owners[own], -1), choices.ravel(), table.weights[own].ravel())


def add_outputs(
    totals: Float[Array, "tokens width"], outputs: Float[Array, "rows width"], table: Sorted, own: Window
) -> Float[Array, "tokens width"]:
    """Weigh a window's outputs, and add them to their tokens' totals one by one, in the order of the experts.

    A token may have several in the window. The program of the first adds them all.
    """
    (tokens, k), tile_rows = table.places.shape, table.choices.shape[1]
    bounds = (own.start + jnp.array([0, jnp.sum(own.owners >= 0)], jnp.int32)) * tile_rows
    size = side(totals.shape[1], COLUMNS)

    def kernel(same: Any, outputs: Any, places: Any, choices: Any, weights: Any, bounds: Any, totals: Any) -> None:
        row, columns = pl.program_id(0), Span(pl.program_id(1), size)
        token, first, stop = divide(choices[row], k), bounds[0], bounds[1]

        def add(slot: Array, total: Array) -> Array:
            source = places[token, slot] - first
            return total + weights[source] * read(outputs, source, columns).astype(jnp.float32)

        @pl.when(token < tokens)
        def _() -> None:
            found, is_slot = read(places, token, Span(0, side(k))), count_up(side(k)) < k
            earlier, before, through = (
                jnp.sum(is_slot & (found < at), dtype=jnp.int32) for at in (first, first + row, stop)
            )

            @pl.when(earlier == before)
            def _() -> None:
                write(
                    totals,
                    token,
                    columns,
                    values=jax.lax.fori_loop(earlier, through, add, read(totals, token, columns)),
                )

    result, grid = jax.ShapeDtypeStruct(totals.shape, totals.dtype), (len(outputs), pl.cdiv(totals.shape[1], size))
    call = launch(kernel, grid, result, Schedule(4), input_output_aliases={0: 0}, name="add_outputs")
    return call(totals, outputs, table.places, own.choices, own.weights, bounds)


def _count_below(ascending: Int[Array, "values"], bounds: Int[Array, "bounds"]) -> Int[Array, "bounds"]:
    """In one kernel: a loop on a GPU is a launch for each step."""
    method = "compare_all" if ascending.size * bounds.size < 1 << 24 else "scan_unrolled"
    return jnp.searchsorted(ascending, bounds, method=method).astype(jnp.int32)
