import json

import jax
import ml_dtypes
import numpy as np
import pytest
from tiny import decode_mxfp4

from kimi_k3.kernels import MXFP4, PLAIN, Int8, library, matmul, with_kernels
from kimi_k3.kernels.cpu import kernels_on
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.quantize import quantize_int8_numpy, quantize_mxfp4, quantize_mxfp4_numpy

KERNELS = [PLAIN, *map(kernels_on, library.instruction_sets())]


def decoded(matrix, kernels):
    return np.asarray(jax.jit(matmul)(np.eye(matrix.shape[1], dtype=np.float32), with_kernels(matrix, kernels))).T


@pytest.mark.parametrize("kernels", KERNELS, ids=repr)
def test_every_code_under_every_exact_scale(kernels):
    scales = np.repeat(np.arange(2, 253, dtype=np.uint8)[:, None], 16, axis=1)
    codes = np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1))
    np.testing.assert_array_equal(decoded(MXFP4(codes, scales), kernels), decode_mxfp4(codes, scales))


@pytest.mark.parametrize("kernels", KERNELS, ids=repr)
def test_the_extreme_scales(kernels):
    values = decoded(MXFP4(np.full((2, 16), 0x77, np.uint8), np.array([[0], [255]], np.uint8)), kernels)
    assert (values[0] == np.float32(6 * 2.0**-127)).all()
    assert np.isnan(values[1]).all()


@pytest.mark.parametrize("kernels", KERNELS, ids=repr)
def test_real_expert_bytes_decode_exactly(reference, kernels):
    sample = json.loads((reference / "real/mxfp4.json").read_text())
    codes, scales, values = (
        np.reshape(sample[k]["data"], sample[k]["shape"]) for k in ("packed", "scales", "expected")
    )
    matrix = MXFP4(codes.astype(np.uint8), scales.astype(np.uint8))
    np.testing.assert_array_equal(decoded(matrix, kernels), values.astype(np.float32))


def test_int8_rounds_half_to_even_and_leaves_a_zero_row():
    codes, scales = quantize_int8_numpy(np.array([[-127, 0.5, 1.5, 2.5], [0, 0, 0, 0]], ml_dtypes.bfloat16))
    assert codes.tolist() == [[-127, 0, 2, 2], [0, 0, 0, 0]]
    assert scales.tolist() == [1, 1]


def test_int8_is_within_half_a_step():
    weights = np.random.default_rng(0).standard_normal((20, 300), np.float32)
    codes, scales = quantize_int8_numpy(weights)
    assert (np.abs(dequantize(Int8(codes, scales)) - weights) <= 0.5001 * scales[:, None]).all()


@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_int8_does_not_hide_a_non_finite_weight(damage):
    assert not np.isfinite(quantize_int8_numpy(np.array([[1, damage]], np.float32))[1]).any()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_mxfp4_in_numpy_has_the_bits_of_jax(dtype):
    weights = np.random.default_rng(0).standard_normal((70, 2048)) * np.logspace(-34, 36, 70)[:, None]
    weights[0], weights[1, :4] = 0, [6, 2.5, 2.5 + 1e-6, -2.5 - 1e-6]
    weights = weights.astype(dtype)
    (codes, scales), packed = quantize_mxfp4_numpy(weights), quantize_mxfp4(weights.astype(np.float32))
    np.testing.assert_array_equal(scales, packed.scales)
    np.testing.assert_array_equal(codes, packed.codes)
    assert not decode_mxfp4(codes, scales)[0].any()


@pytest.mark.parametrize("damage", [np.nan, np.inf, -np.inf])
def test_mxfp4_does_not_hide_a_non_finite_weight(damage):
    weights = np.ones((1, 64), np.float32)
    weights[0, 40] = damage
    assert quantize_mxfp4_numpy(weights)[1].tolist() == [[125, 255]]


def test_mxfp4_takes_the_nearest_code_under_a_scale_that_fills_the_range():
    weights = np.random.default_rng(0).standard_normal((9, 96), np.float32) * np.logspace(-6, 2, 9, dtype="f")[:, None]
    packed = jax.device_get(quantize_mxfp4(weights))
    unit = np.repeat(2.0 ** (packed.scales.astype(int) - 127), 32, axis=1)
    rounded = decode_mxfp4(packed.codes, packed.scales) / unit
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    np.testing.assert_array_equal(
        rounded, np.sign(weights) * grid[np.abs(np.abs(weights / unit)[..., None] - grid).argmin(-1)]
    )
    assert set(np.abs(rounded).reshape(-1, 32).max(axis=1)) == {4, 6}
