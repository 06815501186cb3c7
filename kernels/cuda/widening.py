"""A prompt's weights and rows in the 16-bit floats that the tensor cores multiply.

In `approx` both are bf16. In `exact` a row is two float16, which take two products where three bf16 would take three.
Float16 has few exponents, so each row of either side is first scaled by a power of two to just under 2^14. What it then
loses of its smallest values is less than 2^-38 of its largest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, UInt8

from kimi_k3.kernels.cuda import terms
from kimi_k3.kernels.cuda.tiles import Run, Schedule, Span, launch, read, side, write
from kimi_k3.kernels.formats import GROUP, MXFP4, Int8, Matrix, Stored, Window, e2m1, in_arrays, times_e8m0, unscaled
from kimi_k3.kernels.quantize import NAN_SCALE

MOST_EXPONENT = 120  # of a row's scale, which must have an inverse
DECODED_BYTES = 1024  # of each matrix, that one program decodes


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
    if isinstance(matrix, MXFP4):
        return widen_mxfp4([matrix], dtype)
    matrix = in_arrays(matrix)
    weights, scales = unscaled(matrix)
    if dtype == jnp.bfloat16:
        return Widened([weights.astype(jnp.bfloat16)], scales if isinstance(matrix, Int8) else None)
    parts: Any = matrix
    if isinstance(matrix, Int8) and parts.codes.dtype == jnp.int8:
        return Widened([parts.codes.astype(jnp.float16)], scales)
    power = terms.fitting_power(jnp.abs(weights).max(axis=1).astype(jnp.float32), MOST_EXPONENT)
    fitted = weights.astype(jnp.float32) * terms.two_to(power)[:, None]
    halves = terms.split_halves(fitted) if weights.dtype == jnp.float32 else [fitted.astype(jnp.float16)]
    return Widened(halves, scales * terms.two_to(-power))


def widen_mxfp4(matrices: list[Any], dtype: Any) -> Widened:
    """End to end. For float16 their own scales are shifted, so the weights are decoded only once."""
    codes = [matrix.codes for matrix in matrices]
    copies: list[Any] = list(map(in_arrays, matrices))  # XLA drops those of the codes, which are not used
    exponents = jnp.concatenate([copy.scales for copy in copies])
    if dtype == jnp.bfloat16:
        return Widened([_decoded(codes, exponents, jnp.bfloat16)], None)
    exponents = exponents.astype(jnp.int32)
    largest = exponents.max(axis=1) - 127 + 3  # the largest code, 6, is under 2^3
    power = jnp.clip(terms.HALF_PEAK - largest, -MOST_EXPONENT, MOST_EXPONENT)
    shifted = jnp.where(exponents == NAN_SCALE, NAN_SCALE, jnp.maximum(exponents + power[:, None], 0))
    return Widened([_decoded(codes, shifted.astype(jnp.uint8), jnp.float16)], terms.two_to(-power))


def _decoded(codes: list[Stored], scales: UInt8[Array, "all groups"], dtype: Any) -> Array:
    """The codes are read where they lie. XLA would copy them first, and write at two thirds of the memory's rate."""
    count, (rows, width) = len(codes), codes[0].shape
    size = side(rows * width, DECODED_BYTES)

    def kernel(windows: list[Any], scales: Any, result: Any) -> None:
        part = pl.program_id(0)
        for number, (buffer, offset) in enumerate(windows):
            stop = offset[0] + rows * width if rows * width % size else None
            packed = read(buffer, Run(offset[0] + part * size, size, stop)).astype(jnp.int32)
            exponents = read(scales, number, Span(part, 2 * size // GROUP)).astype(jnp.int32)
            exponents = jnp.broadcast_to(exponents[:, None], (len(exponents), GROUP // 2)).reshape(size)
            pairs = [times_e8m0(e2m1(nibbles), exponents).astype(dtype) for nibbles in (packed & 15, packed >> 4)]
            values = jnp.concatenate([half[:, None] for half in pairs], axis=1).reshape(2 * size)
            write(result, number, Span(part, 2 * size), values=values)

    result = jax.ShapeDtypeStruct((count, 2 * rows * width), dtype)
    call = launch(kernel, (pl.cdiv(rows * width, size),), result, Schedule(4), name="widen")
    return call(list(map(_located, codes)), scales.reshape(count, -1)).reshape(count * rows, -1)


def _located(codes: Stored) -> tuple[UInt8[Array, "bytes"], Int[Array, "1"]]:
    if isinstance(codes, Window):
        return codes.buffer, codes.offset.reshape(1)
    return codes.reshape(-1), jnp.zeros(1, jnp.int32)


def pair(x: Float[Array, "rows columns"]) -> Paired:
    power = terms.fitting_power(jnp.abs(x).max(axis=1), MOST_EXPONENT)
    halves = terms.split_halves(x * terms.two_to(power)[:, None])
    return Paired(jnp.stack(halves, axis=1).reshape(2 * len(x), -1), terms.two_to(-power))
