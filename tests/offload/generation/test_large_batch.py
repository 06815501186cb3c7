"""States in host memory, shared openings and requests that go on from stored tokens. None of them changes a bit."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from decoding import answered, ask, drain
from programs import names_of_programs
from tiny import K3, K31, fitted_by, ids, nvidia, on_instruction_set, quiet

from kimi_k3 import Edit
from kimi_k3.experiments.bench.pooled import serve_from_memory
from kimi_k3.offload.generation import admission, budget
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.paging.link import Link
from kimi_k3.offload.runner import layer

LONG = np.resize(ids("prompt150"), 700).tolist()


@pytest.fixture
def room_for_states(monkeypatch):
    """The GPU's share for states holds so many sequences of the least capacity."""

    def limit(model, count):
        size = count * footprint.state_bytes(model.config, footprint.capacity_for(1))
        monkeypatch.setattr(budget.Budget, "_gpu_room_for_states", lambda *_: size)
        return model

    return limit


def holding(model, sequences):
    return fitted_by(model, lambda budget, work: budget.fit(work) if len(work.capacities) <= sequences else None)


def assert_as_alone(model, requests):
    for request in requests:
        alone = ask(model, request.prompt, request.max_tokens)
        model.runtime.run([alone := replace(alone, spec=request.spec, sampling=request.sampling)])
        assert (request.token_ids, request.finish_reason) == (alone.token_ids, alone.finish_reason)
        assert request.scores == alone.scores[-len(request.scores) :]
        assert request.token_logprobs == alone.token_logprobs[-len(request.scores) :]


