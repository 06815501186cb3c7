"""Every device rounds weights to NumPy's bits. With a GPU, plain JAX and the `cuda` forms run on it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from matrices import assert_same_product, in_windows, needs_triton, random_matrix, random_rows
from roundings import assert_same_bits, hard_mxfp4, hard_weights, reference

from kimi_k3.kernels import MXFP4, PLAIN, Dense, Int8, ieee, library, plain, with_kernels
from kimi_k3.kernels.cpu import kernels_on
from kimi_k3.kernels.cuda import products, rounding, terms
from kimi_k3.kernels.cuda.sets import FOR_DECODING, FOR_PROMPTS
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.quantize import ROUNDINGS, quantize
from kimi_k3.kernels.simulated import grid_named, simulate
from kimi_k3.offload.machine.compiled import Program

NAMES = ["int2", "int8", "int3g32", "int4g32", "int5g7", "int6g1", "int7g64", "int4g1000", "fp8", "mxfp4"]
SETS = [PLAIN, *map(kernels_on, library.instruction_sets())]

simulated, quantized = Program(simulate, static_argnums=1), Program(quantize, static_argnums=1)
stacked = Program(products.stack, static_argnums=(1, 2))
for_gpu = Program(rounding.rounded, static_argnums=(1, 2))
decoded = jax.jit(dequantize)


def on_each_set(matrix):
    """The matrix for each set of kernels, while that set's device is the default."""
    for kernels in SETS:
        with jax.default_device(jax.devices(None if kernels is PLAIN else "cpu")[0]):
            yield with_kernels(in_windows(matrix, 3), kernels)


def test_quotients_and_products_of_any_bits_are_numpys():
    bits = np.random.default_rng(0).integers(0, 1 << 32, (2, 1 << 18), np.uint32)
    bits[:, ::4] &= 0x81FFFFFF  # among the least
    bits[:, ::3] &= 0xFFF00000  # which makes ties
    x, positive = bits[0].view(np.float32), (bits[1] % 0x7F800000).clip(1).view(np.float32)
    codes = (bits[0] & 0xFFFF0000).view(np.float32)
    with np.errstate(all="ignore"):
        assert_same_bits(jax.jit(ieee.divide)(x, positive), x / positive)
        assert_same_bits(jax.jit(ieee.multiply)(codes, positive), codes * positive)


@pytest.mark.parametrize("name", NAMES)
def test_a_simulated_format_has_numpys_bits(name):
    dense = Dense(hard_weights(1100, np.float32)), Dense(hard_weights(75, ml_dtypes.bfloat16))
    for matrix in (*dense, hard_mxfp4(np.arange(255)), random_matrix("int8", 5, 70)):
        for placed in on_each_set(matrix):
            weights = matrix.values if isinstance(matrix, Dense) else decoded(placed)
            assert_same_bits(simulated(placed, grid_named(name)), reference(weights, name))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_packed_format_has_the_bytes_of_the_stored_copy(name, dtype, traced_with):
    traced_with(plain, "BAND_WEIGHTS", 1 << 14)
    weights = hard_weights(160 if name == "mxfp4" else 150, dtype)
    codes, scales = ROUNDINGS[name].quantize(weights)
    for placed in on_each_set(Dense(weights)):
        found = quantized(placed, ROUNDINGS[name])
        assert_same_bits(found.scales, scales)
        assert_same_bits(found.codes, codes)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "int2g32", "int3g64", "int6g32"])
def test_the_gpus_stack_holds_the_rounded_weights_in_bf16_where_they_fit(name):
    matrix = hard_mxfp4(np.arange(10, 250))
    wanted = reference(decoded(matrix), name)
    exact, approx = (for_gpu(matrix, grid_named(name), dtype) for dtype in (jnp.float32, jnp.bfloat16))
    held, *scales = map(np.asarray, jax.tree.leaves(exact))
    assert_same_bits(held.astype(np.float32) * (scales[0][..., None] if isinstance(exact, Int8) else 1), wanted)
    assert_same_bits(np.float32(approx.values), np.float32(terms.split(wanted)[0]))
    if name in ("int2", "int8", "fp8", "mxfp4", "int2g32", "int3g32", "int3g64", "int6g1", "int6g32"):
        assert held.dtype == jnp.bfloat16


def test_the_gpus_stack_does_not_hide_a_nan():
    weights = np.ones((1, 64), np.float32)
    weights[0, 40] = np.nan
    for matrix in Dense(weights), MXFP4(np.ones((1, 32), np.uint8), np.uint8([[127, 255]])):
        values = np.float32(stacked([with_kernels(matrix, FOR_PROMPTS)], jnp.bfloat16, grid_named("int3g32")).terms[0])
        assert np.isnan(values).ravel().tolist() == [False] * 32 + [True] * 32


@needs_triton
@pytest.mark.parametrize("kernels", [FOR_PROMPTS, FOR_DECODING])
@pytest.mark.parametrize(("form", "name"), [("mxfp4", "int3g32"), ("bf16", "int3g32"), ("int8", "fp8")])
def test_the_gpu_multiplies_a_rounded_stack_with_float32_accuracy(form, name, kernels):
    matrices = [with_kernels(random_matrix(form, 40, 96, seed), kernels) for seed in range(2)]
    x = random_rows(products.tile_rows(kernels, np.float32), matrices[0])
    found = jax.jit(products.multiply_tiles)(x, stacked(matrices, jnp.float32, grid_named(name)), np.int32([1]))
    assert_same_product(found, x.astype(np.float64) @ reference(decoded(matrices[1]), name).T)
