"""The scheduler against Moonshot's code, at the least memory that it accepts."""

import numpy as np
import pytest
from tiny import DATA, NAMES, PROMPTS, close, expected, ids, squeezed

from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.observer import Observer


@pytest.fixture(params=[(name, kernels) for name in NAMES for kernels in ("jax", "auto")], ids="-".join)
def case(request):
    name, kernels = request.param
    return name, squeezed(0, DATA / name, kernels=kernels), expected(name)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits_routes_and_greedy_decoding(case, prompt):
    name, model, truth = case
    result = model.logits(ids(prompt, name))
    close(result.logits, truth[f"{prompt}.logits"], 1e-3)
    np.testing.assert_array_equal(result.expert_ids, truth[f"{prompt}.router_ids"])
    close(result.expert_weights, truth[f"{prompt}.router_weights"], 2e-5)

    greedy = truth[f"{prompt}.greedy_ids"].tolist()
    assert model.generate(ids(prompt, name), max_tokens=16, ignore_eos=True).token_ids == greedy
    job = model.start([ids(prompt, name)], 16)
    job.prefill()
    for token, logits in zip(greedy, truth[f"{prompt}.greedy_logits"], strict=True):
        close(job.feeds[0].logits[0], logits, 1e-3)
        job.step({0: token}, again=False)


def test_hidden_states_and_margins(case, monkeypatch):
    name, model, truth = case
    hidden, margins, final, k = [], [], [], model.config.moe.top_k

    class Watcher(Observer):
        def on_layer(self, layer, chunk):
            hidden.append(np.array(chunk.stream.total)[:37])
            if chunk.routing is not None:
                ranked = -np.sort(-np.array(chunk.routing.scores.selection)[:37])
                margins.append(ranked[:, k - 1] - ranked[:, k])

    unembed = stages.unembed
    monkeypatch.setattr(stages, "unembed", lambda head, x: final.append(np.array(x)[:37]) or unembed(head, x))
    model.scheduler.observers.append(Watcher())
    model.logits(ids(name=name))
    close(np.stack(hidden), truth["prompt37.hidden"], 2e-5)
    close(np.stack(margins), truth["prompt37.router_margin"], 2e-5)
    close(final[0], truth["prompt37.final_hidden"], 3e-4)


def test_fewer_experts(case):
    name, model, truth = case
    for k in {1, 2, model.config.moe.top_k // 2}:
        result = model.logits(ids(name=name), top_k=k)
        close(result.logits, truth[f"prompt37.logits_top{k}"], 1e-3)
        assert (result.variant.top_k, result.variant.as_released) == (k, False)
