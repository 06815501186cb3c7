"""The GPU's kernels against their definitions. Without a GPU they are interpreted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import FORMATS, assert_same_product, random_matrix, random_rows

from kimi_k3 import attnres
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.kernels import MXFP4, PLAIN, Dense, matmul, target, with_kernels
from kimi_k3.kernels.cuda import attention, products, rows, sorting, tiles
from kimi_k3.kernels.cuda.sets import FOR_DECODING, FOR_PROMPTS
from kimi_k3.kernels.formats import dequantize
from kimi_k3.mixers import kda, mla
from kimi_k3.offload.backends import choose_backend
from kimi_k3.ops import rms_norm

pytest.importorskip(tiles.TRITON)
product = jax.jit(matmul)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def true_product(x, matrix):
    return np.asarray(x, np.float64) @ np.asarray(dequantize(matrix), np.float64).T


@pytest.mark.parametrize("form", FORMATS)
def test_a_decoded_row_is_accurate_and_has_the_same_bits_among_any_others(form):
    matrix = with_kernels(random_matrix(form, 70, 992), FOR_DECODING)
    whole = product(x := random_rows(8, matrix), matrix)
    assert_same_product(whole, true_product(x, matrix))
    np.testing.assert_array_equal(product(x[5:6], matrix), whole[5:6])


@pytest.mark.parametrize("kernels", [FOR_PROMPTS, FOR_DECODING])
def test_no_bit_of_a_float32_activation_is_lost(kernels):
    np.testing.assert_array_equal(product(x := normal(8, 64), Dense(jnp.eye(64, dtype=jnp.bfloat16), kernels)), x)


def test_every_byte_and_scale_of_mxfp4_is_decoded():
    scales = np.array([3, 100, 127, 130, 250, 255], np.uint8)
    codes = np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1))
    matrix = MXFP4(codes, np.repeat(scales[:, None], 16, axis=1), FOR_DECODING)
    np.testing.assert_array_equal(
        product(jnp.eye(512, dtype=jnp.bfloat16), matrix).astype(np.float32).T, dequantize(matrix)
    )


@pytest.mark.parametrize("kernels", [FOR_PROMPTS, FOR_DECODING])
@pytest.mark.parametrize("form", FORMATS)
def test_each_tile_meets_its_own_matrix_of_a_stack(form, kernels):
    matrices = [with_kernels(random_matrix(form, 40, 96, seed), kernels) for seed in range(3)]
    owners, count = np.array([2, -1, 0, 2], np.int32), products.tile_rows(kernels, np.float32)
    x = random_rows(len(owners) * count, matrices[0])
    found = jax.jit(lambda x, own: products.multiply_tiles(x, products.stack(own), owners))(x, matrices)
    for tile in (slice(n * count, (n + 1) * count) for n in np.flatnonzero(owners >= 0)):
        assert_same_product(found[tile], true_product(x[tile], matrices[owners[tile.start // count]]))


@pytest.mark.parametrize("count", [1, 3, 64])
def test_outputs_are_added_in_the_order_of_the_experts_whatever_the_windows(count):
    rng, (tokens, k, experts, width) = np.random.default_rng(0), (13, 5, 9, 20)
    ids = rng.integers(1, experts, (tokens, k), np.int32)  # a token may choose an expert twice
    weights = rng.choice(np.float32([0, 1, 2, 0.5]), (tokens, k))
    outputs = normal(tokens * k, width) * 10.0 ** rng.integers(-3, 4, (tokens * k, 1)).astype(np.float32)
    table = jax.jit(sorting.sort, static_argnums=(2, 3))(ids, weights, experts, 4)

    @jax.jit
    def add(totals, first, number):
        window = sorting.window(table, table.ranks - first, 3, number, count)
        return sorting.add_outputs(totals, jnp.asarray(outputs)[window.choices], table, window)

    totals, expected = jnp.zeros((tokens, width)), np.zeros((tokens, width), np.float32)
    for first in range(0, experts, 3):
        for number in range(-(-16 // count)):
            totals = add(totals, first, number)
    for choice in np.argsort(ids.ravel(), kind="stable"):
        expected[choice // k] += weights.ravel()[choice] * outputs[choice]
    np.testing.assert_array_equal(totals, expected)


def test_a_rows_length_has_the_same_bits_among_any_others():
    whole = jax.jit(rows.lengths)(x := normal(40, 333))
    np.testing.assert_allclose(whole, np.linalg.norm(x, axis=1), rtol=1e-6)
    np.testing.assert_array_equal(jax.jit(rows.lengths)(x[5:6]), whole[5:6])


@pytest.mark.parametrize("layer", [0, 13, 93])
def test_a_norm_and_attention_over_depth(layer):
    def tap(total, bank, kernels):
        weights = attnres.MixWeights(normal(333), 0.1 * normal(1, 333))
        mixed = attnres.mix(K3, weights, attnres.Stream(total, bank, jnp.int32(layer), kernels))
        return rms_norm(mixed, normal(333, seed=1), 0.1, kernels)

    ours, theirs = (jax.jit(partial(tap, kernels=k))(normal(5, 333), normal(8, 5, 333)) for k in (FOR_DECODING, PLAIN))
    assert_same_product(np.asarray(ours), np.asarray(theirs))


@pytest.mark.parametrize("size", [24, pytest.param(128, marks=pytest.mark.slow)])
def test_the_delta_rule_at_every_decay_and_with_nearly_parallel_keys(size):
    decays = np.float32([0, -1e-3, -5, -80])[:, None] * np.ones((70, 1, size), np.float32)
    mixed = np.random.default_rng(0).choice(np.float32([0, -0.01, -1, -5]), (70, 1, size))
    key = kda.with_length(normal(1, 5, size) + 0.01 * normal(70, 5, size), 1)
    strength = jax.nn.sigmoid(3 + normal(70, 5, 1))
    terms = kda.Terms(
        normal(70, 5, size, seed=1), key, normal(70, 5, size, seed=2), np.hstack([decays, mixed]), strength
    )
    found = jax.jit(kda.delta_rule, static_argnums=2)(memory := normal(5, size, size), terms, FOR_PROMPTS)
    for ours, theirs in zip(found, jax.jit(kda.recurrent)(memory, terms), strict=True):
        assert_same_product(np.asarray(ours), np.asarray(theirs))


def attended(function, form, capacity, position, tokens, scale=1.0, dtype=np.float32):
    expand, gain = random_matrix(form, 3 * 20, 32), np.full(32, scale, np.float32)
    cache = np.hstack([rms_norm(normal(640, 32), gain, 0), normal(640, 4)])[:capacity].astype(dtype)
    own, shared = (normal(640, 3, size)[position:][:tokens] for size in (8, 4))
    state, positions = mla.MLAState(cache, np.int32(position + tokens)), position + np.arange(tokens, dtype=np.int32)
    return np.asarray(jax.jit(function)(expand, gain, own * np.float32(0.1 / scale), shared, positions, state))


@pytest.mark.parametrize(("form", "scale"), [("bf16", 1e-6), ("int8", 1), ("f32", 1e6), ("mxfp4", 1)])
def test_flash_attention_has_float32_accuracy_at_any_scale(monkeypatch, form, scale):
    monkeypatch.setattr(attention, "EXPANDED_KEYS", 128)
    ours, theirs = (attended(way, form, 384, 230, 40, scale) for way in (mla._flash(FOR_PROMPTS), mla._through_latents))
    assert_same_product(ours, theirs)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_flash_attention_gives_a_token_the_same_bits_in_any_chunk_and_cache(monkeypatch, dtype):
    monkeypatch.setattr(attention, "EXPANDED_KEYS", 256)
    whole = attended(mla._flash(FOR_PROMPTS), "bf16", 640, 100, 200, dtype=dtype)
    np.testing.assert_array_equal(attended(mla._flash(FOR_PROMPTS), "bf16", 128, 103, 20, dtype=dtype), whole[3:23])
    np.testing.assert_allclose(
        whole, attended(mla._through_latents, "bf16", 640, 100, 200), atol=0.02 * abs(whole).max()
    )


def test_a_gpu_without_bf16_or_a_jax_without_triton_gets_plain_jax(monkeypatch, caplog):
    monkeypatch.setattr(target, "capability", lambda: (8, 6))
    assert choose_backend("gpu").name == "cuda"
    monkeypatch.setattr(tiles, "triton", None)
    assert (choose_backend("gpu").name, "`cuda` extra" in caplog.text) == ("jax", True)
    monkeypatch.setattr(target, "capability", lambda: (7, 5))
    assert (choose_backend("gpu").name, "Ampere" in caplog.text) == ("jax", True)
