"""Rounding weights into the packed formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.kernels.formats import GROUP, MXFP4, Int8

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between MXFP4's eight magnitudes
LEAST_SCALE, TOP_SCALE, NAN_SCALE = 25, 253, 255  # the bytes of a group of zeros, of the largest floats, and of NaN
CACHED_GROUPS = 4096  # so few that the arrays between the steps stay in a core's cache

Layout = tuple[np.dtype[Any], tuple[int, ...]]  # an array's element type and shape


def quantize_int8(weights: NDArray[np.floating]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Symmetric codes and scales for each row: `scale = max|w| / 127`, codes rounded half to even.

    This is NumPy because XLA turns a division into a product with the reciprocal, which moves the many
    BF16 weights that lie exactly between two codes. A non-finite weight gives a non-finite scale.
    """
    values = weights.astype(np.float32)
    scales = np.maximum(values.max(axis=1), -values.min(axis=1)) / np.float32(127)
    scales[scales == 0] = 1
    with np.errstate(invalid="ignore"):
        values /= scales[:, None]
        return np.rint(values, out=values).clip(-127, 127, out=values).astype(np.int8), scales


def quantize_mxfp4(weights: Float[Array, "rows columns"]) -> MXFP4:
    """The nearest codes, under the scale that makes a group's largest magnitude 4 or 6, as in the release."""
    groups = weights.reshape(len(weights), -1, GROUP)
    _, exponent = jnp.frexp(jnp.maximum(jnp.abs(groups).max(axis=-1), 1e-30) / 7)
    magnitudes = jnp.abs(groups) * jnp.ldexp(1.0, -exponent)[..., None]
    codes = sum((magnitudes > midpoint for midpoint in MIDPOINTS), 8 * (groups < 0)).reshape(len(weights), -1, 2)
    return MXFP4((codes[..., 0] | codes[..., 1] << 4).astype(jnp.uint8), (exponent + 127).astype(jnp.uint8))


def quantize_mxfp4_numpy(weights: NDArray[np.floating]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The codes and scales of `quantize_mxfp4`, from the weights' bits. A non-finite weight makes its group NaN."""
    groups = weights.reshape(-1, GROUP)
    pieces = [_round_groups(groups[start : start + CACHED_GROUPS]) for start in range(0, len(groups), CACHED_GROUPS)]
    codes, scales = (np.concatenate(part).reshape(len(weights), -1) for part in zip(*pieces, strict=True))
    return codes, scales


def _round_groups(groups: NDArray[np.floating]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Adding to the exponents brings every group to `TOP_SCALE`, so that one table gives all the codes."""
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
    midpoints = np.array(MIDPOINTS, ml_dtypes.bfloat16).view(np.uint16) + ((TOP_SCALE - 127) << 7)
    positive = np.searchsorted(midpoints, np.arange(1 << 15)).astype(np.uint8)
    return np.concatenate([positive, positive + 8])


_CODES = _code_table()


@dataclass(frozen=True)
class Rounding:
    """A format that the backbone can be rounded to. Any run of rows may be rounded by itself."""

    name: str
    matrix: Callable[[Any, Any], Int8 | MXFP4]
    quantize: Callable[[NDArray[Any]], tuple[NDArray[Any], NDArray[Any]]]
    layouts: Callable[[int, int], tuple[Layout, Layout]]  # of the codes and the scales, from rows and columns
    column_multiple: int = 1


def _int8_layouts(rows: int, columns: int) -> tuple[Layout, Layout]:
    return (np.dtype(np.int8), (rows, columns)), (np.dtype(np.float32), (rows,))


def _mxfp4_layouts(rows: int, columns: int) -> tuple[Layout, Layout]:
    return (np.dtype(np.uint8), (rows, columns // 2)), (np.dtype(np.uint8), (rows, columns // GROUP))


ROUNDINGS = {
    "int8": Rounding("int8", Int8, quantize_int8, _int8_layouts),
    "mxfp4": Rounding("mxfp4", MXFP4, quantize_mxfp4_numpy, _mxfp4_layouts, GROUP),
}


def rounding_for(name: str, columns: int) -> Rounding:
    """The format of that name, or int8 for a matrix that does not divide into its groups."""
    return ROUNDINGS["int8" if columns % ROUNDINGS[name].column_multiple else name]
