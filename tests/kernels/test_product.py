from types import SimpleNamespace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from matrices import FORMATS, assert_same_product, in_windows, needs_triton, random_matrix, random_rows

from kimi_k3.kernels import (
    Dense,
    Window,
    library,
    matmul,
    matmul_by_head,
    matmuls,
    plain,
    with_kernels,
)
from kimi_k3.kernels.cpu import kernels_on, products
from kimi_k3.kernels.cuda import terms, tiles
from kimi_k3.kernels.cuda.sets import FOR_PROMPTS
from kimi_k3.kernels.formats import dequantize
from kimi_k3.offload.backends import choose_backend

product = jax.jit(matmul)
SETS = [kernels_on(name) for name in library.instruction_sets()]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (7, 31), (101, 2100), (5, 16_500)])
def test_a_row_has_one_result_for_any_neighbours_offset_and_instruction_set(form, shape):
    matrix = random_matrix(form, *shape)
    x = random_rows(140, matrix)
    for kernels in SETS:
        whole = np.asarray(product(x, with_kernels(matrix, kernels if kernels.name == "amx" else SETS[-1])))
        assert_same_product(whole, product(x, matrix))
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
    assert library.sum_squares(jnp.full(1_500_001, 2.0)) == 4 * 1_500_001


def test_a_library_newer_than_jaxlib_is_not_registered_and_the_fallback_is_loud(monkeypatch, caplog):
    monkeypatch.setattr(library, "instruction_sets", library.instruction_sets.__wrapped__)
    monkeypatch.setattr(library, "_jaxlib_ffi_version", lambda: (0, 0))
    monkeypatch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: pytest.fail("registered"))
    assert choose_backend("cpu").name == "jax"
    assert "plain JAX" in caplog.text
    assert "FFI" in caplog.text


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("rows", [1, 20])
def test_the_product_for_tensor_cores_has_float32_accuracy(form, rows):
    matrix = random_matrix(form, 50, 640)
    x, weights = random_rows(rows, matrix), np.asarray(dequantize(matrix), np.float64)
    for stored in (matrix, in_windows(matrix, offset=3)):
        assert_same_product(product(x, with_kernels(stored, FOR_PROMPTS)), x @ weights.T)


def test_three_bf16_add_up_to_a_float32():
    x = np.random.default_rng(0).standard_normal(10_000, np.float32) * np.logspace(-20, 20, 10_000, dtype=np.float32)
    np.testing.assert_array_equal(sum(np.asarray(term, np.float64) for term in jax.jit(terms.split)(x)), x)


@pytest.mark.parametrize("kernels", [SETS[0], FOR_PROMPTS])
def test_a_new_format_is_multiplied_by_plain_jax(kernels):
    values = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    matrix = SimpleNamespace(shape=(4, 64), kernels=kernels, rows=lambda start, count: jnp.array(values))
    np.testing.assert_allclose(matmul(jnp.eye(64), matrix), values.T, rtol=1e-6)


@pytest.mark.parametrize("kernels", SETS, ids=repr)
@pytest.mark.parametrize("form", FORMATS)
def test_bf16_rows_have_one_result_among_any_neighbours_and_padding(form, kernels):
    matrix = random_matrix(form, 70, 1100)
    x, multiply = random_rows(140, matrix).astype(jnp.bfloat16), jax.jit(products.multiply)
    [whole] = multiply(x, [matrix := with_kernels(matrix, kernels)])
    weights, values = np.asarray(dequantize(matrix), np.float64), x.astype(np.float64)
    if (form, kernels.name) == ("mxfp4", "avx2"):
        groups = x.astype(np.float32).reshape(len(x), -1, 32)
        peaks = np.abs(groups).max(axis=-1, keepdims=True)
        values = (np.rint(groups * (np.float32(127) / peaks)) * peaks.astype(np.float64) / 127).reshape(x.shape)
    assert_same_product(np.asarray(whole), values @ weights.T)
    for step in (2, 5, 11, 30, 70, 140):
        kept = np.arange(140)[:, None] % step == 0
        np.testing.assert_array_equal(multiply(x * kept, [matrix])[0], whole * kept)


@pytest.mark.parametrize("kernels", SETS, ids=repr)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_input_or_scale_is_not_lost(kernels, bad):
    matrix = with_kernels(random_matrix("mxfp4", 4, 96), kernels)
    x = random_rows(2, matrix)
    x[0, 70], matrix.scales[1, 2] = bad, 255
    for dtype in (np.float32, jnp.bfloat16):
        assert np.isfinite(product(x.astype(dtype), matrix)).tolist() == [[False] * 4, [True, False, True, True]]


def test_matrices_of_any_formats_share_a_call_on_any_number_of_threads():
    matrices = [with_kernels(random_matrix(form, 300 + n, 512, n), SETS[0]) for n, form in enumerate(FORMATS * 2)]
    x, together = random_rows(600, matrices[0]), jax.jit(matmuls)
    assert together.lower(x, None, *matrices).as_text().count("k3_multiply") == 1
    alone = [None, *(np.asarray(product(x, matrix)) for matrix in matrices)]
    for threads in (1, 7, library.allowed_cores()):
        library.set_threads(threads)
        np.testing.assert_equal(jax.device_get(together(x, None, *matrices)), alone)


@pytest.mark.parametrize("form", FORMATS)
def test_each_head_meets_its_own_rows(form):
    matrix = random_matrix(form, 3 * 70, 75)
    part, by_head = (
        np.asarray(dequantize(matrix), np.float64).reshape(3, 70, -1)[:, 5:42],
        jax.jit(matmul_by_head, static_argnums=(2, 3)),
    )
    x, matrix = random_rows(33, matrix).reshape(11, 3, -1), with_kernels(in_windows(matrix, 3), SETS[0])
    assert_same_product(by_head(x, matrix, range(5, 42), False), np.einsum("thc,hrc->thr", x, part))
    assert_same_product(by_head(x[..., :37], matrix, range(5, 42), True), np.einsum("thr,hrc->thc", x[..., :37], part))


@pytest.mark.parametrize("form", FORMATS)
def test_the_gradient_is_a_transposed_product_with_float32_accuracy(form):
    matrix, rng = random_matrix(form, 301, 600), np.random.default_rng(0)
    gradient = rng.standard_normal((270, 301), np.float32) * (np.arange(270) % 50 > 0)[:, None]
    true = gradient @ np.asarray(dequantize(matrix), np.float64)
    for kernels in [*SETS, FOR_PROMPTS] if tiles.CAN_LAUNCH else SETS:
        own = with_kernels(matrix if kernels == FOR_PROMPTS else in_windows(matrix, offset=3), kernels)
        back = jax.jit(lambda x, own, gradient: jax.vjp(lambda x: matmul(x, own), x)[1](gradient)[0])
        assert_same_product(back(random_rows(270, matrix), own, gradient), true)


def test_the_gradient_of_bf16_activations_is_multiplied_as_bf16():
    matrix = with_kernels(random_matrix("mxfp4", 70, 64), SETS[0])
    x, gradient = (np.random.default_rng(0).standard_normal((9, n)).astype(ml_dtypes.bfloat16) for n in (64, 70))
    back = jax.jit(lambda x, own, gradient: jax.vjp(lambda x: matmul(x, own), x)[1](gradient)[0])
    assert "rounded = true" in back.lower(x, matrix, gradient).as_text()
    true = gradient.astype(np.float64) @ np.asarray(dequantize(matrix), np.float64)
    np.testing.assert_allclose(np.float64(back(x, matrix, gradient)), true, rtol=2**-8, atol=1e-5)
