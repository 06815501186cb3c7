"""The stored forms of a weight matrix, and what each one means.

A matrix is `[rows, columns]` with a row for each output. Its `kernels` field is the code that
multiplies by it; see `kernel_set.py`.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int, UInt8

from kimi_k3.kernels.kernel_set import PLAIN, Kernels

GROUP = 32  # MXFP4 weights that share a scale
STATIC = {"static": True}


@register_dataclass
@dataclass(frozen=True)
class Window:
    """An array that lies at some byte of a larger buffer.

    An uncached read keeps a tensor's offset within its page, and JAX shares host memory only from an
    aligned address. So the whole buffer is shared, and the kernels are told where to look.
    """

    buffer: UInt8[Array, "bytes"]
    offset: Int[Array, ""]
    shape: tuple[int, ...] = field(metadata=STATIC)
    dtype: np.dtype[Any] = field(metadata=STATIC)


Stored = Array | Window
Index = Int[Array, ""] | int


def take_rows(stored: Stored, start: Index, count: int) -> Array:
    """`count` entries of the leading axis, from `start`."""
    if not isinstance(stored, Window):
        return stored if count == stored.shape[0] else jax.lax.dynamic_slice_in_dim(stored, start, count)
    width = stored.dtype.itemsize
    row_bytes = math.prod(stored.shape[1:]) * width
    raw = jax.lax.dynamic_slice_in_dim(stored.buffer, stored.offset + start * row_bytes, count * row_bytes)
    values = jax.lax.bitcast_convert_type(raw.reshape(-1, width) if width > 1 else raw, stored.dtype)
    return values.reshape(count, *stored.shape[1:])


@register_dataclass
@dataclass(frozen=True)
class Dense:
    """BF16 or float32 weights, as they are."""

    values: Stored
    kernels: Kernels = field(default=PLAIN, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def rows(self, start: Index, count: int) -> Float[Array, "count columns"]:
        return take_rows(self.values, start, count)


@register_dataclass
@dataclass(frozen=True)
class Int8:
    """`W[r, c] = codes[r, c] * scales[r]`, with a float32 scale for each row."""

    codes: Stored
    scales: Stored
    kernels: Kernels = field(default=PLAIN, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def rows(self, start: Index, count: int) -> Float[Array, "count columns"]:
        return take_rows(self.codes, start, count) * take_rows(self.scales, start, count)[:, None]


@register_dataclass
@dataclass(frozen=True)
class MXFP4:
    """Four-bit floats, two to a byte with the even column low, and a power of two for each 32 columns."""

    codes: Stored
    scales: Stored
    kernels: Kernels = field(default=PLAIN, metadata=STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    def rows(self, start: Index, count: int) -> Float[Array, "count columns"]:
        nibbles = take_rows(self.codes, start, count)[..., None] >> 4 * jnp.arange(2, dtype=jnp.uint8) & 15
        values = e2m1(nibbles).reshape(count, -1, GROUP)
        return times_e8m0(values, take_rows(self.scales, start, count)[..., None]).reshape(count, -1)


Matrix = Dense | Int8 | MXFP4


@register_dataclass
@dataclass(frozen=True)
class Adapted:
    """Stands in a matrix's place, as `base + b @ a`. A product takes the factors one by one, so `base` stays packed."""

    base: Matrix
    a: Float[Array, "rank columns"]
    b: Float[Array, "rows rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def kernels(self) -> Kernels:
        return self.base.kernels

    def rows(self, start: Index, count: int) -> Float[Array, "count columns"]:
        return self.base.rows(start, count) + jnp.dot(take_rows(self.b, start, count), self.a, precision="highest")


def base_of(matrix: Matrix | Adapted) -> Matrix:
    return matrix.base if isinstance(matrix, Adapted) else matrix


def dequantize(matrix: Matrix | Adapted) -> Float[Array, "rows columns"]:
    return matrix.rows(0, matrix.shape[0])


def in_arrays(matrix: Matrix) -> Matrix:
    """The same matrix, with an array in the place of each window."""
    return jax.tree.map(
        lambda part: take_rows(part, 0, part.shape[0]), matrix, is_leaf=lambda node: isinstance(node, Window)
    )


def unscaled(matrix: Matrix) -> tuple[Float[Array, "rows columns"], Float[Array, "rows"]]:
    """The weights exactly, in bf16 unless they are float32; and the scale that each row's products then need."""
    if isinstance(matrix, Int8):
        codes, scales = jax.tree.leaves(in_arrays(matrix))
        return codes.astype(jnp.bfloat16), scales
    values = dequantize(matrix)
    return values if isinstance(matrix, Dense) else values.astype(jnp.bfloat16), jnp.ones(len(values), jnp.float32)


def e2m1(codes: UInt8[Array, "..."]) -> Float[Array, "..."]:
    """Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; codes 8 to 15 are their negatives."""
    step = (codes & 7).astype(jnp.float32)
    magnitude = jnp.where(step <= 4, step / 2, jnp.where(step == 7, 6, step - 2))
    return jnp.where(codes >= 8, -magnitude, magnitude)


def times_e8m0(values: Float[Array, "..."], scales: UInt8[Array, "..."]) -> Float[Array, "..."]:
    """`values * 2**(scales - 127)`. Byte 255 is NaN, and 2**-127 has no exponent field of its own."""
    power = jax.lax.bitcast_convert_type(jnp.maximum(scales, 1).astype(jnp.uint32) << 23, jnp.float32)
    return jnp.where(scales == 0, values / 2, values) * jnp.where(scales == 255, jnp.nan, power)
