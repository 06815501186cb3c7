"""Rounding weights into the packed formats: in JAX for a pass, and to the same bytes in NumPy for the stored copy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.kernels import ieee, plain
from kimi_k3.kernels.formats import GROUP, MXFP4, Int8, Matrix
from kimi_k3.kernels.product import kernels_of

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between MXFP4's eight magnitudes
LEAST_SCALE, TOP_SCALE, NAN_SCALE = 25, 253, 255  # the bytes of a group of zeros, of the largest floats, and of NaN
CACHED_GROUPS = 4096  # so few that the arrays between the steps stay in a core's cache

Layout = tuple[np.dtype[Any], tuple[int, ...]]  # an array's element type and shape


def row_scales(weights: Float[Array, "rows columns"], most: int) -> Float[Array, "rows 1"]:
    """`max|w| / most`, or 1 in the place of 0. A non-finite weight gives a non-finite scale."""
    largest = (ieee.bits_of(weights) & ieee.MAGNITUDE).max(axis=1, keepdims=True)  # a float's maximum may be flushed
    scales = ieee.divide(ieee.float_of(largest), jnp.float32(most))
    return jnp.where(ieee.bits_of(scales) == 0, 1, scales)


def quantize_int8(weights: Float[Array, "rows columns"]) -> Int8:
    """Symmetric codes, rounded half to even, and a scale for each row."""
    scales = row_scales(weights, 127)
    codes = jnp.rint(ieee.divide(weights, scales)).clip(-127, 127)
    return Int8(jnp.where(jnp.isnan(codes), 0, codes).astype(jnp.int8), scales[:, 0])


def quantize_int8_numpy(weights: NDArray[np.floating]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """The codes and scales of `quantize_int8`."""
    values = weights.astype(np.float32)
    scales = np.maximum(values.max(axis=1), -values.min(axis=1)) / np.float32(127)
    scales[scales == 0] = 1
    with np.errstate(invalid="ignore"):
        values /= scales[:, None]
        return np.rint(values, out=values).clip(-127, 127, out=values).astype(np.int8), scales


def quantize_mxfp4(weights: Float[Array, "rows columns"]) -> MXFP4:
    """The nearest codes, under the scale that makes a group's largest magnitude 4 or 6, as in the release.

    A non-finite weight makes its group NaN. This works on each weight's upper 16 bits, the last of which is set if any
    bit was cut off. Adding to their exponents brings every group to `TOP_SCALE`, where all have the same midpoints.
    """
    whole = ieee.bits_of(weights.astype(jnp.float32)).reshape(len(weights), -1, GROUP)
    bits = whole >> 16 | (whole & 0xFFFF != 0)
    largest = (bits & 0x7FFF).max(axis=-1)
    exponents = (largest + 0x20) >> 7  # a significand of 1.75 or more carries
    scales = jnp.maximum(exponents - 2, LEAST_SCALE)
    raised = bits + ((TOP_SCALE - scales) << 7)[..., None]
    codes = sum((raised & 0x7FFF > midpoint for midpoint in _MIDPOINT_BITS.tolist()), raised >> 12 & 8)
    pairs = codes.reshape(len(weights), -1, 2)
    scales = jnp.where(largest >= 0x7F80, NAN_SCALE, scales)
    return MXFP4((pairs[..., 0] | pairs[..., 1] << 4).astype(jnp.uint8), scales.astype(jnp.uint8))


def quantize_mxfp4_numpy(weights: NDArray[np.floating]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The codes and scales of `quantize_mxfp4`."""
    groups = weights.reshape(-1, GROUP)
    pieces = [_round_groups(groups[start : start + CACHED_GROUPS]) for start in range(0, len(groups), CACHED_GROUPS)]
    codes, scales = (np.concatenate(part).reshape(len(weights), -1) for part in zip(*pieces, strict=True))
    return codes, scales


def _round_groups(groups: NDArray[np.floating]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    bits = _bf16_bits(groups)
    largest = np.ascontiguousarray((bits & 0x7FFF).T).max(axis=0)  # NumPy is slow to reduce a short last axis
    exponents = (largest + 0x20) >> 7  # a significand of 1.75 or more carries
    scales = np.maximum(exponents, LEAST_SCALE + 2) - 2
    pairs = _CODES.take(bits + ((TOP_SCALE - scales) << 7)[:, None]).view("<u2")
    scales[largest >= 0x7F80] = NAN_SCALE
    return (pairs | pairs >> 4).astype(np.uint8), scales.astype(np.uint8)


def _bf16_bits(weights: NDArray[np.floating]) -> NDArray[np.uint16]:
    """The last bit is set if any bit was cut off, so a wider float stays on its side of every midpoint."""
    if weights.dtype == ml_dtypes.bfloat16:
        return weights.view(np.uint16)
    halves = np.ascontiguousarray(weights, "<f4").view("<u2")
    return np.bitwise_or(halves[:, 1::2], halves[:, ::2] != 0, dtype=np.uint16)


def _code_table() -> NDArray[np.uint8]:
    """The code of each BF16 under `TOP_SCALE`. Positive floats are in the order of their bits."""
    positive = np.searchsorted(_MIDPOINT_BITS, np.arange(1 << 15)).astype(np.uint8)
    return np.concatenate([positive, positive + 8])


_MIDPOINT_BITS = np.array(MIDPOINTS, ml_dtypes.bfloat16).view(np.uint16) + ((TOP_SCALE - 127) << 7)
_CODES = _code_table()


@dataclass(frozen=True)
class Rounding:
    """A format that the backbone can be rounded to. Any run of rows may be rounded by itself."""

    name: str
    matrix: Callable[[Any, Any], Int8 | MXFP4]
    in_jax: Callable[[Float[Array, "rows columns"]], Int8 | MXFP4]
    quantize: Callable[[NDArray[Any]], tuple[NDArray[Any], NDArray[Any]]]  # in NumPy
    layouts: Callable[[int, int], tuple[Layout, Layout]]  # of the codes and the scales, from rows and columns
    column_multiple: int = 1


def _int8_layouts(rows: int, columns: int) -> tuple[Layout, Layout]:
    return (np.dtype(np.int8), (rows, columns)), (np.dtype(np.float32), (rows,))


def _mxfp4_layouts(rows: int, columns: int) -> tuple[Layout, Layout]:
    return (np.dtype(np.uint8), (rows, columns // 2)), (np.dtype(np.uint8), (rows, columns // GROUP))


ROUNDINGS = {
    "int8": Rounding("int8", Int8, quantize_int8, quantize_int8_numpy, _int8_layouts),
    "mxfp4": Rounding("mxfp4", MXFP4, quantize_mxfp4, quantize_mxfp4_numpy, _mxfp4_layouts, GROUP),
}


def quantize(matrix: Matrix, rounding: Rounding) -> Matrix:
    tuned = kernels_of(matrix).quantize
    return tuned(matrix, rounding) if tuned else plain.map_rows(rounding.in_jax, matrix)


def rounding_for(name: str, columns: int) -> Rounding:
    """The format of that name, or int8 for a matrix that does not divide into its groups."""
    return ROUNDINGS["int8" if columns % ROUNDINGS[name].column_multiple else name]
