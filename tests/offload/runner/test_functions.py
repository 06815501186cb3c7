"""Users' functions on the paged model: each gives `forward`'s result, or is refused before a weight is read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sited import in_memory
from tiny import close, ids, quiet

from kimi_k3 import Capture, Edit, K3Error, Scores, TopK, forward, weigh
from kimi_k3.edits import require_per_token_gradients
from kimi_k3.policies import Ablation


def capacity(config, scores):
    chosen, _ = TopK()(config, scores)
    tokens, experts = scores.affinity.shape
    served = jnp.cumsum(jax.nn.one_hot(chosen, experts).sum(1), 0)
    return chosen, weigh(config, scores, chosen, jnp.take_along_axis(served, chosen, 1) <= -(-tokens * 4 // experts))


def scaling(amount):
    def policy(config, scores):
        chosen, weights = TopK()(config, scores)
        return chosen, weights * amount(scores)

    return policy


LAST_ROW = Edit("mlp_out@3", lambda value, at: value.at[-1].add(5.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edits": LAST_ROW}, "edit of mlp_out@3 does not treat each token by itself.*positions=-1"),
        ({"edits": Edit("expert_ids", lambda chosen, at: jnp.roll(chosen, 1, axis=0))}, "each token by itself"),
        ({"capture": Capture("mlp_out", reduce=lambda v, at: v - v.mean(0))}, "reduction of mlp_out does not"),
        ({"policy": capacity}, "policy does not treat each token by itself"),
        ({"policy": scaling(lambda scores: 1 + (len(scores.tokens) == 1))}, "each token by itself"),
        ({"policy": scaling(lambda scores: np.ones((37, 1)))}, "JAX function|each token by itself"),
        ({"policy": scaling(lambda scores: {"3": 0.0}.get(f"{scores.layer}", 1.0))}, "no text or key"),
        ({"policy": scaling(lambda scores: {"3": 0.0}[f"{scores.layer}"])}, "is traced"),
    ],
)
def test_what_would_be_wrong_is_refused_before_any_weight_is_read(options, message):
    model = quiet()
    with pytest.raises(K3Error, match=message):
        model.logits(ids(), **options)
    assert model.runtime.runner.traffic.total_bytes == 0


def test_loading_and_gradients_refuse_it_too():
    with pytest.raises(K3Error, match="each token by itself"):
        quiet(policy=capacity)
    with pytest.raises(K3Error, match="each token by itself"):
        quiet().gradients(ids(), metric=lambda logits: logits[-1, 0], wrt="embedding", edits=LAST_ROW)


def test_a_gradient_of_ones_own_must_treat_each_token_by_itself_too():
    def normalising(axis):
        identity = jax.custom_vjp(lambda value: value)
        identity.defvjp(lambda v: (v, None), lambda _, g: (g / jnp.linalg.norm(g, axis=axis, keepdims=True),))
        return Edit("mlp_out@3", lambda value, at: identity(value))

    require_per_token_gradients(in_memory()[0], [normalising(axis=1)], 128, 4, np.float32)
    with pytest.raises(K3Error, match="each token by itself"):
        quiet().gradients(ids(), metric=lambda logits: logits[-1, 0], wrt="embedding", edits=normalising(axis=None))


@pytest.mark.parametrize(
    "policy",
    [
        lambda config, scores: Ablation(2, ((1, 2, 3),), 0.7, False, ((1, 0),), 5)(config, scores),
        lambda config, scores: Ablation(by_layers=((1, 2, "share", 0.5),))(config, scores),
        scaling(lambda scores: 0.9 ** scores.layer.astype(float) * jnp.arange(9)[scores.layer]),
        scaling(lambda scores: (1 - 0.1 * scores.layer) * (scores.positions % 2)[:, None]),
    ],
)
def test_a_policy_that_treats_each_token_by_itself_is_taken(policy):
    quiet(policy=policy)


@pytest.mark.slow
def test_forward_takes_a_function_that_mixes_rows():
    config, weights = in_memory()
    mixed = forward(config, weights, ids("prompt5"), edits=LAST_ROW, policy=capacity).logits
    ready = Edit.add("mlp_out@3", 5.0, positions=-1)
    close(forward(config, weights, ids("prompt5"), edits=ready, policy=capacity).logits, mixed, 1e-5)


def test_a_key_made_of_the_layer():
    def by_key(value, at):
        return 0 * value + {"mlp_out@3": 5.0}.get(f"mlp_out@{at.layer}", 0.0)

    captures = ["mlp_out@3-4", Capture("mlp_in@3-4", reduce=by_key)]
    captured = quiet().logits(ids(), edits=Edit("mlp_out@3-4", by_key), capture=captures).captured
    assert [np.unique(values).tolist() for values in captured.values()] == [[5], [0], [5], [0]]


def test_the_experts_of_logits_are_in_the_order_of_captures():
    run = quiet().logits(ids(), capture="expert_ids,expert_weights")
    for site in ("expert_ids", "expert_weights"):
        np.testing.assert_array_equal(getattr(run, site), [run.captured[f"{site}@{layer}"] for layer in range(1, 9)])


def test_a_policy_keeps_the_values_that_it_read_when_the_call_began():
    scale = np.ones(1, np.float32)
    model, policy = quiet(), scaling(lambda scores: scale * 0.75)
    spec = model.runtime.spec_for(None, None, policy, ())
    scale[:] = 0
    scores = jnp.full((1, 32), 0.5)
    one = jnp.zeros(1, jnp.int32)
    traced = spec.policy.traced(model.config, 1, np.float32)
    close(traced(model.config, Scores(scores, scores, jnp.int32(1), one, one))[1].sum(), 0.75, 1e-6)


@pytest.mark.parametrize("kind", ["edits", "policy"])
def test_what_is_written_into_a_float64_array_is_seen_by_the_next_call(kind):
    def reading(array):
        def policy(config, scores):
            chosen = jnp.argsort(-(scores.selection + array), axis=-1)[:, :2]
            return chosen, weigh(config, scores, chosen)

        return {kind: policy if kind == "policy" else Edit("router_affinity@2", lambda value, at: value + array)}

    model = quiet(**reading(array := np.zeros(32)))
    before = model.logits(ids("prompt5")).logits
    array[7] = 3
    after = model.logits(ids("prompt5")).logits
    assert not np.array_equal(after, before)
    np.testing.assert_array_equal(after, quiet(**reading(array.copy())).logits(ids("prompt5")).logits)
