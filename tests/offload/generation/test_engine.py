import itertools
import logging
import queue
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from decoding import answered, ask, drain, limit_positions
from safetensors.numpy import load_file, save_file
from tiny import K3, close, expected, ids, quiet, replanned, shard, squeezed

from kimi_k3 import K3Error
from kimi_k3.offload.api.service import Service
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.checkpoint import index
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import PromptScorer, Recorder, TraceRecorder
from kimi_k3.offload.generation.running import RunningRequest
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.runner import loop

NAMES = ("prompt5", "prompt37", "prompt150")
ROWS = make_settings().chunk_rows
numerics = pytest.mark.parametrize("variant", [{}, {"numerics": "approx", "backbone": "int8"}], ids=["exact", "approx"])


def fail_once(monkeypatch, error):
    """The next pass fails in the middle."""
    run_layer, left = loop.run_layer, [error]

    def failing(layer, *rest):
        if layer == 4 and left:
            raise left.pop()
        run_layer(layer, *rest)

    monkeypatch.setattr(loop, "run_layer", failing)


def test_requests_join_and_leave_with_the_bits_that_they_have_alone():
    model = squeezed(0)
    options = [(ids(name), length, (0.8, 0.9, length)) for name, length in zip(NAMES, (9, 3, 5), strict=True)]
    requests = [ask(model, *each) for each in options]
    for request in requests:
        model.runtime.engine.waiting.append(request)
        model.runtime.engine.step()
    drain(model.runtime.engine)
    assert model.runtime.runner.traffic.passes == 9
    for request, each in zip(requests, options, strict=True):
        assert request.scores == answered(quiet(), *each).scores


def test_a_long_prompt_takes_as_few_passes_as_fit():
    prompt, plan = np.resize(ids("prompt150"), 4 * ROWS - 12), quiet().runtime.outlook()[0]
    chunk = ROWS * (plan.gpu or plan).needs.row_bytes
    results = [squeezed(spare).generate(prompt, max_tokens=1) for spare in (0, chunk, 3 * chunk)]
    assert [result.stats.passes for result in results] == [4, 2, 1]
    assert len({result.token_ids[0] for result in results}) == 1


def test_a_cancelled_request_leaves_within_the_pass(monkeypatch):
    model, seen = quiet(), []

    class Canceller(Recorder):
        sites = frozenset({"block_sum"})

        def add_layer(self, layer, chunk, captured):
            leaving.cancelled.set()

    run_layer = loop.run_layer
    monkeypatch.setattr(loop, "run_layer", lambda *a: seen.append(sum(len(g.live) for g in a[1])) or run_layer(*a))
    staying, leaving = ask(model, ids(), recorder=Canceller()), ask(model, ids("prompt5"))
    model.runtime.run([staying, leaving])
    assert (seen[:2], leaving.finish_reason, leaving.token_ids) == ([2, 1], "cancelled", [])
    assert staying.scores == answered(quiet(), ids()).scores


def test_a_pass_that_every_request_has_left_leaves_no_read_for_the_next():
    model = squeezed(0)

    class Canceller(Recorder):
        sites = frozenset({"block_sum"})

        def add_layer(self, layer, chunk, captured):
            leaving.cancelled.set()

    (engine := model.runtime.engine).max_batch = 1
    engine.waiting += [leaving := ask(model, [1], recorder=Canceller()), following := ask(model, ids(), 2)]
    engine.step()
    backbone = model.runtime.runner.weights._backbone
    assert not getattr(backbone, "host", backbone)._reads
    drain(engine)
    assert (leaving.finish_reason, following.scores) == ("cancelled", answered(quiet(), ids(), 2).scores)


def test_a_nan_in_the_head_is_named(folder):
    tensors = load_file(shard(folder, 9))
    tensors["language_model.lm_head.weight"][7] = np.nan
    save_file(tensors, shard(folder, 9))
    with pytest.raises(K3Error, match="appeared in the final norm or lm_head"):
        quiet(folder).generate([1], max_tokens=1)


