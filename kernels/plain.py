"""The product in plain JAX: the reference, and the path that runs on any back end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimi_k3.kernels import target
from kimi_k3.kernels.formats import Index, Matrix, dequantize

BAND_WEIGHTS = 1 << 21


def multiply(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    """Multiply at the precision of `x`, and accumulate in float32 or wider."""
    rows = matrix.shape[0]

    def band(start: Index, count: int) -> Float[Array, "tokens count"]:
        weights = matrix.rows(start, count).astype(x.dtype)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return jnp.einsum("tc,rc->tr", x, weights, precision="highest", preferred_element_type=wide)

    def whole() -> Float[Array, "tokens rows"]:
        return band(0, rows)

    def in_bands() -> Float[Array, "tokens rows"]:
        count = _band_rows(matrix)
        one = jax.checkpoint(lambda start: band(start, count))  # or a gradient would keep every band decoded
        bands = jax.lax.map(one, jnp.arange(0, rows, count, dtype=jnp.int32))
        return bands.swapaxes(0, 1).reshape(-1, rows)

    return _either(matrix, whole, in_bands)


def multiply_by_head(
    x: Float[Array, "tokens heads inputs"], matrix: Matrix, part: range, transposed: bool
) -> Float[Array, "tokens heads outputs"]:
    heads, (rows, columns) = x.shape[1], matrix.shape

    def product(
        x: Float[Array, "tokens inputs"], weights: Float[Array, "part columns"]
    ) -> Float[Array, "tokens outputs"]:
        return jnp.einsum("tr,rc->tc" if transposed else "tc,rc->tr", x, weights.astype(x.dtype), precision="highest")

    def whole() -> Float[Array, "tokens heads outputs"]:
        weights = dequantize(matrix).reshape(heads, -1, columns)[:, part.start : part.stop]
        return jax.vmap(product, in_axes=(1, 0), out_axes=1)(x, weights)

    def in_bands() -> Float[Array, "tokens heads outputs"]:
        starts = jnp.arange(part.start, rows, rows // heads, dtype=jnp.int32)
        bands = jax.lax.map(lambda head: product(head[0], matrix.rows(head[1], len(part))), (x.swapaxes(0, 1), starts))
        return bands.swapaxes(0, 1)

    return _either(matrix, whole, in_bands)


def map_rows(function: Callable[[Float[Array, "rows columns"]], Any], matrix: Matrix) -> Any:
    """`function` of the weights in float32. It must treat each row by itself, and give arrays with a row for each."""
    rows = matrix.shape[0]

    def band(start: Index, count: int) -> Any:
        return function(matrix.rows(start, count).astype(jnp.float32))

    def in_bands() -> Any:
        count = _band_rows(matrix)
        bands = jax.lax.map(lambda start: band(start, count), jnp.arange(0, rows, count, dtype=jnp.int32))
        return jax.tree.map(lambda part: part.reshape(rows, *part.shape[2:]), bands)

    return _either(matrix, lambda: band(0, rows), in_bands)


def _band_rows(matrix: Matrix) -> int:
    rows, columns = matrix.shape
    return max(n for n in range(1, max(1, BAND_WEIGHTS // columns) + 1) if rows % n == 0)


def _either(matrix: Matrix, whole: Callable[[], Array], in_bands: Callable[[], Array]) -> Array:
    """XLA's CPU back end writes a decoded matrix out before it multiplies; bands keep that in the cache."""
    return in_bands() if matrix.shape[0] * matrix.shape[1] > BAND_WEIGHTS and target.platform() == "cpu" else whole()
