"""The GPU's kernels against their definitions. Without a GPU they are interpreted."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import FORMATS, assert_same_product, in_windows, needs_triton, random_matrix, random_rows

from kimi_k3 import attnres
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.kernels import MXFP4, PLAIN, Dense, matmul, target, with_kernels
from kimi_k3.kernels.cuda import attention, latents, products, rows, sorting, tiles
from kimi_k3.kernels.cuda.sets import FOR_DECODING, FOR_PROMPTS
from kimi_k3.kernels.formats import dequantize
from kimi_k3.mixers import kda
from kimi_k3.mixers import latents as mla
from kimi_k3.mixers.cache import Keys
from kimi_k3.offload.backends import choose_backend
from kimi_k3.ops import rms_norm
from kimi_k3.segments import Segments

pytestmark = needs_triton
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


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("form", FORMATS)
def test_a_prompts_row_has_the_same_bits_in_a_group_of_any_size(form, dtype):
    matrix = with_kernels(random_matrix(form, 70, 992), FOR_PROMPTS)
    whole = product(x := random_rows(512, matrix).astype(dtype), matrix)
    np.testing.assert_array_equal(product(x[200:328], matrix), whole[200:328])
    if dtype == np.float32:
        assert_same_product(whole, true_product(x, matrix))


@pytest.mark.parametrize("rows", [32, 35])
def test_a_prompts_mxfp4_is_decoded_from_any_byte_of_a_buffer(rows):
    matrices = [with_kernels(random_matrix("mxfp4", rows, 128, seed), FOR_PROMPTS) for seed in range(2)]
    windows = list(map(in_windows, matrices, (3, 304)))
    stack = jax.jit(products.stack, static_argnums=1)(windows, "bfloat16")
    np.testing.assert_array_equal(stack.terms[0].astype(np.float32), list(map(dequantize, matrices)))


def test_no_bit_of_a_decoded_activation_is_lost():
    np.testing.assert_array_equal(product(x := normal(8, 64), Dense(jnp.eye(64, dtype=jnp.bfloat16), FOR_DECODING)), x)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e30])
def test_a_prompts_activation_keeps_all_but_its_last_bit_beside_one_that_is_a_thousand_times_larger(scale):
    x = np.float32(scale) * (0.1 + abs(normal(8, 64)))
    x[:, 0] *= 1000
    found = product(x, Dense(jnp.eye(64, dtype=jnp.bfloat16), FOR_PROMPTS))
    np.testing.assert_array_max_ulp(np.asarray(found), x, 1)


@pytest.mark.parametrize("form", FORMATS)
def test_each_row_of_a_prompts_weights_has_a_range_of_its_own(form):
    matrix, powers = random_matrix(form, 5, 64), np.array([-90, -20, 0, 20, 90])
    if form == "mxfp4":
        matrix = MXFP4(matrix.codes, (matrix.scales + powers[:, None] - [0, 20]).astype(np.uint8))
    elif form == "int8":
        matrix = replace(matrix, scales=np.ldexp(matrix.scales, powers))
    else:
        values = np.ldexp(matrix.values.astype(np.float32), powers[:, None] - np.arange(64) // 4)
        matrix = Dense(values.astype(matrix.values.dtype))
    found = product(jnp.eye(64), with_kernels(matrix, FOR_PROMPTS)).T
    if form != "f32":
        np.testing.assert_array_equal(found, dequantize(matrix).astype(np.float32))
    assert_same_product(np.ldexp(found, -powers[:, None]), np.ldexp(np.float32(dequantize(matrix)), -powers[:, None]))


def test_every_byte_and_scale_of_mxfp4_is_decoded():
    scales = np.array([3, 100, 127, 130, 250, 255], np.uint8)
    codes = np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1))
    matrix = MXFP4(codes, np.repeat(scales[:, None], 16, axis=1), FOR_DECODING)
    np.testing.assert_array_equal(
        product(jnp.eye(512, dtype=jnp.bfloat16), matrix).astype(np.float32).T, dequantize(matrix)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [FOR_PROMPTS, FOR_DECODING])
@pytest.mark.parametrize("form", FORMATS)
def test_each_tile_meets_its_own_matrix_of_a_stack(form, kernels):
    matrices = [with_kernels(random_matrix(form, 40, 96, seed), kernels) for seed in range(3)]
    owners, count = np.array([2, -1, 0, 2], np.int32), products.tile_rows(kernels, np.float32)
    x = random_rows(len(owners) * count, matrices[0])
    found = jax.jit(lambda x, own: products.multiply_tiles(x, products.stack(own, x.dtype), owners))(x, matrices)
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
        window = sorting.window(table, table.ranks - first, 3, number * count, count)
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


@pytest.mark.slow
@pytest.mark.parametrize("size", [24, 128])
def test_the_delta_rule_at_every_decay_and_with_nearly_parallel_keys(size):
    decays = np.float32([0, -1e-3, -5, -80])[:, None] * np.ones((70, 1, size), np.float32)
    mixed = np.random.default_rng(0).choice(np.float32([0, -0.01, -1, -5]), (70, 1, size))
    key = kda.with_length(normal(1, 5, size) + 0.01 * normal(70, 5, size), 1)
    strength = jax.nn.sigmoid(3 + normal(70, 5, 1))
    terms = kda.Terms(
        normal(70, 5, size, seed=1), key, normal(70, 5, size, seed=2), np.hstack([decays, mixed]), strength
    )
    memory = normal(5, size, size)

    def by_kernel(memory, terms):
        [memory], read = kda.delta_rule([memory], terms, Segments(70), FOR_PROMPTS)
        return memory, read

    @partial(jax.jit, static_argnums=0)
    def with_gradient(form):
        found, back = jax.vjp(form, memory, terms)
        return jax.tree.leaves((found, back(tuple(normal(*like.shape, seed=7) for like in found))))

    for ours, theirs in zip(with_gradient(by_kernel), with_gradient(kda.recurrent), strict=True):
        assert_same_product(np.asarray(ours), np.asarray(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("has_states", [True, False])
@pytest.mark.parametrize(
    ("kernels", "segments"),
    [
        (FOR_PROMPTS, Segments(96, np.array([[16, 20], [0, 0], [64, 3]], np.int32))),
        (FOR_DECODING, Segments(8, np.array([[5, 1], [0, 0], [2, 1]], np.int32), is_decoding=True)),
    ],
    ids=["prompts", "decoding"],
)
def test_the_delta_rule_and_its_gradient_in_packed_rows(kernels, segments, has_states):
    query, key, value, decay = (normal(segments.rows, 2, 24, seed=seed) for seed in range(4))
    strength = jax.nn.sigmoid(normal(segments.rows, 2, 1))
    terms = kda.Terms(query, key / 5, value, *map(segments.without_padding, (-abs(decay), strength)))

    memories = list(normal(3, 2, 24, 24)) if has_states else None

    def results(memories, terms, kernels):
        after, read = kda.delta_rule(memories, terms, segments, kernels)
        return after, segments.without_padding(read)

    @jax.jit
    def with_gradient(kernels):
        found, back = jax.vjp(partial(results, kernels=kernels), memories, terms)
        return jax.tree.leaves((found, back(jax.tree.map(lambda like: normal(*like.shape, seed=7), found))))

    for ours, theirs in zip(with_gradient(kernels), with_gradient(PLAIN), strict=True):
        assert_same_product(np.asarray(ours), np.asarray(theirs))


@pytest.mark.parametrize("form", FORMATS)
def test_the_transposed_product(form):
    matrix = with_kernels(random_matrix(form, 70, 160), FOR_PROMPTS)
    found = jax.jit(products.multiply_transposed)(x := normal(130, 70), matrix)
    assert_same_product(found, x.astype(np.float64) @ np.asarray(dequantize(matrix), np.float64))


def entries(count, scale=1.0, seed=0):
    return np.hstack([rms_norm(normal(640, 32, seed=seed), np.full(32, scale, "f4"), 0), normal(640, 4, seed=seed)])[
        :count
    ]


def attended(kernels, segments, keys, queries, form="bf16", scale=1.0):
    """`queries` are each row's number among some fixed ones."""
    expand, gain = with_kernels(random_matrix(form, 3 * 20, 32), kernels), np.full(32, scale, np.float32)
    own, shared = (normal(640, 3, size)[queries] for size in (8, 4))
    function = jax.jit(mla.attend_keys)
    return np.asarray(
        segments.without_padding(function(expand, gain, own * np.float32(0.1 / scale), shared, segments, keys))
    )


