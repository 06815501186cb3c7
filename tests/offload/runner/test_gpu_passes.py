"""What a pass does only on an NVIDIA GPU. Without one, the CPU stands in for it."""

from concurrent import futures
from dataclasses import replace

import numpy as np
import pytest
from decoding import ask, forced, forced_logits
from programs import altering, names_of_programs
from sited import assert_agree
from studies import corpus, undrawn
from tiny import K3, close, expected, ids, nvidia, on_instruction_set, quiet, squeezed, standing_in

from kimi_k3 import Edit, K3Error
from kimi_k3.experiments import ablate, routing, verify
from kimi_k3.experiments.bench.pooled import serve_from_memory
from kimi_k3.experiments.sweep import waves
from kimi_k3.offload.backends import cuda_experts
from kimi_k3.offload.backends.cpu import WeightedSum
from kimi_k3.offload.backends.cuda import CUDABackend
from kimi_k3.offload.generation.request import Sampling
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory import fit
from kimi_k3.offload.paging import experts, gpu_experts, gpu_source
from kimi_k3.offload.paging.link import Link
from kimi_k3.offload.paging.reader import Read
from kimi_k3.offload.runner import layer

EXPERT_BYTES, ROOMY = 3 * 64 * 32 * 17 // 32, 10**8
STEPS = expected()["prompt5.greedy_ids"][:4].tolist()


def decoded(model, others=0, **options):
    requests = [forced(model, ids("prompt5"), [token + n for token in STEPS], **options) for n in range(1 + others)]
    stats = model.runtime.run(requests)
    return forced_logits(requests[0]), stats


@pytest.mark.slow
def test_resident_experts_need_no_routes_on_the_host_and_give_the_bits_of_paged_ones(monkeypatch):
    on_instruction_set("cuda", monkeypatch)
    paged, _ = decoded(squeezed(0, gpu=nvidia()))
    close(paged, expected()["prompt5.greedy_logits"][: len(paged)], 1e-3)
    fetch, fetched = Settings.fetch, set()
    monkeypatch.setattr(
        Settings, "fetch", lambda self, arrays: fetched.update(a.shape for a in arrays) or fetch(self, arrays)
    )
    model = quiet(gpu=nvidia())
    for others in 0, 10:
        logits, stats = decoded(model, others)
        np.testing.assert_array_equal(logits, paged)
    assert min(rows for rows, *k in filter(None, fetched) if k == [4]) >= 128  # only prompts' routes
    assert stats.link_bytes == stats.embedding_bytes == 0
    assert model.generate([1], max_tokens=3, ignore_eos=True).stats.expert_card_hits == 3 * 8 * 4
    np.testing.assert_array_equal(decoded(squeezed(0, gpu=nvidia(), cpu_experts=0.01), 2)[0], paged)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("cuda", marks=pytest.mark.slow)])
def test_the_cpus_share_follows_no_cache_and_no_batch(monkeypatch, kernels):
    if kernels == "cuda":
        on_instruction_set("cuda", monkeypatch)
    options = {"gpu": nvidia(), "cpu_experts": 0.5, "cpu_shared_experts": True}
    logits, _ = decoded(roomy := quiet(**options))
    close(logits, expected()["prompt5.greedy_logits"][: len(logits)], 1e-3)
    assert "0.5 of the routed experts and the shared experts" in str(roomy.variant)
    assert not roomy.variant.continues(quiet(gpu=nvidia()).variant)
    for model, others in (roomy, 2), (squeezed(0, **options), 0), (squeezed(ROOMY, gpu_spare_bytes=0, **options), 2):
        np.testing.assert_array_equal(decoded(model, others)[0], logits)