@pytest.mark.parametrize(
    ("folder", "kernels", "numerics"),
    [
        (K3, "auto", "exact"),
        pytest.param(K31, "auto", "approx", marks=pytest.mark.slow),
        pytest.param(K3, "cuda", "exact", marks=pytest.mark.slow),
    ],
)
def test_states_that_wait_in_host_memory_keep_their_bits(monkeypatch, room_for_states, folder, kernels, numerics):
    if kernels == "cuda":
        on_instruction_set("cuda", monkeypatch)
    model = room_for_states(quiet(folder, nvidia(), numerics=numerics), 2)
    count = 5 if kernels == "cuda" and nvidia() else 45
    requests = [ask(model, LONG[n : 2 * n + 1], 2 + n % 4, (0.8, 0.9, n), top_k=2 + n % 2) for n in range(count)]
    assert model.runtime.run(requests).state_link_bytes > 0
    assert_as_alone(model, requests[:: 1 + count // 8])
    assert model.runtime.runner.traffic.state_link_bytes == 0


def test_a_state_grows_in_host_memory_and_only_its_new_entries_go_back(room_for_states):
    model = room_for_states(quiet(gpu=nvidia()), 1)
    requests = [ask(model, [1], 80), ask(model, LONG[:440], 80, headroom=32)]
    moved = []
    with model.runtime.submitted(requests) as step:
        while model.runtime.engine.busy:
            step()
            moved.append(model.runtime.runner.traffic.state_link_bytes)
            homes = [running.host_state for running in model.runtime.engine.running] or homes
    assert (homes[0], homes[1].capacity) == (None, 1024)
    entries = footprint.state_bytes(model.config, 1) - footprint.state_bytes(model.config, 0)
    assert set(np.diff(moved, 2)[1:]) == {entries}
    assert moved[2] - moved[1] <= 2 * footprint.state_bytes(model.config, 0) + 443 * entries
    assert_as_alone(model, requests)


def test_a_state_moves_to_the_gpu_when_it_has_room_and_back(room_for_states):
    model = room_for_states(quiet(gpu=nvidia()), 2)
    requests = [ask(model, [1], 2), ask(model, LONG[:440], 80, headroom=32), ask(model, [3], 80)]
    places = []
    with model.runtime.submitted(requests) as step:
        while model.runtime.engine.busy:
            step()
            places += [bool(running.host_state) for running in model.runtime.engine.running[-1:]]
    assert places[0] and not places[2] and places[-1]
    assert_as_alone(model, requests)


def test_the_hosts_memory_sets_the_batch():
    model = quiet(gpu=nvidia())
    roomy = model.runtime.engine.budget
    capacities = [8192] * 1000
    least = roomy.fit(roomy.decoding(capacities[:1], 4)).gpu.needs.minimum_bytes
    states = 1000 * footprint.state_bytes(model.config, 8192)
    small = replace(roomy, machine=replace(roomy.machine, gpu=roomy.machine.gpu._replace(budget_bytes=least + states)))
    assert small.fit(replace(small.decoding(capacities * 3, 4), in_host=0)) is None
    assert small.fit(work := small.decoding(capacities * 3, 4)) and 300 < work.on_device <= 1000
    poor = replace(small, machine=replace(small.machine, budget_bytes=small.machine.process_bytes + 2 * states))
    assert poor.fit(poor.decoding(capacities, 4)) and not poor.fit(poor.decoding(capacities * 3, 4))


def test_a_large_batch_does_not_push_out_weights_that_all_fit():
    roomy = quiet(device="cpu").runtime.engine.budget
    works = [roomy.decoding([512] * count, 4) for count in (100, 200, 201)]

    def just_holding(work):
        return replace(roomy, machine=replace(roomy.machine, budget_bytes=roomy.fit(work).total_bytes))

    tight = just_holding(works[1])
    assert tight.fit(works[2]) and not tight.admit(works[2]) and tight.admit(works[1])
    assert just_holding(works[0]).admit(roomy.decoding([512] * 101, 4))


@pytest.mark.parametrize("position", [1, 3])
def test_a_nan_ends_one_request_and_reaches_no_state_that_follows_it(room_for_states, position):
    model = room_for_states(quiet(gpu=nvidia()), 1)
    poison = Edit("attn_in@3", lambda value, at: jnp.where(at.positions[:, None] == position, jnp.nan, value))
    requests = [ask(model, [1, n], 6) for n in range(4)]
    requests[2].spec = model.runtime.spec_for(None, None, None, [poison])
    model.runtime.engine.waiting += requests
    drain(model.runtime.engine)
    assert requests.pop(2).finish_reason == "error"
    assert_as_alone(model, requests)


def test_captures_of_a_state_in_host_memory(room_for_states):
    model = room_for_states(quiet(gpu=nvidia()), 1)
    options = {"max_tokens": 3, "ignore_eos": True, "capture": ["mla_pattern@3", "kda_beta@1"]}
    together = model.generate_batch([[1, 2], [3, 4, 5], [6, 7]], **options)[2]
    assert together.stats.state_link_bytes
    np.testing.assert_equal(together.captured, model.generate([6, 7], **options).captured)


def test_a_wide_step_sends_the_experts_of_the_step_before_while_it_attends(monkeypatch):
    events, send, attend = [], Link.send_experts, layer.run_attention
    monkeypatch.setattr(Link, "send_experts", lambda *a: events.append("copy") or send(*a))
    monkeypatch.setattr(layer, "run_attention", lambda *a: events.append(a[0].layer) or attend(*a))
    results = []
    for read_ahead in True, False:
        model = quiet(gpu=nvidia(), expert_cache=0, read_ahead=read_ahead)
        serve_from_memory(model.runtime)
        with model.runtime.submitted(requests := [ask(model, [n], 3) for n in range(40)]) as step:
            while model.runtime.engine.busy:
                events.clear()
                step()
        traffic = model.runtime.runner.traffic
        early = "copy" in events[events.index(0) : events.index(1)]
        results.append((early, traffic.link_bytes - traffic.link_wasted_bytes, [r.scores for r in requests]))
    assert results == [(True, *results[0][1:]), (False, *results[0][1:])]


def test_the_prefix_cache_serves_states_in_host_memory(room_for_states):
    model = room_for_states(quiet(gpu=nvidia()), 1)
    options = {"max_tokens": 3, "ignore_eos": True, "reuse": True}
    prompts = [LONG[n : n + 20] for n in range(3)]
    first = model.generate_batch(prompts, **options)
    longer = [[*prompt, *done.token_ids, 5] for prompt, done in zip(prompts, first, strict=True)]
    second = model.generate_batch(longer, **options)
    assert second[0].stats.cached_tokens == 3 * 22 and second[0].stats.state_link_bytes
    alone = quiet(gpu=nvidia())
    alone.generate(prompts[2], **options)
    assert alone.generate(longer[2], **options).logprobs == second[2].logprobs


def sharing(model):
    """Two questions with two samples each and a third question, under two arms. The opening has a landmark."""
    prompts = [ask(model, [*LONG[:150], *[n] * 70]).prompt for n in (1, 1, 2, 2, 3)]
    prompts = [replace(prompt, landmarks=(21,)) for prompt in prompts]
    return [ask(model, prompt, 8, (1.0, 1.0, n), top_k=k) for k in (4, 2) for n, prompt in enumerate(prompts)]


@pytest.mark.parametrize("kernels", ["auto", "jax", pytest.param("cuda", marks=pytest.mark.slow)])
def test_an_opening_is_computed_once_and_changes_no_bit(monkeypatch, room_for_states, kernels):
    if kernels != "auto":
        on_instruction_set(kernels, monkeypatch)
    model = room_for_states(quiet(gpu=nvidia()), 3)
    computed, run = [], model.runtime.runner.run
    model.runtime.runner.run = lambda task, chunks, *a, **k: computed.extend(chunks) or run(task, chunks, *a, **k)
    model.runtime.run(requests := sharing(model))
    tokens = sum(len(chunk.ids) for chunk in computed if not chunk.is_decoding)
    assert 2 * (150 + 3 * 70) <= tokens <= 2 * (150 + 3 * 70 + 2 * 15)
    assert_as_alone(model, requests[1::2])


@pytest.mark.parametrize("sequences", [1, 3])
def test_openings_under_a_small_budget(sequences):
    model = holding(quiet(), sequences)
    requests = sharing(model)
    assert model.runtime.run(requests).cached_tokens > 8 * 128
    assert_as_alone(model, requests[::3])


def test_where_no_opening_fits_each_prompt_computes_its_own():
    model = quiet(device="cpu")
    requests = sharing(model)
    most = model.runtime.engine.workloads(requests[:1])[0].result_bytes + 10_000
    fitted_by(model, lambda budget, work: budget.fit(work) if work.result_bytes <= most else None)
    assert model.runtime.run(requests).cached_tokens <= 2 * 150
    assert_as_alone(model, requests[::4])


def test_a_nan_in_an_opening_ends_only_its_requests():
    model = quiet()
    requests = sharing(model)
    poison = Edit("attn_in@3", lambda value, at: jnp.where(at.positions[:, None] == 9, jnp.nan, value))
    spec = model.runtime.spec_for(None, None, None, [poison])
    for request in requests[:5]:
        request.spec = spec
    with model.runtime.submitted(requests):
        drain(model.runtime.engine)
    assert [request.finish_reason for request in requests] == ["error"] * 5 + ["length"] * 5


def test_stored_tokens_are_decoded_again_in_one_pass_and_side_by_side(room_for_states):
    model = room_for_states(quiet(gpu=nvidia()), 2)
    options = [(LONG[n : n + 9], 40, (1.0, 0.9, n)) for n in range(32)]
    model.runtime.run(whole := [ask(model, *each) for each in options])
    resumed = [ask(model, *each) for each in options]
    counts = [38 - n % 3 for n in range(32)]
    for request, done, count in zip(resumed, whole, counts, strict=True):
        for token in done.token_ids[:count]:
            request.push(token)
    with names_of_programs(names := []):
        assert model.runtime.run(resumed).passes == 4
    assert [request.scores for request in resumed] == [
        done.scores[count:] for done, count in zip(whole, counts, strict=True)
    ]
    assert names.count("attend") + names.count("attention_half") < 3 * 40 * model.config.layers


def test_a_full_batch_is_kept_full_and_takes_its_prompts_together(monkeypatch):
    monkeypatch.setattr(admission, "JOINING_SHARE", 4)
    model = holding(quiet(), 16)
    sizes, joined = [], []
    with model.runtime.submitted([ask(model, [n], 3 + n % 17) for n in range(60)]) as step:
        while waiting := len(model.runtime.engine.waiting):
            before = len(model.runtime.engine.running)
            step()
            joined.append(waiting - len(model.runtime.engine.waiting))
            sizes.append(before + joined[-1])
    assert min(sizes[:-1]) > 12
    assert min(filter(None, joined[:-1])) >= 3


def test_logprobs_are_those_of_the_tokens_before_temperature():
    for model in quiet(device="cpu"), quiet(gpu=nvidia()):
        for temperature in 0, 2:
            made = model.generate(ids(), max_tokens=6, temperature=temperature, top_p=0.9, ignore_eos=True)
            scored = answered(model, ids(), 6, (temperature, 0.9)).scores
            assert made.token_ids == [score.token for score in scored]
            np.testing.assert_allclose(made.logprobs, [score.logprob for score in scored], atol=1e-5)
