"""A policy is known by what it computes now, and not by which object it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from decoding import answered
from tiny import K3, ids, quiet

from kimi_k3 import TopK, forward, weigh
from kimi_k3.offload import load_weights


def keeping(settings):
    def policy(config, scores):
        chosen, _ = TopK()(config, scores)
        return chosen, weigh(config, scores, chosen, keep=settings["keep"]())

    return policy


def table(count):
    """Large enough that a program's text might leave it out."""
    values = np.zeros(100_000, bool)
    values[50_000 : 50_000 + count] = True
    return values


WAYS = {
    "number": lambda count: lambda: jnp.arange(4) < count,
    "NumPy": lambda count: lambda: jnp.asarray(table(count))[50_000:50_004],
    "JAX": lambda count: lambda values=jnp.asarray(table(count)): values[50_000:50_004],  # noqa: B008
    "callback": lambda count: lambda: jax.pure_callback(lambda: np.arange(4) < count, jax.ShapeDtypeStruct((4,), bool)),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_policy_that_reads_new_values_is_compiled_again_and_shares_no_prefix(way):
    model, policy, requests = quiet(), keeping(settings := {}), []
    for count in (2, 4):
        settings["keep"] = WAYS[way](count)
        requests.append(answered(model, ids(), 1, policy=policy, reuse=True))
    whole = answered(model, ids(), 1).scores[0].logprob
    assert [abs(request.scores[0].logprob - whole) < 1e-4 for request in requests] == [False, True]
    assert requests[1].cached_tokens == 0


def test_two_policies_with_one_program_are_one_spec():
    model = quiet()
    first, second = (model.runtime.spec.with_policy(model.config, keeping({"keep": WAYS["number"](2)})) for _ in "12")
    assert (first, hash(first)) == (second, hash(second))
    assert (first.top_k, model.runtime.variant(first).as_released) == (4, False)


@pytest.mark.slow
def test_forward_reads_its_policy_on_each_call():
    (config, weights), policy, counts = load_weights(K3), keeping(settings := {}), []
    for count in (2, 4):
        settings["keep"] = WAYS["number"](count)
        counts.append(np.count_nonzero(forward(config, weights, ids()[:1], policy=policy).routings[0].weights))
    assert counts == [2, 4]
