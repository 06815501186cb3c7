"""Simulated quantisation in NumPy, as the first releases computed it; and weights that are hard to round alike."""

import re

import ml_dtypes
import numpy as np

from kimi_k3.kernels import MXFP4
from kimi_k3.kernels.quantize import quantize_mxfp4_numpy


def reference(weights, name):
    weights = np.asarray(weights).astype(np.float32)
    with np.errstate(all="ignore"):
        if name == "mxfp4":
            return _by_groups(_mxfp4, 32, weights)
        if name == "fp8":
            scales = _scales(weights, 448)
            return (weights / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
        bits, group = re.fullmatch(r"int(\d)g?(\d*)", name).groups()
        return _by_groups(lambda rows: _integers(2 ** (int(bits) - 1) - 1, rows), int(group or 0), weights)


def _by_groups(round_rows, group, weights):
    if not group:
        return round_rows(weights)
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % group)))
    return round_rows(padded.reshape(-1, group)).reshape(padded.shape)[:, : weights.shape[1]]


def _scales(weights, most):
    scales = np.abs(weights).max(axis=1, keepdims=True) / np.float32(most)
    return np.where(scales == 0, np.float32(1), scales)


def _integers(most, weights):
    scales = _scales(weights, most)
    return np.rint(weights / scales) * scales


def _mxfp4(groups):
    codes, scales = quantize_mxfp4_numpy(groups)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(groups.shape)
    return np.ldexp(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32), scales.astype(np.int32) - 127)


def hard_weights(columns, dtype):
    """Rows at every size from subnormal to the largest; on and beside the midpoints; with zeros, NaN and infinities."""
    rng = np.random.default_rng(0)
    rows = [rng.uniform(-1, 1, (280, columns)) * 2.0 ** np.arange(-152, 128)[:, None]]
    rows.append(rng.integers(-200, 200, (20, columns)) // np.arange(1, 60, 3)[:, None] * 2.0**-149)
    for most in 1, 3, 7, 15, 31, 63, 127, 448, 6:
        largest = rng.uniform(1, 2, (24, 1)).astype(dtype).astype(np.float32)
        largest[:4] = most
        halves = rng.integers(-2 * most, 2 * most + 1, (24, columns)) / 2.0 ** rng.choice([1, 1, 1, 2, 10], columns)
        near = (halves * (largest / np.float32(most))).astype(np.float32)
        near[8:] *= 1 + rng.integers(-1, 2, (16, columns)) * 2.0**-23
        near[:, ::7] = largest
        rows.append(near)
    special = rng.standard_normal((8, columns))
    special[0], special[1], special[2, ::2] = 0, -0.0, -0.0
    special[3:, columns // 2] = np.nan, np.inf, -np.inf, ml_dtypes.finfo(dtype).max, 1e-40
    return np.concatenate([*rows, special]).astype(dtype)


def hard_mxfp4(scales, groups=4):
    """A row for each of those scales with each largest magnitude."""
    rng, largest = np.random.default_rng(0), np.tile(np.arange(8), len(scales))[:, None]
    nibbles = rng.integers(0, largest + 1, (len(largest), 32 * groups)) | 8 * rng.integers(0, 2, 32 * groups)
    bytes_ = np.repeat(scales, 8)[:, None] - (np.arange(groups) == 1)  # so that a longer group has two scales
    return MXFP4((nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8), bytes_.clip(0).astype(np.uint8))


def assert_same_bits(actual, desired):
    """The sign of a zero counts, and a NaN's sign and payload do not."""
    actual, desired = np.asarray(actual), np.asarray(desired)
    assert actual.dtype == desired.dtype
    np.testing.assert_array_equal(actual, desired)
    np.testing.assert_array_equal(np.signbit(actual) & (actual == 0), np.signbit(desired) & (desired == 0))