def test_a_nan_stays_with_its_request(folder, caplog):
    tensors, poisoned = load_file(shard(folder, 9)), min(set(range(99)) - {*ids(), *expected()["prompt37.greedy_ids"]})
    tensors["language_model.model.embed_tokens.weight"][poisoned] = np.nan
    save_file(tensors, shard(folder, 9))
    model = quiet(folder)
    sick, sound, later = ask(model, [1, poisoned], reuse=True), ask(model, ids()), ask(model, [1], 1, reuse=True)
    model.runtime.engine.waiting += [sick, sound]
    drain(model.runtime.engine)
    assert "non-finite" in str(sick.error) and not model.runtime.engine.prefixes.kept
    assert model.runtime.runner.traffic.passes == 8  # the sound request went on in the same pass, and did not restart
    assert "starts again" not in caplog.text
    assert sound.scores == answered(quiet(), ids()).scores
    model.runtime.run([later])
    assert later.scores == answered(quiet(), [1], 1).scores


@pytest.mark.slow
@numerics
def test_a_failed_read_fails_only_the_request_that_needs_it(monkeypatch, caplog, variant):
    model, read = replanned(quiet(**variant), embedding_bytes=0), File.read  # a GPU's host would keep the embedding
    alone, row = answered(model, ids()), model.runtime.runner.weights.index.embedding.rows(287, 288)

    def failing(file, start, *rest):
        if (file, start) == (row.file, row.offset):
            raise K3Error("a bad sector")
        read(file, start, *rest)

    monkeypatch.setattr(File, "read", failing)
    (engine := model.runtime.engine).waiting.append(sound := ask(model, ids()))
    for _ in range(4):
        engine.step()
    engine.waiting.append(sick := ask(model, [287]))
    drain(engine)
    assert "bad sector" in str(sick.error)
    assert sound.scores == alone.scores
    assert [record.levelno for record in caplog.records if "bad sector" in record.getMessage()] == [logging.WARNING]


def test_a_bug_in_a_pass_is_raised_and_not_retried(monkeypatch):
    model = quiet()
    fail_once(monkeypatch, AttributeError("a bug"))
    with pytest.raises(AttributeError, match="a bug"):
        model.generate_batch([[1], [2]], max_tokens=1)


def test_a_bug_ends_a_servers_running_requests_and_not_those_that_wait(monkeypatch):
    model, ended = quiet(), queue.Queue()
    fail_once(monkeypatch, AttributeError("a bug"))
    service, requests = Service(model, max_batch=2), [ask(model, [token], 1) for token in (1, 2, 3)]
    requests[-1].on_delta = lambda _: requests[-1].finish_reason and ended.put(None)
    service.submit(requests)
    ended.get(timeout=120)
    service.close()
    assert [request.finish_reason for request in requests] == ["error", "error", "length"]


@pytest.mark.slow
@numerics
def test_a_preempted_request_has_the_bits_that_it_has_alone(variant, caplog):
    """Both caches outgrow 512 positions together, and the budget holds only one of the larger size."""
    prompt, sampling = np.resize(ids("prompt150"), 480), (1.0, 1.0, 5)
    model, states = limit_positions(quiet(**variant), 1024), []
    alone, requests = (
        answered(model, prompt, 40, sampling),
        [ask(model, prompt, 40, sampling, headroom=17) for _ in "12"],
    )
    with model.runtime.submitted(requests) as step:
        while (engine := model.runtime.engine).busy:
            step()
            waiting = {requests.index(one): len(one.token_ids) for one in engine.waiting}
            states.append(([one.capacity for one in engine.running], waiting))
    assert ([512, 512], {}) in states and ([1024], {1: 17}) in states
    assert "starts again" not in caplog.text  # it was preempted before a pass could fail
    assert requests[0].scores == requests[1].scores == alone.scores


