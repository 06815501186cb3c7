"""A stack of experts under simulated quantisation, in a form that the tensor cores multiply quickly.

Float32 weights take twice the products of bf16 ones in `exact`. So wherever the rounded weights are bf16 numbers
times a scale for each row, the stack holds those two, as it does for an int8 matrix.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.formats import GROUP, MXFP4, Dense, Int8, Matrix, dequantize
from kimi_k3.kernels.simulated import Codes, Grid, codes_and_scales, nearest

BF16_BITS = 8  # of its significand
SCALES, MAGNITUDES, CODES = 256, 8, 16  # that MXFP4 has

Convert = Callable[[Float[Array, "rows columns"]], Float[Array, "rows columns"]]


def rounded(matrix: Matrix, grid: Grid, dtype: Any) -> Matrix:
    """For activations of that type."""
    if dtype == jnp.bfloat16 or grid.codes == Codes.E2M1:
        return Dense(_converted(matrix, grid, _first_term), matrix.kernels)
    if not grid.group:
        codes, scales = codes_and_scales(dequantize(matrix).astype(jnp.float32), grid)
        return Int8(codes.astype(jnp.bfloat16), scales[:, 0], matrix.kernels)
    if isinstance(matrix, MXFP4) and (factor := _common_factor(grid)):
        codes = _converted(matrix, grid, lambda values: (values / factor).astype(jnp.bfloat16))
        return Int8(codes, jnp.full(len(codes), factor), matrix.kernels)
    return Dense(_converted(matrix, grid, lambda values: values), matrix.kernels)


def _first_term(values: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """A GPU's NaN has every bit set, and the split would carry it over into a zero."""
    return jnp.where(jnp.isnan(values), jnp.nan, terms.split(values)[0])


def _common_factor(grid: Grid) -> np.float32 | None:
    """A number that gives each rounded MXFP4 weight to the last bit when it multiplies a bf16, if there is one.

    Such a weight is `code * (largest / most)`, where `largest` is 1 or 1.5 times a power of two.
    """
    if (3 * grid.most).bit_length() > BF16_BITS:
        return None
    codes = np.arange(grid.most + 1, dtype=np.float32)
    largest = np.array([[1], [1.5]], np.float32)
    factor = np.float32((grid.most + 1) / grid.most)
    is_exact = np.array_equal(codes * largest / (grid.most + 1) * factor, codes * (largest / grid.most))
    return factor if is_exact else None


def _converted(matrix: Matrix, grid: Grid, convert: Convert) -> Float[Array, "rows columns"]:
    """`convert` of each rounded weight."""

    def by_definition(matrix: Matrix) -> Float[Array, "rows columns"]:
        return convert(nearest(dequantize(matrix).astype(jnp.float32), grid))

    if not isinstance(matrix, MXFP4) or grid.group != GROUP:
        return by_definition(matrix)
    # A weight then depends only on its group's scale, its group's largest magnitude and its code. That is a table.
    table = jax.lax.optimization_barrier(by_definition(_every_group())[:, :CODES])
    arrays: Any = matrix
    nibbles = arrays.codes[..., None] >> 4 * jnp.arange(2, dtype=jnp.uint8) & 15
    groups = nibbles.reshape(*arrays.scales.shape, GROUP)
    entries = arrays.scales.astype(jnp.int32) * MAGNITUDES + (groups & 7).max(axis=-1)
    places = (entries[..., None] * CODES + groups).astype(jnp.uint32)
    return table.ravel().at[places].get(mode="promise_in_bounds").reshape(matrix.shape)


def _every_group() -> MXFP4:
    """A row for each scale and each largest magnitude. Its first columns have each code, limited to that magnitude."""
    row = jnp.arange(SCALES * MAGNITUDES)[:, None]
    code = jnp.arange(GROUP) % CODES
    nibbles = code & 8 | jnp.minimum(code & 7, row % MAGNITUDES)
    packed = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    # The barrier keeps XLA's slow interpreter from computing the table while it compiles.
    return jax.lax.optimization_barrier(MXFP4(packed.astype(jnp.uint8), (row // MAGNITUDES).astype(jnp.uint8)))
