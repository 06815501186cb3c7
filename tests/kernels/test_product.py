from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import FORMATS, assert_same_product, in_windows, random_matrix, random_rows

from kimi_k3.kernels import Dense, Window, choose_kernels, cpu, gpu, matmul, plain, with_kernels
from kimi_k3.kernels.formats import dequantize

product = jax.jit(matmul)
SETS = cpu.instruction_sets()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (7, 31), (101, 2100), (5, 16_500)])
def test_a_row_has_one_result_for_any_neighbours_offset_and_instruction_set(form, shape):
    matrix = random_matrix(form, *shape)
    x = random_rows(140, matrix)
    whole = np.asarray(product(x, with_kernels(matrix, SETS[0])))
    assert_same_product(whole, product(x, matrix))
    for kernels in SETS:
        shifted = with_kernels(in_windows(matrix, offset=3), kernels)
        for count in (1, 2, 3, 4, 5, 6, 7, 23, 40, 139):
            padded = np.zeros_like(x)
            padded[:count] = x[-count:]
            result = np.asarray(product(padded, shifted))
            np.testing.assert_array_equal(result[:count], whole[-count:])
            assert not result[count:].any()


@pytest.mark.parametrize("form", FORMATS)
def test_plain_jax_in_bands_equals_float64(form):
    matrix = random_matrix(form, 1200, 2048)
    assert plain.BAND_WEIGHTS < 1200 * 2048
    x, weights, shifted = random_rows(3, matrix), np.asarray(dequantize(matrix), np.float64), in_windows(matrix, 8)
    assert_same_product(product(x, shifted), x @ weights.T)

    by_head, part = jax.jit(plain.multiply_by_head, static_argnums=(2, 3)), weights.reshape(3, 400, -1)[:, 100:250]
    assert_same_product(by_head(x[None], shifted, range(100, 250), False)[0], np.einsum("hc,hrc->hr", x, part))
    x = x[:, :150]
    assert_same_product(by_head(x[None], shifted, range(100, 250), True)[0], np.einsum("hr,hrc->hc", x, part))


def test_a_window_outside_its_buffer_is_refused():
    window = Window(jnp.zeros(100, jnp.uint8), jnp.int32(40), (4, 4), np.dtype(np.float32))
    with pytest.raises(Exception, match="outside their buffer"):
        product(np.ones((1, 4), np.float32), Dense(window, SETS[0])).block_until_ready()


def test_the_memory_probe_reads_every_value():
    assert cpu.sum_squares(jnp.full(1_500_001, 2.0)) == 4 * 1_500_001


def test_a_library_newer_than_jaxlib_is_not_registered_and_the_fallback_is_loud(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "instruction_sets", cpu.instruction_sets.__wrapped__)
    monkeypatch.setattr(cpu, "_jaxlib_ffi_version", lambda: (0, 0))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    assert choose_kernels("cpu") == "jax"
    assert "plain JAX" in caplog.text
    assert "FFI" in caplog.text


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("rows", [1, 20])
def test_the_product_for_tensor_cores_has_float32_accuracy(form, rows):
    matrix = random_matrix(form, 50, 640)
    x, weights = random_rows(rows, matrix), np.asarray(dequantize(matrix), np.float64)
    for stored in (matrix, in_windows(matrix, offset=3)):
        assert_same_product(product(x, with_kernels(stored, gpu.CUDA)), x @ weights.T)


def test_three_bf16_add_up_to_a_float32():
    x = np.random.default_rng(0).standard_normal(10_000, np.float32) * np.logspace(-20, 20, 10_000, dtype=np.float32)
    np.testing.assert_array_equal(sum(np.asarray(term, np.float64) for term in jax.jit(gpu.split)(x)), x)


@pytest.mark.parametrize("kernels", [SETS[0], gpu.CUDA])
def test_a_new_format_is_multiplied_by_plain_jax(kernels):
    values = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    matrix = SimpleNamespace(shape=(4, 64), kernels=kernels, rows=lambda start, count: jnp.array(values))
    np.testing.assert_allclose(matmul(jnp.eye(64), matrix), values.T, rtol=1e-6)
