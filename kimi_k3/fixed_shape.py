"""Running a function that treats each token by itself so that a row's bits depend neither on its place nor on how many
rows there are.

XLA orders a sum by the shape of its array, and rounds by what it fuses. So such a function always meets tiles of one
shape, and is kept apart from the work around it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from kimi_k3.kernels import target
from kimi_k3.kernels.fusion import apart

MOST_UNROLLED = 4  # tiles on a GPU, where the host would wait for each step of a loop


@dataclass(frozen=True)
class FixedShape:
    rows: int | None = None  # that the function is given. With None it gets them all, as they are
    copies: int = 1  # of the function that run side by side in a tile, by `vmap`

    def map(self, function: Callable[..., Any], *arguments: Any, live: Bool[Array, "rows"] | None = None) -> Any:
        """`function(*arguments)`, all of whose arrays have a row for each token.

        A row that is not `live` is replaced by one that is, so the function never has to divide by a row of zeros.
        """
        if self.rows is None:
            return function(*arguments)
        count = len(jax.tree.leaves(arguments)[0])
        size = self.rows * self.copies
        live = jnp.pad(jnp.ones(count, bool) if live is None else live, (0, -count % size))
        order = jnp.where(live, jnp.arange(len(live)), live.argmax()).reshape(-1, size)

        def on_tile(tile: Any) -> Any:
            if self.copies == 1:
                return function(*tile)
            pieces = jax.tree.map(lambda array: array.reshape(self.copies, self.rows, *array.shape[1:]), tile)
            return jax.tree.map(_joined, jax.vmap(function)(*pieces))

        def tile_of(rows: Array) -> Any:
            return jax.tree.map(lambda array: jnp.asarray(array)[rows], arguments)

        if target.platform() == "gpu" and len(order) <= MOST_UNROLLED:
            results = [apart(on_tile(apart(tile_of(rows)))) for rows in order]
            return jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[:count], *results)

        outline = jax.eval_shape(on_tile, tile_of(order[0]))

        def skip(_: Any) -> Any:
            return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), outline)

        def step(item: tuple[Array, Array]) -> Any:
            """The CPU's XLA fuses across a barrier, but not into a branch."""
            rows, is_live = item
            return jax.lax.cond(is_live.any(), on_tile, skip, tile_of(rows))

        results = jax.lax.map(step, (order, live.reshape(order.shape)))
        return jax.tree.map(lambda array: _joined(array)[:count], results)


AS_THEY_ARE = FixedShape()


def _joined(pieces: Array) -> Array:
    return pieces.reshape(pieces.shape[0] * pieces.shape[1], *pieces.shape[2:])
