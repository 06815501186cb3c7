from dataclasses import replace

import numpy as np
import pytest
from decoding import answered, ask, drain, gap
from safetensors.numpy import load_file, save_file
from tiny import K3, close, expected, ids, quiet, shard, squeezed

from kimi_k3 import K3Error
from kimi_k3.offload.checkpoint import index as index
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.generation import running as flight
from kimi_k3.offload.generation.running import Flight
from kimi_k3.offload.runner import batch, loop
from kimi_k3.offload.runner.observer import Observer

NAMES = ("prompt5", "prompt37", "prompt150")


def limit_to(model, requests, capacity=None):
    """A budget that just holds these requests."""
    flights = [Flight(request, model.scheduler, model.engine.prefixes) for request in requests]
    for one in flights:
        one.capacity = capacity or one.capacity
    needs = model.scheduler.needs(model.engine.budget.workload(flights))
    model.scheduler.settings = replace(model.scheduler.settings, budget_bytes=needs.minimum_bytes)


def test_requests_join_and_leave_with_the_bits_that_they_have_alone():
    model = squeezed(0)
    options = [(ids(name), length, (0.8, 0.9, length)) for name, length in zip(NAMES, (9, 3, 5), strict=True)]
    requests = [ask(model, *each) for each in options]
    for request in requests:
        model.engine.waiting.append(request)
        model.engine.step()
    drain(model.engine)
    assert model.scheduler.traffic.passes == 9
    for request, each in zip(requests, options, strict=True):
        assert request.scores == answered(quiet(), *each).scores


def test_a_long_prompt_takes_as_few_passes_as_fit():
    prompt, chunk = np.resize(ids("prompt150"), 500), quiet().start([[1]], 0).prefill_plan.needs.chunk_bytes
    results = [squeezed(spare).generate(prompt, max_tokens=1) for spare in (0, chunk, 3 * chunk)]
    assert [result.stats.passes for result in results] == [4, 2, 1]
    assert len({result.token_ids[0] for result in results}) == 1


def test_a_cancelled_request_leaves_within_the_pass():
    model, seen = quiet(), []
    staying, leaving = ask(model, ids()), ask(model, ids("prompt5"))

    class Canceller(Observer):
        def on_layer_end(self, layer, chunks):
            seen.append(len(chunks))
            leaving.cancelled.set()

    model.scheduler.observers.append(Canceller())
    model.run([staying, leaving])
    assert (seen[:2], leaving.finish_reason, leaving.token_ids) == ([2, 1], "cancelled", [])
    assert staying.scores == answered(quiet(), ids()).scores


def test_a_nan_stays_with_its_request(folder):
    tensors, poisoned = load_file(shard(folder, 9)), min(set(range(99)) - {*ids(), *expected()["prompt37.greedy_ids"]})
    tensors["language_model.model.embed_tokens.weight"][poisoned] = np.nan
    save_file(tensors, shard(folder, 9))
    model = quiet(folder)
    sick, sound, later = ask(model, [1, poisoned], reuse=True), ask(model, ids()), ask(model, [1], 1, reuse=True)
    model.engine.waiting += [sick, sound]
    drain(model.engine)
    assert "non-finite" in str(sick.error) and not model.engine.prefixes.kept
    assert sound.scores == answered(quiet(), ids()).scores
    assert model.run([later]) and later.scores == answered(quiet(), [1], 1).scores


def test_a_failed_read_fails_only_the_request_that_needs_it(monkeypatch):
    model, read = quiet(), File.read
    table = model.scheduler.index.embedding
    row = table.rows(287, 288)

    def failing(file, start, *rest):
        if (file, start) == (row.file, row.offset):
            raise K3Error("a bad sector")
        read(file, start, *rest)

    monkeypatch.setattr(File, "read", failing)
    model.engine.waiting.append(sound := ask(model, ids()))
    model.engine.step()
    model.engine.waiting.append(sick := ask(model, [287]))
    drain(model.engine)
    assert "bad sector" in str(sick.error)
    assert gap(sound, answered(quiet(), ids())) < 1e-3


def test_caches_grow_and_the_latest_request_waits_for_room(monkeypatch):
    prompt = np.resize(ids("prompt150"), 490)
    alone = answered(quiet(), prompt, 26)
    monkeypatch.setattr(flight, "HEADROOM", 17)
    model = quiet()
    requests = [ask(model, prompt, 26) for _ in "12"]
    limit_to(model, requests)
    model.engine.waiting += requests
    running = []
    while model.engine.busy:
        model.engine.step()
        running.append([one.capacity for one in model.engine.running])
    assert [512, 512] in running and [1024] in running
    assert requests[0].scores == alone.scores and gap(requests[1], alone) < 1e-3


def test_a_context_past_the_budget_is_refused_at_once_with_the_limit():
    model = quiet()
    limit_to(model, [ask(model, [1])], capacity=5120)
    assert model.engine.budget.context_limit(4) == 5120
    with pytest.raises(K3Error, match=r"5,121 positions are needed, and the budget holds 5,120\..*--memory"):
        model.generate([1] * 5121, max_tokens=1)
    assert model.scheduler.traffic.total_bytes == 0


def test_capacities_are_few_and_waste_little():
    capacities = {length: batch.capacity_for(length) for length in range(1, 1 << 20, 509)}
    assert all(length <= size <= max(4096, 1.25 * length) for length, size in capacities.items())
    assert len(set(capacities.values())) < 40


def test_a_prompts_log_probabilities(monkeypatch):
    for module in (index, loop):
        monkeypatch.setattr(module, "HEAD_ROWS", 100)
    request, logits = answered(squeezed(0), ids("prompt150"), 1, echo=True), expected()["prompt150.logits"]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores, following = request.prompt_scores + request.scores, [*ids("prompt150")[1:], logits[-1].argmax()]
    assert [score.token for score in scores] == following
    close([score.logprob for score in scores], logprobs[np.arange(150), following], 1e-3)
    close([[value for _, value in score.best] for score in scores], -np.sort(-logprobs)[:, :3], 1e-3)
    assert quiet(K3).generate(ids("prompt150"), max_tokens=1).token_ids == request.token_ids
