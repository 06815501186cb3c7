"""What a layer costs the host, in counts that do not depend on the machine."""

import re
from collections import Counter

import jax
import numpy as np
import pytest
from decoding import ask
from programs import watching
from tiny import ids, quiet, replanned

from kimi_k3 import Edit, TopK
from kimi_k3.offload.backends.cpu import CPUBackend
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.runner import loop

KDA, MLA = 2, 3  # layers with experts


def counts(model, requests, passes, monkeypatch):
    """For each layer of the last of so many passes: the stages called, the kernels that they call, and the waits."""
    if not isinstance(model.runtime.spec.backend, CPUBackend):
        pytest.skip("counts the calls of the CPU's kernels")
    by_layer, run_layer, seen = {}, loop.run_layer, Counter()

    def count(program, *arguments, **hooks):
        text = program.jitted.lower(*arguments, **hooks).as_text()
        seen.update([program.name, "stages", *re.findall(r"@(k3_\w+)", text)])

    def counting_waits(wait):
        return lambda *arguments: seen.update(["waits"]) or wait(*arguments)

    def counted_layer(layer, *arguments):
        seen.clear()
        run_layer(layer, *arguments)
        by_layer[layer] = seen.copy()

    with model.runtime.submitted(requests) as step:
        for _ in range(passes - 1):
            step()
        for owner, name in (jax, "block_until_ready"), (jax, "device_get"), (Settings, "fetch"):
            monkeypatch.setattr(owner, name, counting_waits(getattr(owner, name)))
        monkeypatch.setattr(loop, "run_layer", counted_layer)
        with watching(count):
            step()
    return by_layer


def in_memory(model):
    model.runtime.runner.weights.preferred = {layer: list(range(32)) for layer in model.config.moe_layers}
    return model


@pytest.mark.parametrize("requests", [1, 8])
def test_a_decoded_layer_makes_few_calls_and_one_wait(requests, monkeypatch):
    model = in_memory(quiet())
    layers = counts(model, [ask(model, [n, 7]) for n in range(requests)], 2, monkeypatch)
    for seen in layers[KDA], layers[MLA]:
        assert (seen["stages"], seen["waits"]) == (6, 1)
        assert (seen["k3_multiply"], seen["k3_apply_experts"]) == (7, 1)
    assert (layers[KDA]["k3_delta_rule"], layers[MLA]["k3_attend"]) == (1, 1)


def test_a_paged_layer_waits_before_each_buffer_is_reused(monkeypatch):
    model = replanned(quiet(expert_cache=0), resident=frozenset())
    seen = counts(model, [ask(model, [5])], 2, monkeypatch)[KDA]
    assert seen["waits"] == 3 + seen["apply_experts"]


def test_the_chunks_of_several_prompts_meet_each_weight_in_one_product_and_attend_in_one_call(monkeypatch):
    model = in_memory(quiet())
    prompts = np.resize(ids(), 300), ids("prompt5"), ids("prompt37")[:20]
    seen = counts(model, [ask(model, p, 1, top_k=k) for p, k in zip(prompts, (4, 2, 3), strict=True)], 1, monkeypatch)[
        KDA
    ]
    assert (seen["k3_delta_rule"], seen["k3_multiply"], seen["k3_apply_experts"], seen["waits"]) == (1, 7, 1, 3)


def test_users_functions_add_no_call_and_no_wait_to_a_step(monkeypatch):
    def policy(config, scores):
        return TopK(3)(config, scores)

    def layer_of(**options):
        model = in_memory(quiet(**options))
        requests = [ask(model, [n, 7]) for n in range(8)]
        for request, recorder in zip(requests, model._captures(requests, "mlp_out,expert_ids"), strict=True):
            request.recorder = recorder if options else None
        with monkeypatch.context() as patch:
            return counts(model, requests, 2, patch)[KDA]

    edits = [Edit(site, lambda value, at: 0.5 * value) for site in ("attn_heads", "router_affinity", "mlp_out")]
    assert layer_of(edits=edits, policy=policy) == layer_of()


@pytest.mark.parametrize(("kernels", "numerics"), [("auto", "exact"), ("auto", "approx"), ("jax", "exact")])
def test_a_token_does_not_copy_a_long_cache(kernels, numerics):
    model, spare_bytes = quiet(kernels=kernels, numerics=numerics), []

    def note(program, *arguments, **hooks):
        if program.name in ("attention_half", "attend"):
            spare_bytes.append(program.jitted.lower(*arguments, **hooks).compile().memory_analysis().temp_size_in_bytes)

    request = Request(Prompt(ids("prompt5")), model.runtime.spec, 4000, headroom=4000)
    with model.runtime.submitted([request]) as step:
        step()
        with watching(note):
            step()
        cache_bytes = model.runtime.engine.running[0].state.layers[MLA].cache.nbytes
    assert 0 < max(spare_bytes) < cache_bytes / 2
