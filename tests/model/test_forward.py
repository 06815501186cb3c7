import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import DATA, NAMES, PROMPTS, close, expected, ids

from kimi_k3 import TopK, forward, init_state
from kimi_k3.offload import load_weights

pytestmark = pytest.mark.usefixtures("unoptimised")
cases = pytest.mark.parametrize(("name", "kernels"), [(name, kernels) for name in NAMES for kernels in ("jax", "auto")])


@functools.cache
def model(name="k3-tiny", kernels="jax"):
    return load_weights(DATA / name, kernels=kernels)


@cases
@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_oracle(name, kernels, prompt):
    (config, weights), truth = model(name, kernels), expected(name)
    output = forward(config, weights, ids(prompt, name), init_state(config, 256))
    close(output.logits, truth[f"{prompt}.logits"], 1e-3)
    if prompt == "prompt37":
        close(np.stack(output.hidden), truth["prompt37.hidden"], 2e-5)
        close(output.final_hidden, truth["prompt37.final_hidden"], 3e-4)

    assert list(config.moe_layers) == truth["moe_layers"].tolist()
    routing = jax.tree.map(lambda *layers: np.stack(layers), *output.routings)
    order, ranked = routing.ids.argsort(-1), -np.sort(-routing.scores.selection)
    np.testing.assert_array_equal(np.take_along_axis(routing.ids, order, -1), truth[f"{prompt}.router_ids"])
    close(np.take_along_axis(routing.weights, order, -1), truth[f"{prompt}.router_weights"], 2e-5)
    close(ranked[..., config.moe.top_k - 1] - ranked[..., config.moe.top_k], truth[f"{prompt}.router_margin"], 2e-5)

    for token, logits in zip(truth[f"{prompt}.greedy_ids"], truth[f"{prompt}.greedy_logits"], strict=True):
        close(output.logits[-1], logits, 1e-3)
        assert np.argmax(output.logits[-1]) == token
        output = forward(config, weights, np.array([token], np.int32), output.state)


@cases
def test_fewer_experts(name, kernels):
    config, weights = model(name, kernels)
    for k in {1, 2, config.moe.top_k // 2}:
        logits = forward(config, weights, ids(name=name), policy=TopK(k)).logits
        close(logits, expected(name)[f"prompt37.logits_top{k}"], 1e-3)


def test_jit_and_vmap():
    config, weights = model()
    batch = np.stack([ids("prompt37")[:5], ids("prompt5")])
    logits = jax.jit(jax.vmap(lambda row: forward(config, weights, row).logits))(batch)
    close(logits, np.stack([expected()["prompt37.logits"][:5], expected()["prompt5.logits"]]), 1e-3)


@pytest.mark.slow
def test_the_gradient_matches_a_finite_difference():
    config, weights = model()
    config, weights = replace(config, layers=5), replace(weights, layers=weights.layers[:5])
    table, prompt = weights.embedding.astype(jnp.float32), ids()[:20]

    @jax.jit
    @jax.value_and_grad
    def loss(table):
        every_expert = TopK(config.moe.experts)  # so that no route can flip
        logits = forward(config, replace(weights, embedding=table), prompt, policy=every_expert).logits
        return -jax.nn.log_softmax(logits)[jnp.arange(19), prompt[1:]].mean()

    _, gradient = loss(table)
    step = 0.01 * gradient / jnp.sum(gradient**2)
    assert (loss(table + step)[0] - loss(table - step)[0]) == pytest.approx(0.02, rel=0.01)


def test_a_cache_that_overflows_gives_no_plausible_result():
    config, weights = model()
    first = forward(config, weights, ids("prompt150"), init_state(config, 256))
    assert np.isnan(forward(config, weights, ids("prompt150"), first.state).logits).all()
