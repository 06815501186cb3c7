import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import DATA, NAMES, PROMPTS, close, expected, ids

from kimi_k3 import Capture, Edit, K3Error, TopK, forward, init_state
from kimi_k3.model import embed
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [5, -1]}, "Token id -1 is out of range"),
        ({"ids": jnp.array([5, 999])}, "Token id 999 is out of range"),
        ({"ids": [5, 2**32 + 5]}, "out of range"),
        ({"ids": []}, "The prompt is empty"),
        ({"ids": [[5, 6]]}, "flat list or array of integers"),
        ({"ids": [[5], [6, 7]]}, "flat list or array of integers"),
        ({"ids": [5.0, 6.0]}, "flat list or array of integers"),
        ({"ids": "It is"}, "`load_prompt` makes them from a text"),
        ({"dtype": jnp.int32}, "dtype must be a floating type"),
        ({"dtype": "exact"}, "dtype must be a floating type"),
        ({"policy": 3}, "policy must be a function"),
        ({"start": "1"}, "start must be an integer"),
        ({"start": 1.5}, "start must be an integer"),
        ({"capture": Capture("mlp_out@2", name=3)}, "name must be a text"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(K3Error, match=message):
        forward(*model(), **{"ids": [5, 6]} | options)


def test_a_state_needs_a_number_of_tokens():
    with pytest.raises(K3Error, match="capacity must be an integer"):
        init_state(model()[0], "8")


def test_under_jit_a_wrong_id_gives_no_plausible_result():
    _, weights = model()
    rows = jax.jit(embed)(weights, jnp.array([5, -1, 999]), ())
    assert np.isnan(rows).all(axis=1).tolist() == [False, True, True]


@pytest.mark.parametrize("expert", [-1, 32])
def test_an_id_that_is_no_experts_is_refused_or_gives_nan(expert):
    config, weights = model()

    def policy(config, scores):
        chosen, shares = TopK()(config, scores)
        return chosen.at[:, 0].set(expert), shares

    for options in {"policy": policy}, {"edits": Edit("expert_ids@3", lambda chosen, at: chosen.at[:, 0].set(expert))}:
        with pytest.raises(K3Error, match="outside 0 to 31"):
            forward(config, weights, ids("prompt5"), **options)

    shallow = replace(weights, layers=weights.layers[:2])
    for given, is_nan in (policy, True), (TopK(), False):
        logits = jax.jit(functools.partial(forward, config, policy=given))(shallow, jnp.array(ids("prompt5"))).logits
        assert (np.isnan(logits) == is_nan).all()


def test_positions_may_be_an_array_of_jax_and_no_policy_is_the_models_own():
    def run(positions, **options):
        edit = Edit.zero("mlp_out@2", positions=positions)
        capture = Capture("final", positions=positions)
        return forward(*model(), ids("prompt5"), edits=edit, capture=capture, **options).captured["final"]

    np.testing.assert_array_equal(run(jnp.array([1, 3]), policy=None), run([1, 3]))
