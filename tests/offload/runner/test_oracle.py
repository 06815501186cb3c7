"""The paged model against Moonshot's code, at the least memory that it accepts."""

import numpy as np
import pytest
from decoding import answered, forced, forced_logits
from programs import altering
from tiny import DATA, NAMES, PROMPTS, by_number, close, expected, ids, on_instruction_set, squeezed

from kimi_k3.kernels import library
from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.runner.trace import margins

OTHER_SETS = library.instruction_sets()[1:]
QUICK = [*((name, "auto") for name in NAMES), ("k3-tiny", "jax")]
CASES = [
    pytest.param((name, kernels), marks=[pytest.mark.slow] * ((name, kernels) not in QUICK), id=f"{name}-{kernels}")
    for name in NAMES
    for kernels in ("jax", "auto", *OTHER_SETS)
]


@pytest.fixture(params=CASES)
def case(request, monkeypatch):
    name, kernels = request.param
    if kernels in OTHER_SETS:
        on_instruction_set(kernels, monkeypatch)
        return name, squeezed(0, DATA / name, device="cpu"), expected(name)
    return name, squeezed(0, DATA / name, kernels=kernels), expected(name)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_logits_routes_and_greedy_decoding(case, prompt):
    name, model, truth = case
    result = model.logits(ids(prompt, name))
    close(result.logits, truth[f"{prompt}.logits"], 1e-3)
    chosen, weights = by_number(result.expert_ids, result.expert_weights)
    np.testing.assert_array_equal(chosen, truth[f"{prompt}.router_ids"])
    close(weights, truth[f"{prompt}.router_weights"], 2e-5)

    greedy = truth[f"{prompt}.greedy_ids"].tolist()
    assert model.generate(ids(prompt, name), max_tokens=16, ignore_eos=True).token_ids == greedy
    model.runtime.run([request := forced(model, ids(prompt, name), greedy)])
    close(forced_logits(request), truth[f"{prompt}.greedy_logits"], 1e-3)


def test_hidden_states_and_margins(case, monkeypatch):
    name, model, truth = case
    hidden, found, final = [], [], []

    class Watcher(Recorder):
        sites, wants_all_logits = frozenset({"block_sum", "expert_ids", "router_selection"}), True

        def add_layer(self, layer, chunk, captured):
            hidden.append(chunk.unpadded(captured["block_sum"]))
            found.extend([margins(chunk, captured)] if "expert_ids" in captured else [])

    with altering("checked_unembed", lambda program, *given: final.append(np.array(given[1])[:37]) or program(*given)):
        answered(model, ids(name=name), 1, recorder=Watcher())
    close(np.stack(hidden), truth["prompt37.hidden"], 2e-5)
    close(np.stack(found), truth["prompt37.router_margin"], 2e-5)
    close(final[0], truth["prompt37.final_hidden"], 3e-4)


def test_fewer_experts(case):
    name, model, truth = case
    for k in {1, 2, model.config.moe.top_k // 2}:
        result = model.logits(ids(name=name), top_k=k)
        close(result.logits, truth[f"prompt37.logits_top{k}"], 1e-3)
        assert (result.variant.top_k, result.variant.as_released) == (k, False)
