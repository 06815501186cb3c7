"""The kernels of sparse attention against NumPy in float64. Without a GPU, its kernels are interpreted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import assert_same_product, needs_triton, random_matrix

from kimi_k3.kernels import PLAIN, library, with_kernels
from kimi_k3.kernels.cpu import kernels_on
from kimi_k3.kernels.cuda import indexer, sparse, terms, top_k
from kimi_k3.kernels.cuda.sets import FOR_DECODING, FOR_PROMPTS
from kimi_k3.kernels.formats import dequantize
from kimi_k3.mixers.cache import Keys
from kimi_k3.mixers.indexer import best_keys
from kimi_k3.mixers.latents import attend_keys
from kimi_k3.segments import Segments

ON_GPU = jax.default_backend() == "gpu"
CPU = kernels_on(library.instruction_sets()[0])
SLOW = [needs_triton, pytest.mark.slow]
every_set = pytest.mark.parametrize(
    "kernels",
    [PLAIN, *[CPU] * (not ON_GPU), pytest.param(FOR_PROMPTS, marks=SLOW), pytest.param(FOR_DECODING, marks=SLOW)],
    ids=lambda kernels: kernels.name,
)
HEADS, KEY, SHARED, LATENT, VALUE = (96, 128, 64, 512, 128) if ON_GPU else (35, 8, 4, 40, 12)


@pytest.fixture(autouse=True)
def small_blocks(traced_with):
    if not ON_GPU:
        traced_with(top_k, "BLOCK", 256)
        traced_with(indexer, "MOST_SCORES", 1)
        traced_with(sparse, "MOST_SCORES", 1 << 17)
        traced_with(sparse, "SUMMED_KEYS", sparse.SUMMED_KEYS | {terms.split_halves: 128})


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def with_outliers(values):
    """Three channels are a thousand times the rest."""
    return values * np.where(np.arange(values.shape[-1]) % (values.shape[-1] // 3 + 1) == 1, 1000, 1).astype(np.float32)


def spans_in_two_caches(capacity, k):
    """16 rows of a sequence that has just begun to drop keys, and 16 of one that fills its cache."""
    counts = np.concatenate([k + 1 + np.arange(16), capacity - np.arange(16)[::-1]])
    return np.stack([np.repeat([0, capacity], 16), counts], axis=1).astype(np.int32)


def true_scores(queries, weights, keys, spans):
    flat = keys.reshape(-1, keys.shape[2]).astype(np.float64)
    for query, weight, (first, count) in zip(queries.astype(np.float64), weights, spans, strict=True):
        yield weight.astype(np.float64) @ np.maximum(query @ flat[first : first + count].T, 0)


def chosen(kernels, queries, weights, keys, spans, k):
    return np.asarray(jax.jit(partial(best_keys, k=k, kernels=kernels))(queries, weights, keys, spans))


@every_set
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("k", [2048, 9000] if ON_GPU else [50, 300])
def test_the_best_keys_among_many_ties(kernels, dtype, k):
    """Small integers make every score exact, and many of them equal: 0.0 and -0.0 too."""
    capacity, heads, size = (140_032, 32, 128) if ON_GPU else (2304, 35, 20)
    queries, weights, keys = (np.rint(0.4 * normal(*s)) for s in ((32, heads, size), (32, heads), (2, capacity, size)))
    weights[::3] = -abs(weights[::3])
    keys[:, ::5] = 0
    spans = spans_in_two_caches(capacity, k)
    keys[0, k + 17 :] = np.nan
    best = [np.sort(np.argsort(-scores, kind="stable")[:k]) for scores in true_scores(queries, weights, keys, spans)]
    np.testing.assert_array_equal(chosen(kernels, *(a.astype(dtype) for a in (queries, weights, keys)), spans, k), best)


def test_the_gpus_ranks_have_the_order_of_the_scores_and_one_zero():
    ranks = top_k.ranks_of(jnp.float32([-np.inf, -1, -1e-30, -0.0, 0.0, 1e-30, 1, np.inf]))
    assert np.sign(np.diff(np.asarray(ranks, np.int64))).tolist() == [1, 1, 1, 0, 1, 1, 1]


@every_set
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_choice_has_float32_accuracy_with_outlying_channels(kernels, scale):
    """The queries undo the keys' outliers, so every channel counts."""
    capacity, k, size = 640, 100, 128 if ON_GPU else 20
    outliers = with_outliers(np.full(size, scale, np.float32))
    queries, weights, keys = normal(32, 32, size) / outliers, normal(32, 32), normal(2, capacity, size) * outliers
    spans = spans_in_two_caches(capacity, k)
    found = chosen(kernels, queries, weights, keys, spans, k)
    for kept, scores in zip(found, true_scores(queries, weights, keys, spans), strict=True):
        assert len(set(kept)) == k
        assert np.delete(scores, kept).max() - scores[kept].min() < 1e-6 * abs(scores).max()


def true_attention(expand, per_head, shared, entries, kept):
    weights = np.asarray(dequantize(expand), np.float64).reshape(HEADS, KEY + VALUE, LATENT)
    for query, shared_query, places in zip(per_head, shared, kept, strict=True):
        latents, shared_keys = np.split(entries[places[places >= 0]].astype(np.float64), [LATENT], axis=1)
        scores = np.einsum("hk,hkl->hl", query, weights[:, :KEY]) @ latents.T + shared_query @ shared_keys.T
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        yield np.einsum("hl,hvl->hv", shares @ latents / shares.sum(axis=1, keepdims=True), weights[:, KEY:])


@every_set
@pytest.mark.parametrize(("form", "scale"), [("bf16", 1e-4), ("int8", 1), ("f32", 1e4)])
def test_attention_over_kept_keys_has_float32_accuracy_with_outlying_channels(kernels, form, scale):
    """Some rows keep all their keys, some fewer than they could, and another sequence's are NaN.

    The latents have a common part, as real ones do. Errors of one sign then add up along a sum.
    """
    capacity, k, position = (8192, 4500, 4490) if ON_GPU else (384, 150, 140)
    gain = with_outliers(np.full(LATENT, scale, np.float32))
    expand = random_matrix(form, HEADS * (KEY + VALUE), LATENT)
    if form != "int8":  # so that the small channels count too
        expand = jax.tree.map(lambda values: (values * scale / gain).astype(values.dtype), expand)
    typical = np.linalg.norm(np.asarray(dequantize(expand), np.float32)[0] * gain)
    outliers = with_outliers(np.ones(SHARED, np.float32))
    latents = (normal(capacity, LATENT) + normal(LATENT)) / np.float32(2)
    entries = np.concatenate([latents * gain, normal(capacity, SHARED) * outliers], axis=1)
    per_head, shared = normal(32, HEADS, KEY) / np.float32(typical * KEY**0.5), normal(32, HEADS, SHARED) / outliers / 8
    kept, rng = np.full((32, k), -1, np.int32), np.random.default_rng(0)
    for row in range(32):
        count = min(k, position + row + 1) if row % 7 else 3 + row
        kept[row, :count] = np.sort(rng.permutation(position + row + 1)[:count])
    keys = Keys(np.stack([np.nan * entries, entries]), np.array([0, position], np.int32), kept=kept)
    segments = Segments(32, np.array([[0, 0], [0, 32]], np.int32))
    found = jax.jit(attend_keys)(with_kernels(expand, kernels), gain, per_head, shared, segments, keys)
    assert_same_product(np.asarray(found), np.stack(list(true_attention(expand, per_head, shared, entries, kept))))
