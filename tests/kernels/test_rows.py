"""The CPU's other kernels against their definitions in plain JAX, at sizes that the tiny checkpoints do not reach."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import assert_same_product, random_matrix

from kimi_k3 import attnres, moe
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.kernels import PLAIN, Window, library
from kimi_k3.kernels.cpu import kernels_on, products
from kimi_k3.mixers import cache, kda, latents
from kimi_k3.ops import MLPWeights, rms_norm
from kimi_k3.segments import Segments, unstacked

KERNELS = kernels_on(library.instruction_sets()[0])
PACKED = np.array([[3, 2], [5, 1], [0, 0], [9, 11]], np.int32)  # segments, with padding before and between them


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_agree(function, *arguments, rows=slice(None)):
    fast, plain = (jax.tree.leaves(jax.jit(partial(function, kernels=k))(*arguments)) for k in (KERNELS, PLAIN))
    for ours, theirs in zip(fast, plain, strict=True):
        assert_same_product(np.asarray(ours)[rows], np.asarray(theirs)[rows])


def test_a_norm_and_a_convolution():
    assert_agree(partial(rms_norm, eps=0.1), normal(70, 3, 1001), normal(1001))
    for histories in normal(4, 3, 700), None:
        assert_agree(kda.convolve, 30 * normal(700, 1, 4), normal(40, 700), Segments(40, PACKED), histories)


def test_a_stack_of_states_is_taken_apart_without_a_slice_for_each():
    stack = normal(5, 3, 7), normal(5, 9).astype(jnp.bfloat16), np.arange(5, dtype=np.int32)
    take_apart = jax.jit(partial(unstacked, kernels=KERNELS))
    np.testing.assert_equal(jax.device_get(take_apart(stack)), list(zip(*stack, strict=True)))
    assert "slice" not in take_apart.lower(stack).compile().as_text().partition("ENTRY")[2]


@pytest.mark.parametrize("layer", [0, 1, 12, 13, 93])
def test_attention_over_depth(layer):
    def mix(total, bank, norm, query, kernels):
        return attnres.mix(K3, attnres.MixWeights(norm, query), attnres.Stream(total, bank, jnp.int32(layer), kernels))

    assert_agree(mix, normal(40, 333), normal(8, 40, 333), normal(333), 0.1 * normal(1, 333))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("position", "tokens"), [(0, 300), (8190, 5)])
def test_latent_attention_in_several_runs_of_keys(dtype, position, tokens):
    def keys(position):
        return cache.Keys(jnp.asarray(normal(1, 8448, 21), dtype), np.array([position], np.int32))

    def first(count, rows):
        return Segments(rows, np.array([[0, count]], np.int32))

    query, segments = normal(tokens + 3, 35, 21), first(tokens, tokens + 3)
    assert_agree(partial(latents.attend_latents, latent_size=17), query, segments, keys(position))

    attend = jax.jit(partial(latents.attend_latents, latent_size=17, kernels=KERNELS))
    whole, last = attend(query, segments, keys(position)), slice(tokens - 1, tokens)
    np.testing.assert_array_equal(attend(query[last], first(1, 1), keys(position + tokens - 1)), whole[last])
    assert not np.asarray(whole)[tokens:].any()


@pytest.mark.parametrize("has_caches", [True, False])
def test_latent_attention_in_packed_rows(has_caches):
    with_caches = cache.Keys(normal(4, 128, 21), np.array([0, 127, 5, 60], np.int32))
    keys = with_caches if has_caches else cache.Keys(normal(1, 20, 21), np.zeros(4, np.int32), PACKED[:, 0])
    assert_agree(partial(latents.attend_latents, latent_size=17), normal(20, 35, 21), Segments(20, PACKED), keys)


def applied(config, weights, x, choices, spans, rounded=False):
    arrays = [jax.tree.leaves(own) for own in weights]
    starts = np.cumsum([0, *(array.nbytes for array in arrays[0])][:-1], dtype=np.int32)
    buffers = [np.concatenate([array.reshape(-1).view(np.uint8) for array in own]) for own in arrays]
    windows = [Window(None, column, array.shape, array.dtype) for column, array in enumerate(arrays[0])]
    layout = jax.tree.structure(weights[0]).unflatten(windows)
    layout = [replace(matrix, kernels=KERNELS) for matrix in (layout.gate, layout.up, layout.down)]
    experts = products.ExpertGroup(layout, buffers, np.tile(starts, (len(weights), 1)), np.array(spans, np.int32))
    empty = jnp.zeros_like(x), jnp.zeros(len(choices.weights))
    return jax.device_get(
        products.apply_experts(*empty, x, choices, experts, config.situ_caps or (None, None), rounded)
    )


@pytest.mark.parametrize("caps", [None, (4.0, 25.0)])
@pytest.mark.parametrize("scale", [1e-4, 0.1, 30])
def test_grouped_experts_equal_the_experts_one_by_one(caps, scale):
    config, spans = replace(K3, situ_caps=caps), [(0, 1), (1, 0), (1, 700), (701, 600)]
    shapes = {"mxfp4": (96, 64), "int8": (96, 64), "bf16": (64, 96)}
    weights = [MLPWeights(*(random_matrix(form, *shape, seed) for form, shape in shapes.items())) for seed in range(4)]
    x, rows = scale * normal(50, 64), np.random.default_rng(0).integers(50, size=(2, 1301), dtype=np.int32)
    totals, norms = applied(config, weights, x, choices := products.Choices(*rows, normal(1301)), spans)

    outputs = np.stack([moe.expert(config, own, x) for own in weights])
    terms = choices.weights[:, None] * outputs[np.repeat(range(4), [count for _, count in spans]), choices.sources]
    np.add.at(wanted := np.zeros(x.shape), choices.targets, terms)
    assert_same_product(totals, wanted)
    assert_same_product(norms, np.linalg.norm(terms, axis=-1))


def test_grouped_experts_round_where_approx_does():
    weights = MLPWeights(*(random_matrix("bf16", 64, 64, seed) for seed in range(3)))
    x, rows = jnp.asarray(0.2 * normal(50, 64), jnp.bfloat16), np.arange(50, dtype=np.int32)
    choices = products.Choices(rows, rows, np.ones(50, np.float32))
    totals, _ = applied(K3, [weights], x.astype(jnp.float32), choices, [(0, 50)], rounded=True)
    assert np.mean(totals == moe.expert(K3, weights, x)) > 0.98


def test_a_choice_outside_the_arrays_is_refused():
    weights, rows = MLPWeights(*(random_matrix("f32", 4, 4),) * 3), np.array([0, 2], np.int32)
    for sources, targets, count in (rows, 0 * rows, 2), (0 * rows, rows, 2), (0 * rows, 0 * rows, 3):
        with pytest.raises(Exception, match=r"does not exist|outside the table"):
            applied(K3, [weights], normal(2, 4), products.Choices(sources, targets, normal(2)), [(0, count)])


@pytest.mark.parametrize("memories", [list(normal(4, 3, 40, 70, seed=5)), None], ids=["states", "whole"])
def test_the_delta_rule_and_its_gradient_in_packed_rows(memories):
    def with_gradient(memories, terms, kernels):
        results, back = jax.vjp(
            partial(kda.delta_rule, segments=Segments(20, PACKED), kernels=kernels), memories, terms
        )
        return results, back((memories and list(normal(4, 3, 40, 70)), normal(20, 3, 70)))

    query, key, log_decay = (normal(20, 3, 40, seed=seed) for seed in (1, 2, 3))
    terms = kda.Terms(query, key / 7, normal(20, 3, 70, seed=4), -abs(log_decay), jax.nn.sigmoid(normal(20, 3, 1)))
    assert_agree(with_gradient, memories, terms)


def test_a_segment_outside_the_rows_is_refused():
    with pytest.raises(Exception, match="outside the rows"):
        kda.convolve(normal(7, 1, 4), normal(19, 7), Segments(19, PACKED), None, KERNELS).block_until_ready()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("places", [[4], [5], [3, 5, 0, 9, 4]])
def test_rows_are_put_in_their_places_or_dropped(places, dtype):
    array, rows = (
        np.arange(15).reshape(5, 3).astype(dtype),
        -np.arange(1, 1 + 3 * len(places)).reshape(-1, 3).astype(dtype),
    )
    wanted = jnp.array(array).at[np.int32(places)].set(rows, mode="drop")
    for put_rows in KERNELS.put_rows, cache._put_rows:
        given = jnp.array(array)
        np.testing.assert_array_equal(jax.jit(put_rows)(given, np.int32(places), rows), wanted)
        np.testing.assert_array_equal(given, array)
