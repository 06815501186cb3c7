"""A prompt's weights and rows in the 16-bit floats that the tensor cores multiply.

In `approx` both are bf16. In `exact` a row is two float16, which take two products where three bf16 would take three.
Float16 has few exponents, so each row of either side is first scaled by a power of two to just under 2^14. What it then
loses of its smallest values is less than 2^-38 of its largest.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.formats import MXFP4, Int8, Matrix, dequantize, in_arrays, unscaled
from kimi_k3.kernels.quantize import NAN_SCALE

MOST_EXPONENT = 120  # of a row's scale, which must have an inverse


class Widened(NamedTuple):
    """Weights that are the sum of their terms times a scale for each row. A stack has one more axis in front."""

    terms: list[Float[Array, "*stack rows columns"]]  # only float32 weights have two
    scales: Float[Array, "*stack rows"] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms[0].shape


class Paired(NamedTuple):
    """Float32 rows."""

    halves: Float[Array, "2*rows columns"]  # each one's larger float16, and then its smaller
    scales: Float[Array, "rows"]


def widen(matrix: Matrix, dtype: Any) -> Widened:
    """For rows of that type."""
    matrix = in_arrays(matrix)
    weights, scales = unscaled(matrix)
    if dtype == jnp.bfloat16:
        return Widened([weights.astype(jnp.bfloat16)], scales if isinstance(matrix, Int8) else None)
    parts: Any = matrix
    if isinstance(matrix, Int8) and parts.codes.dtype == jnp.int8:
        return Widened([parts.codes.astype(jnp.float16)], scales)
    if isinstance(matrix, MXFP4):
        return _fitted_mxfp4(matrix)
    power = terms.fitting_power(jnp.abs(weights).max(axis=1).astype(jnp.float32), MOST_EXPONENT)
    fitted = weights.astype(jnp.float32) * terms.two_to(power)[:, None]
    halves = terms.split_halves(fitted) if weights.dtype == jnp.float32 else [fitted.astype(jnp.float16)]
    return Widened(halves, scales * terms.two_to(-power))


def _fitted_mxfp4(matrix: Any) -> Widened:
    """Its own scales are shifted, so the weights are decoded only once. The largest code, 6, is under 2^3."""
    exponents = matrix.scales.astype(jnp.int32)
    power = jnp.clip(terms.HALF_PEAK - 3 - (exponents.max(axis=1) - 127), -MOST_EXPONENT, MOST_EXPONENT)
    shifted = jnp.where(exponents == NAN_SCALE, NAN_SCALE, jnp.maximum(exponents + power[:, None], 0))
    weights = dequantize(MXFP4(matrix.codes, shifted.astype(jnp.uint8)))
    return Widened([weights.astype(jnp.float16)], terms.two_to(-power))


def pair(x: Float[Array, "rows columns"]) -> Paired:
    power = terms.fitting_power(jnp.abs(x).max(axis=1), MOST_EXPONENT)
    halves = terms.split_halves(x * terms.two_to(power)[:, None])
    return Paired(jnp.stack(halves, axis=1).reshape(2 * len(x), -1), terms.two_to(-power))
