"""Work on many rows, a block of them at a time, so that its temporaries stay small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


def in_blocks(function: Callable[..., Array], size: int, *arrays: Array) -> Array:
    """`function(*arrays)`, where all have a row for each token. Rows of zeros fill up the last block."""
    count = len(arrays[0])
    if count <= size:
        return function(*arrays)

    def cut(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -count % size), *[(0, 0)] * (array.ndim - 1)])
        return padded.reshape(-1, size, *array.shape[1:])

    results = jax.lax.map(lambda block: function(*block), [cut(array) for array in arrays])
    return results.reshape(-1, *results.shape[2:])[:count]