@pytest.mark.parametrize("kernels", ["auto", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_share_by_number_divides_a_large_batch_and_follows_no_cache_and_no_batch(monkeypatch, kernels):
    if kernels == "cuda":
        on_instruction_set("cuda", monkeypatch)
    options = {"gpu": nvidia(), "cpu_experts": 0.25, "cpu_split": "number"}
    logits, _ = decoded(roomy := quiet(**options))
    close(logits, expected()["prompt5.greedy_logits"][: len(logits)], 1e-3)
    assert "0.25 of the routed experts by their numbers" in str(roomy.variant)
    assert not roomy.variant.continues(quiet(gpu=nvidia(), cpu_experts=0.25).variant)
    np.testing.assert_array_equal(decoded(squeezed(0, **options), 34)[0], logits)

    model = squeezed(ROOMY, gpu_spare_bytes=0, **options)
    start, send, on_cpu, crossed = WeightedSum.start, Link.send_experts, [], []
    requests = [ask(model, [n], 3, top_k=3 + n % 2) for n in range(40)]
    with model.runtime.submitted(requests) as step:
        while not requests[-1].token_ids:
            step()
        monkeypatch.setattr(WeightedSum, "start", lambda *a: on_cpu.extend(a[1]) or start(*a))
        monkeypatch.setattr(Link, "send_experts", lambda *a: crossed.extend(a[1]) or send(*a))
        step()
    experts = model.config.moe.experts
    assert set(on_cpu) == set(range(0, experts, 4))
    assert len(on_cpu) <= 8 * experts // 4 and len(crossed) <= 8 * experts * 3 // 4  # each once, for both groups


def test_the_cpus_share_does_not_cross_the_link():
    def a_tokens_bytes(**options):
        model = squeezed(ROOMY, gpu_spare_bytes=0, gpu=nvidia(), **options)
        few, more = (model.generate([1], max_tokens=n, ignore_eos=True).stats.link_bytes for n in (2, 3))
        blocks, kept = model.runtime.runner.weights.index.backbone, model.runtime.outlook()[1].gpu.resident
        return more - few - sum(block.nbytes for n, block in enumerate(blocks) if n not in kept), blocks[3]

    assert a_tokens_bytes(cpu_experts=0.75)[0] == 8 * EXPERT_BYTES
    extra, block = a_tokens_bytes(cpu_experts=1, cpu_shared_experts=True)
    assert extra == -8 * (block.nbytes - block.without_shared.nbytes) < 0


def test_the_backbone_is_asked_for_before_the_cpus_results_are_used(monkeypatch):
    model = squeezed(ROOMY, gpu_spare_bytes=0, gpu=nvidia(), cpu_experts=1, cpu_shared_experts=True)
    with model.runtime.submitted([ask(model, [1], 3)]) as step:
        step()
        events, send, layers = [], Link.send, iter(range(1, 9))
        monkeypatch.setattr(Link, "send", lambda *a, **k: events.append(a[1].block.name) or send(*a, **k))
        last = "checked_after_experts" if model.runtime.spec.backend.joins_stages(True) else "combine"
        with altering(last, lambda program, *a: events.append(next(layers)) or program(*a)):
            step()
    assert all(f"layer {n + 2}" in events[: events.index(n)] for n in range(1, 7))
    assert not any(f"layer {n + 3}" in events[: events.index(n)] for n in range(1, 6))


def test_guessed_experts_cross_the_link_once_and_change_no_bit():
    def run(read_ahead):
        model = quiet(gpu=nvidia(), expert_cache=0, read_ahead=read_ahead)
        serve_from_memory(model.runtime)
        decoded(model)  # which loads the backbone
        return decoded(model)

    (logits, stats), (guessing_logits, guessing) = run(False), run(True)
    np.testing.assert_array_equal(guessing_logits, logits)
    assert guessing.link_bytes - guessing.link_wasted_bytes == stats.link_bytes
    guesses = (len(STEPS) - 1) * 7 * 2  # for each step and each layer that follows one with experts
    assert stats.link_wasted_bytes == 0 < guessing.link_wasted_bytes < guesses * EXPERT_BYTES


def test_sites_reach_the_cpus_share():
    options = {"edits": [Edit.zero("shared_out@2")], "capture": ["shared_out@3", "expert_out@3"], "max_tokens": 3}
    alone, both = (
        quiet(gpu=nvidia(), **share).generate(ids("prompt5"), ignore_eos=True, **options)
        for share in ({}, {"cpu_experts": 0.5, "cpu_shared_experts": True})
    )
    for site, values in alone.captured.items():
        assert len(values) == 7
        close(both.captured[site], values, 1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cpu_experts": 11}, "from 0 to 1"),
        ({"cpu_split": "number"}, "Give that too"),
        ({"cpu_experts": 0.5, "cpu_split": "cache"}, "route or number"),
        ({"cpu_experts": 0.5, "device": "cpu"}, "none is in use"),
        ({"cpu_shared_experts": True, "gpu": "nvidia", "kernels": "jax"}, "plain JAX"),
    ],
)
def test_a_share_that_cannot_be_had_is_refused(options, cause):
    with pytest.raises(K3Error, match=cause):
        quiet(**options)


def test_tokens_are_drawn_without_fetching_the_logits(monkeypatch):
    def tokens(model):
        samplings = Sampling(), Sampling(1.0, 0.9, seed=3)
        requests = [replace(ask(model, ids("prompt5"), 4, logprobs=None), sampling=own) for own in samplings]
        model.runtime.run(requests)
        return [request.token_ids for request in requests]

    on_host, fetch, sizes = tokens(quiet(device="cpu")), Settings.fetch, []
    monkeypatch.setattr(Settings, "fetch", lambda self, own: sizes.extend(a.size for a in own) or fetch(self, own))
    model = quiet(gpu=nvidia())
    assert tokens(model) == on_host
    assert sizes and not any(size % model.config.vocabulary == 0 for size in sizes)


def with_room_for_streams(monkeypatch, count):
    """A GPU that holds all the other activations, but only the streams of so many times 128 rows.

    Lists the arrays that leave it.
    """
    driver = type(quiet(gpu=nvidia()).runtime.settings.gpu.driver)
    attempt, read, left = fit._attempt, driver.read, []

    def tight(demand, machine, spend):
        roomy = attempt(demand, machine, spend).gpu.needs
        least = roomy.minimum_bytes - roomy.least_rows * roomy.row_bytes + roomy.transit_bytes
        budget = least + roomy.rows * (roomy.row_bytes - roomy.stream_bytes) + count * 128 * roomy.stream_bytes
        return attempt(demand, replace(machine, gpu=machine.gpu._replace(budget_bytes=budget)), spend)

    monkeypatch.setattr(fit, "_attempt", tight)
    monkeypatch.setattr(driver, "read", lambda *a: left.append(a[1].nbytes) or read(*a))
    return left


@pytest.mark.slow
def test_a_long_prompt_is_read_in_one_pass_with_its_streams_in_host_memory(monkeypatch):
    tokens = np.resize(ids("prompt150"), 150)
    prompts = [np.roll(tokens, n) for n in range(28)]
    roomy = quiet(gpu=nvidia()).logits_batch(prompts, capture=["lens@4"])
    left = with_room_for_streams(monkeypatch, 4)
    for ours, theirs in zip(quiet(gpu=nvidia()).logits_batch(prompts, capture=["lens@4"]), roomy, strict=True):
        np.testing.assert_array_equal(ours.logits, theirs.logits)
        np.testing.assert_array_equal(ours.captured["lens@4"], theirs.captured["lens@4"])
    assert len(left) > 2 * 3 * 9  # three arrays in each layer
    assert ours.stats.passes == 1


@pytest.mark.slow
@pytest.mark.parametrize(("study", "options"), [(ablate, {"arms": ["k@4-8=2"]}), (routing, {})])
def test_a_sweep_that_offloads_is_one_wave_with_the_same_results(tmp_path, monkeypatch, study, options):
    path = corpus(tmp_path, [np.roll(ids("prompt150"), n) for n in range(28)])
    with standing_in(nvidia()):
        roomy = study(K3, path, out=tmp_path / "roomy", progress=False, **options)
        left = with_room_for_streams(monkeypatch, 2)
        tight = study(K3, path, out=tmp_path / "tight", progress=False, **options)
    assert left
    tables = sorted(roomy.out.glob("*.parquet"))
    assert tables
    for table in tables:
        assert (tight.out / table.name).read_bytes() == table.read_bytes()


@pytest.mark.slow
def test_a_large_sweep_sends_its_experts_while_it_attends(tmp_path, monkeypatch):
    events, send, attend = [], Link.send_experts, layer.run_attention
    # A real GPU can finish attending before the first expert has been read, and then there is none to send.
    monkeypatch.setattr(Read, "done", lambda read: not futures.wait(read.pieces).not_done)
    monkeypatch.setattr(Link, "send_experts", lambda *a: events.extend(["copy"] * len(a[1])) or send(*a))
    monkeypatch.setattr(layer, "run_attention", lambda *a: events.append(a[0].layer) or attend(*a))
    path, results = corpus(tmp_path, [np.roll(ids("prompt150"), n) for n in range(8)]), []
    for name, choices in ("early", gpu_source.CHOICES_FOR_ALL), ("late", 10**9):
        monkeypatch.setattr(gpu_source, "CHOICES_FOR_ALL", choices)
        events.clear()
        with standing_in(nvidia()):
            study = ablate(K3, path, out=tmp_path / name, top_k=[2], progress=False)
        turns = [events[events.index(n) : len(events) - events[::-1].index(n)] for n in range(9)]
        results.append((any("copy" in turn for turn in turns), study.summary["arms"][1]["kl_mean"]))
    assert results == [(True, results[0][1]), (False, results[0][1])]


def test_a_sweep_reads_more_experts_ahead_than_a_token_does(tmp_path, monkeypatch):
    undrawn(monkeypatch)
    monkeypatch.setattr(experts, "EXPERT_BUFFERS", 4)
    for module in experts, gpu_experts:
        monkeypatch.setattr(module, "MAX_LEASED", 2)
    start_reads, under_way = experts.Experts._start_reads, []
    monkeypatch.setattr(
        experts.Experts, "_start_reads", lambda own: start_reads(own) or under_way.append(len(own._reads))
    )
    path, results = corpus(tmp_path, [ids("prompt150")] * 2), []
    for rows_for_a_read in 10**9, 128:
        monkeypatch.setattr(waves, "ROWS_FOR_A_READ", rows_for_a_read)
        with standing_in(nvidia()):
            study = ablate(K3, path, out=tmp_path / str(rows_for_a_read), top_k=[2], progress=False)
        results.append((max(under_way), study.summary["arms"][1]["kl_mean"]))
    (few, expected_kl), (many, kl) = results
    assert few == 4 < many < 16 and kl == expected_kl


@pytest.mark.slow
@pytest.mark.parametrize("numerics", ["exact"] if nvidia() else ["exact", "approx"])
def test_stages_in_one_call_have_the_bits_of_separate_ones(monkeypatch, numerics):
    on_instruction_set("cuda", monkeypatch)
    folder = K3 if nvidia() else "k3-nano"  # which has K3's k, and is slow to interpret
    models = [quiet(folder, nvidia(), numerics=numerics, expert_cache=size) for size in (None, 0)]
    with names_of_programs(names := []):
        fused = [decoded(model, others)[0] for model in models for others in (0, 2)]
    parts = {"attention_half", "route_and_prepare", "checked_after_experts", "mixture_on_stack"}
    assert parts <= set(names)
    monkeypatch.setattr(CUDABackend, "joins_stages", lambda *_: False)
    with names_of_programs(names := []):
        separate, _ = decoded(models[0])
    assert not parts & set(names)
    for logits in fused:
        np.testing.assert_array_equal(logits, separate)


@pytest.mark.slow
def test_the_cpus_share_is_applied_in_a_sweep_of_any_size(tmp_path, monkeypatch):
    start, started = WeightedSum.start, set()
    monkeypatch.setattr(gpu_source, "CHOICES_FOR_ALL", 1)
    monkeypatch.setattr(WeightedSum, "start", lambda *a: started.add(a[0]) or start(*a))
    with standing_in(nvidia()):
        path, options = corpus(tmp_path, [ids("prompt37")[:12]]), {"cpu_experts": 0.5, "progress": False}
        study = verify(K3, path, out=tmp_path / "out", arms=["int8", "decoding", "decoding+int8"], **options)
    arms = {arm["name"]: arm for arm in study.summary["arms"]}
    assert started and len(started) % 8 == 0  # as many in each layer
    assert arms["decoding+int8"]["kl_mean"] == pytest.approx(arms["int8"]["kl_mean"], rel=0.01)
    assert ["on_cpu" in arms[name] for name in ("int8", "decoding", "decoding+int8")] == [False, False, True]


@pytest.mark.slow
def test_the_kernels_run_beside_a_float64_arm(tmp_path, monkeypatch):
    on_instruction_set("cuda", monkeypatch)
    with standing_in(nvidia()):
        path = corpus(tmp_path, [ids("prompt5")])
        study = verify(K3, path, out=tmp_path / "out", arms=["kernels", "decoding", "float64"], progress=False)
    assert {"cuda", "jax"} == {arm["kernels"] for arm in study.summary["arms"]}
    assert max(arm["logit_error_max"] for arm in study.summary["arms"][1:]) < 1e-3


@pytest.mark.slow
def test_the_pass_down_asks_again_for_experts_that_the_pass_up_sent_ahead():
    prompt = np.resize(ids("prompt150"), 600)
    options = {"metric": lambda logits: logits[-1, 7], "wrt": "latent_in@8"}
    found = quiet(gpu=nvidia()).gradients(prompt, **options)
    assert_agree(found.gradients, quiet(device="cpu").gradients(prompt, **options).gradients)


@pytest.mark.slow
@pytest.mark.parametrize("numerics", ["exact", "approx"])
def test_gradients_on_the_gpus_kernels_agree_with_the_cpus(monkeypatch, numerics):
    prompts, wrt = [ids("prompt37"), ids("prompt5")], ["embedding", "expert_weights@2", "expert_out@5", "kda_decay@1"]
    if numerics == "exact":  # it attends in a turn of its own, and goes on in a second group
        prompts.append(np.resize(ids("prompt150"), 520 if nvidia() else 2100))
    options = {"metric": lambda logits: logits[-1, 7], "wrt": wrt}
    theirs = quiet(device="cpu").gradients_batch(prompts, **options)
    on_instruction_set("cuda", monkeypatch)
    with names_of_programs(names := []):
        ours = quiet(gpu=nvidia(), numerics=numerics).gradients_batch(prompts, **options)
    assert "pull_window" in names and "pull_expert" not in names
    for found, truth in zip(ours, theirs, strict=True):
        for site, gradient in truth.gradients.items():
            assert found.gradients[site].shape == gradient.shape and np.isfinite(found.gradients[site]).all()
        if numerics == "exact":
            assert_agree(found.gradients, truth.gradients)


@pytest.mark.slow
def test_a_stacks_windows_move_no_bit(monkeypatch):
    on_instruction_set("cuda", monkeypatch)
    model = squeezed(0, gpu=nvidia())
    whole = model.logits(ids()).logits
    monkeypatch.setattr(cuda_experts, "WINDOW_TILES", 3)
    monkeypatch.setattr(cuda_experts, "LAST_WINDOW_TILES", 2)
    np.testing.assert_array_equal(model.logits(ids()).logits, whole)
