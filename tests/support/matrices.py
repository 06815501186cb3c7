"""Random matrices in each format."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from kimi_k3.kernels import MXFP4, Dense, Int8, Window
from kimi_k3.kernels.cuda import tiles

FORMATS = ["f32", "bf16", "int8", "mxfp4"]  # numbered as in the C++
needs_triton = pytest.mark.skipif(not tiles.CAN_LAUNCH, reason="this jax cannot run the GPU's kernels")


def random_matrix(form, rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    if form == "mxfp4":
        groups = -(-columns // 32)
        return MXFP4(
            rng.integers(0, 256, (rows, 16 * groups), np.uint8), rng.integers(122, 128, (rows, groups), np.uint8)
        )
    if form == "int8":
        return Int8(
            rng.integers(-127, 128, (rows, columns), np.int8), rng.uniform(0.005, 0.01, rows).astype(np.float32)
        )
    return Dense(rng.standard_normal((rows, columns)).astype(np.float32 if form == "f32" else ml_dtypes.bfloat16))


def random_rows(count, matrix, seed=1):
    return np.random.default_rng(seed).standard_normal((count, matrix.shape[1]), np.float32)


def in_windows(matrix, offset):
    def window(array):
        raw = np.concatenate([np.full(offset, 255, np.uint8), array.reshape(-1).view(np.uint8)])
        return Window(jnp.array(raw), jnp.int32(offset), array.shape, array.dtype)

    return jax.tree.map(window, matrix)


def assert_same_product(actual, desired):
    assert np.abs(actual - desired).max() <= 1e-5 * np.abs(desired).max()