@pytest.mark.slow
@pytest.mark.parametrize("between", ["kept", "evicted", "saved", "read another way"])
def test_a_restart_repeats_the_way_in_which_its_prefix_was_computed(monkeypatch, tmp_path, between):
    """The second turn went on from decoded tokens and a cut prompt, which a cold run would round differently.

    In `exact`, since on so small a model bfloat16 can round the difference away.
    """
    model, other = squeezed(10**7), quiet()
    for each in (model, other):
        first = answered(each, Prompt(ids(), landmarks=(9, 30)), 20, reuse=True)
    prompt, engine = [*first.tokens, 4, 5, 6], model.runtime.engine
    alone = answered(other, prompt, reuse=True)
    assert alone.scores != answered(other, prompt).scores
    if between == "saved":
        model.save_state(tmp_path / "state")
        model.load_state(tmp_path / "state")
    engine.waiting += [request := ask(model, prompt, reuse=True), ask(model, [1])]
    for _ in range(3):
        engine.step()
    if between != "kept":
        engine.prefixes.hold([])
    if between == "read another way":
        answered(cold := quiet(), prompt, 1, reuse=True)
        engine.prefixes.hold(cold.runtime.engine.prefixes.kept)
    fail_once(monkeypatch, K3Error("a passing fault"))
    drain(engine)
    assert (request.cached_tokens, request.scores) == (first.length - 1, alone.scores)


@pytest.mark.parametrize("failed_pass", [0, 2])
def test_a_restart_records_each_position_once(monkeypatch, failed_pass):
    def record(failed_pass):
        model, recorders = quiet(), [TraceRecorder(0), PromptScorer(ids(), 2, 288)]
        (engine := model.runtime.engine).waiting += [ask(model, ids(), 4, recorder=one) for one in recorders]
        for number in itertools.takewhile(lambda _: engine.busy, itertools.count()):
            if number == failed_pass:
                fail_once(monkeypatch, K3Error("a passing fault"))
            engine.step()
        trace = pa.Table.from_batches(batch for rows in recorders[0].batches.values() for batch in rows)
        return trace.to_pydict() | {"scores": recorders[1].scores}

    assert record(failed_pass) == record(None)


def test_a_context_past_the_budget_is_refused_at_once_with_the_limit():
    model = quiet(device="cpu")
    budget = model.runtime.engine.budget
    running = RunningRequest(ask(model, [1]), model.runtime.runner, None)
    running.capacity = 5120
    least = budget.require_fit(budget.workload([running])).needs.minimum_bytes
    model.runtime.engine.budget = replace(budget, machine=replace(budget.machine, budget_bytes=least))
    assert model.runtime.engine.budget.context_limit(4) == 5120
    with pytest.raises(K3Error, match=r"5,121 positions are needed, and the budget holds 5,120\..*--memory"):
        model.generate([1] * 5121, max_tokens=1)
    assert model.runtime.runner.traffic.total_bytes == 0


def test_capacities_are_few_and_waste_little():
    capacities = {length: footprint.capacity_for(length) for length in range(1, 1 << 20, 509)}
    assert all(length <= size <= max(4096, 1.25 * length) for length, size in capacities.items())
    assert len(set(capacities.values())) < 40


def test_a_prompts_log_probabilities(monkeypatch):
    monkeypatch.setattr(index, "HEAD_ROWS", 100)
    scorer = PromptScorer(ids("prompt150"), 3, 288)
    request, logits = answered(squeezed(0), ids("prompt150"), 1, recorder=scorer), expected()["prompt150.logits"]
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores, following = scorer.scores + request.scores, [*ids("prompt150")[1:], logits[-1].argmax()]
    assert [score.token for score in scores] == following
    close([score.logprob for score in scores], logprobs[np.arange(150), following], 1e-3)
    close([[value for _, value in score.best] for score in scores], -np.sort(-logprobs)[:, :3], 1e-3)
    assert quiet(K3).generate(ids("prompt150"), max_tokens=1).token_ids == request.token_ids