def alone(kernels, capacity, position, tokens, form="bf16", scale=1.0, dtype=np.float32, seed=0):
    keys = Keys(entries(capacity, scale, seed).astype(dtype)[None], np.array([position], np.int32))
    return attended(kernels, Segments(tokens), keys, position + np.arange(tokens), form, scale)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "scale"), [("bf16", 1e-6), ("int8", 1), ("f32", 1e6), ("mxfp4", 1)])
@pytest.mark.parametrize(("kernels", "tokens"), [(FOR_PROMPTS, 40), (FOR_DECODING, 1)], ids=["prompts", "decoding"])
def test_attention_has_float32_accuracy_at_any_scale(traced_with, form, scale, kernels, tokens):
    traced_with(attention, "EXPANDED_KEYS", 128)
    assert_same_product(*(alone(way, 384, 230, tokens, form, scale) for way in (kernels, PLAIN)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_flash_attention_gives_a_token_the_same_bits_in_any_chunk_and_cache(traced_with, dtype):
    traced_with(attention, "EXPANDED_KEYS", 256)
    whole = alone(FOR_PROMPTS, 640, 100, 200, dtype=dtype)
    np.testing.assert_array_equal(alone(FOR_PROMPTS, 128, 103, 20, dtype=dtype), whole[3:23])
    np.testing.assert_allclose(whole, alone(PLAIN, 640, 100, 200), atol=0.02 * abs(whole).max())


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [128, 384])
@pytest.mark.parametrize(("kernels", "tokens"), [(FOR_PROMPTS, 40), (FOR_DECODING, 1)], ids=["prompts", "decoding"])
def test_a_sequence_attends_with_the_same_bits_beside_others_that_are_nan(traced_with, kernels, tokens, capacity):
    traced_with(attention, "EXPANDED_KEYS", 256)
    position, cache = capacity - 50, entries(capacity)
    segments = Segments(96, np.array([[0, tokens], [0, 0], [48, tokens]], np.int32))
    keys = Keys(np.stack([np.nan * cache, cache, cache]), np.array([position, 0, position], np.int32))
    packed = attended(kernels, segments, keys, position - 48 + np.arange(96))
    np.testing.assert_array_equal(packed[48 : 48 + tokens], alone(kernels, capacity, position, tokens))


@pytest.mark.slow
def test_a_whole_sequence_attends_to_its_own_rows_with_the_bits_of_a_cache():
    rows = np.full((128, 36), np.nan, np.float32)
    rows[16:86] = entries(70)
    table = np.array([[0, 16], [16, 70], [96, 5]], np.int32)
    keys = Keys(rows[None], np.zeros(3, np.int32), table[:, 0])
    packed = attended(FOR_PROMPTS, Segments(128, table), keys, np.arange(128) - 16)
    np.testing.assert_array_equal(packed[16:86], alone(FOR_PROMPTS, 512, 0, 70))


@pytest.mark.slow
@pytest.mark.parametrize("has_caches", [True, False])
def test_the_form_of_attention_that_a_gpu_differentiates(traced_with, has_caches):
    traced_with(mla, "MOST_SCORES", 1)
    table = np.array([[0, 16], [0, 0], [32, 7]], np.int32)
    with_caches = Keys(normal(3, 128, 36), np.array([100, 0, 3], np.int32))
    keys = with_caches if has_caches else Keys(normal(1, 48, 36), np.zeros(3, np.int32), table[:, 0])
    segments = Segments(48, table)
    arguments = random_matrix("int8", 3 * 20, 32), None, 0.1 * normal(48, 3, 8), normal(48, 3, 4), segments, keys
    forms = mla._by_expanding, mla._through_latents
    assert_same_product(*(np.asarray(segments.without_padding(jax.jit(form)(*arguments))) for form in forms))


def test_a_decoded_tokens_keys_are_cut_into_longer_runs_when_there_are_many(traced_with):
    traced_with(latents, "MOST_RUNS", 2)
    assert_same_product(*(alone(way, 640, 600, 1) for way in (FOR_DECODING, PLAIN)))


def test_a_gpu_without_bf16_or_a_jax_without_triton_gets_plain_jax(monkeypatch, caplog):
    monkeypatch.setattr(target, "capability", lambda: (8, 6))
    assert choose_backend("gpu").name == "cuda"
    monkeypatch.setattr(tiles, "CAN_LAUNCH", False)
    assert (choose_backend("gpu").name, "`cuda` extra" in caplog.text) == ("jax", True)
    monkeypatch.setattr(target, "capability", lambda: (7, 5))
    assert (choose_backend("gpu").name, "Ampere" in caplog.text) == ("jax", True)


@pytest.mark.parametrize(
    ("dtype", "stacked", "tile_rows"), [("bfloat16", jnp.bfloat16, 8), ("float32", jnp.float16, 2)]
)
def test_the_name_of_a_type_chooses_the_form_of_a_stack(dtype, stacked, tile_rows):
    matrix = MXFP4(jnp.zeros((16, 32), jnp.uint8), jnp.zeros((16, 2), jnp.uint8), FOR_PROMPTS)
    assert jax.eval_shape(lambda matrices: products.stack(matrices, dtype), [matrix] * 2).terms[0].dtype == stacked
    assert products.tile_rows(FOR_DECODING, dtype) == tile_rows
