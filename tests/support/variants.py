"""Weight edits, policies and parameters that the tests of training share."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from sited import assert_agree, in_memory

from kimi_k3 import Edit, LowRank, StatefulPolicy, WeightEdit, forward, weigh
from kimi_k3.compat import allow_float64
from kimi_k3.weight_names import matching


def draw(*shape, scale=0.05, seed=0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def factors(config, *patterns, rank=3, scale=0.05, seed=0):
    matrices = [matrix for pattern in patterns for matrix in matching(config, pattern)]
    return {
        name: {"a": draw(rank, inputs, scale=inputs**-0.5, seed=n), "b": draw(outputs, rank, scale=scale, seed=n)}
        for n, (name, (outputs, inputs), *_) in enumerate(matrices, seed)
    }


def lora(params):
    return [LowRank(name, pair["a"], pair["b"]) for name, pair in params.items()]


def favouring(config, bonus=0.02, decay=0.9):
    """Prefers the experts that the sequence has used lately, and gives them more weight."""

    def step(config, scores, state):
        _, chosen = jax.lax.top_k(scores.selection + bonus * state["recent"], config.moe.top_k)
        weights = weigh(config, scores, chosen) * (1 + (bonus * state["recent"])[chosen])
        recent = (decay * state["recent"]).at[chosen[0]].add(weights[0])
        return chosen, weights, {"recent": recent, "count": state["count"] + 1}

    return StatefulPolicy(step, {"recent": np.zeros(config.moe.experts, np.float32), "count": 0})


def of_every_kind(config, seed=0):
    """Parameters, and a variant that uses them in each way that has a gradient."""
    patterns = "layers.[03].self_attn.*_proj*", "layers.0.mlp.*", "layers.2.*moe.[gr]*", "layers.2.*shared*", "lm_head"
    params = {
        "lora": factors(config, *patterns, "layers.1.*.experts.[1-4].w?", seed=seed),
        "vector": draw(config.width, seed=seed),
        "mix": draw(config.width, config.width, scale=0.01, seed=seed),
        "gain": 1 + draw(config.moe.inner_size, seed=seed),
        "rows": 1 + draw(config.width, 1, seed=seed),
        "slope": np.float32(0.3),
        "router": draw(config.width, config.moe.experts, scale=0.01, seed=seed),
    }

    def variant(p):
        def policy(config, scores):
            _, chosen = jax.lax.top_k(scores.selection, config.moe.top_k)
            shift = jnp.take_along_axis(
                jnp.tanh(jnp.dot(scores.input, p["router"], precision="highest")), chosen, axis=1
            )
            return chosen, weigh(config, scores, chosen) * (1 + shift)

        def mixing(value, at):
            return value + jnp.dot(at.values["attn_in"], p["mix"], precision="highest")

        return [
            *lora(p["lora"]),
            Edit.add("embedding", p["vector"]),
            Edit.add("attn_out@1-2", 2 * p["vector"], positions=-1),
            Edit("mlp_out@2", mixing, reads=["attn_in"]),
            Edit("expert_hidden@3", lambda value, at: value * p["gain"]),
            Edit("final", lambda value, at: value + p["slope"] * at.values["mlp_out"], reads="mlp_out"),
            WeightEdit("layers.1.self_attn.o_proj", lambda weight, name: weight * p["rows"]),
            WeightEdit("layers.2.*.experts.[5-8].w2", lambda weight, name: weight * p["gain"]),
            policy,
        ]

    return params, variant


def loss(prompt):
    return lambda logits: -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), np.asarray(prompt)[1:, None], 1).sum()


def in_forward(name, variant, params, prompt, **options):
    made = variant(params)
    policy = next(filter(callable, made), options.pop("policy", None))
    return forward(
        *in_memory(name), prompt, edits=[item for item in made if not callable(item)], policy=policy, **options
    )


def assert_true_gradients(model, name, variant, params, prompts, **options):
    """`forward` runs in float64. In float32 its own gradient for a seldom chosen expert is off by 1e-4."""
    value, grads = model.value_and_grad(variant, params, prompts, metric=list(map(loss, prompts)), **options)

    def total(params):
        runs = (in_forward(name, variant, params, prompt, dtype=jnp.float64) for prompt in prompts)
        return sum(loss(prompt)(run.logits) for prompt, run in zip(prompts, runs, strict=True))

    in_memory(name)  # which is cached, and must not be made in float64
    with allow_float64(True), jax.default_device(jax.devices("cpu")[0]):
        true_value, true = jax.value_and_grad(total)(jax.tree.map(lambda one: jnp.asarray(one, jnp.float64), params))
        assert abs(value - true_value) < 1e-5 * abs(true_value)
    assert_agree(by_path(grads), by_path(true))
    return grads


def by_path(tree):
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in jax.tree_util.tree_leaves_with_path(tree)}


def mean_kl(teacher, student):
    expected, found = (np.asarray(jax.nn.log_softmax(logits), np.float64) for logits in (teacher, student))
    return (np.exp(expected) * (expected - found)).sum(axis=1).mean()


def without_reads(model):
    """While this is entered, the model cannot begin a pass."""
    return mock.patch.object(model.runtime, "get_ready", side_effect=AssertionError("It went on to read weights."))
