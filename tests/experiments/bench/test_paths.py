import json
import socket
from dataclasses import replace
from types import SimpleNamespace

import jax
import pytest
from command import kimi
from tiny import K3, standing_in

from kimi_k3 import K3Error
from kimi_k3.experiments.bench import rates, synthetic
from kimi_k3.experiments.bench.paths import model_calls, run, sizes, subject, table, timing
from kimi_k3.experiments.bench.paths.floors import Moved, moved_by_call
from kimi_k3.experiments.bench.paths.path import Sample, TimedPath
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.paging.traffic import Traffic

EXPERT_BYTES = 3 * 64 * 32 * 17 // 32
TINY = open_checkpoint(K3)
SLICE = synthetic.first_layers(TINY.config, 2)


@pytest.fixture(autouse=True)
def small(monkeypatch, unoptimised):
    monkeypatch.setattr(synthetic, "K3", TINY.config)
    monkeypatch.setattr(synthetic, "SLICE", SLICE)
    monkeypatch.setattr(rates, "memory_rate", lambda _: 1e12)
    monkeypatch.setattr(rates, "link_rate", lambda _: 1e3)
    monkeypatch.setattr(rates, "disk_rate", lambda *_: 1e6)
    monkeypatch.setitem(sizes.SIZES, "small", replace(sizes.SIZES["small"], trace_tokens=8))


def timed(names, *flags, repeats=1):
    done = kimi("bench", "--paths", names, "--repeats", repeats, "--json", *flags)
    assert done.status == 0, done.err
    return json.loads(done.out)["paths"]


def every_path(size="small"):
    return table.all_paths(sizes.SIZES[size], SLICE, "int8", None)


def test_both_sizes_have_the_same_names_and_each_plain_call_comes_first():
    names = [path.name for path in every_path()]
    assert names == [path.name for path in every_path("full")] == list(dict.fromkeys(names))
    assert all(path.plain in names[:place] for place, path in enumerate(every_path()) if path.plain)


def test_a_pattern_brings_the_plain_calls_of_its_paths_and_no_more():
    chosen = table.choose_paths(every_path(), ["ablate.int3_layer", "[ts]*.edit"])
    expected = ["token", "token.edit", "step", "step.edit", "ablate.k15", "ablate.int3_layer"]
    assert [path.name for path in chosen] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--paths", "token,tokn"], "'tokn' names no path. Give patterns such as 'step*', or choose from token, "),
        (["--paths", ""], "'' names no path"),
        (["--paths", "--repeats", -1], "0 or more"),
        (["--paths", "--top_k", 2], "its own routing"),
        (["--paths", "--from_memory"], "Leave out --model"),
        (["--paths", "--sweep", 0], "--paths and --sweep are different benchmarks"),
        (["--paths", "--devices", 2], "one device"),
        (["--repeats", 0], "belongs to --paths"),
        (["--drafts"], "a model of its own"),
    ],
)
def test_a_mistake_gets_one_message(flags, message):
    done = kimi("bench", "--model", K3, *flags)
    assert (done.status, done.out, len(done.err.splitlines())) == (2, "", 1)
    assert message in done.err


class Scripted:
    """Paths that take so many seconds, on a clock of their own."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0.0, []
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def path(self, name, first, later, plain=None, compiling=0.0):
        def call(*_):
            seconds = later if name in self.calls else first
            if compiling and name not in self.calls:
                jax.monitoring.record_event_duration_secs("/jax/core/compile/backend_compile_duration", compiling)
            self.calls.append(name)
            self.now += seconds
            return Sample(seconds)

        return TimedPath(name, name, call, plain)


def test_a_path_takes_turns_with_its_plain_call_and_its_first_call_is_kept_apart(monkeypatch):
    script = Scripted(monkeypatch)
    timer = timing.Timer(SimpleNamespace(rates=None), None, print)
    timer.time(script.path("p", 5, 0.25))
    result = timer.time(script.path("e", 7, 0.5, "p", compiling=6))
    assert "".join(script.calls).lstrip("p") == "epepepe"
    assert (result.first_seconds, result.programs, result.seconds, result.over_plain) == (7, 1, 0.5, 2)


@pytest.mark.parametrize(("compiling", "calls", "seconds"), [(1, "ppe", 25), (15, "ppee", 10)])
def test_a_slow_path_is_repeated_only_if_it_compiled_and_a_slow_plain_call_is_used_again(
    monkeypatch, compiling, calls, seconds
):
    script = Scripted(monkeypatch)
    timer = timing.Timer(SimpleNamespace(rates=None), None, print)
    timer.time(script.path("p", 8, 5))
    result = timer.time(script.path("e", 25, 10, "p", compiling))
    assert ("".join(script.calls), result.over_plain) == (calls, seconds / 5)


def test_a_plain_call_of_long_ago_is_made_again(monkeypatch):
    script = Scripted(monkeypatch)
    timer = timing.Timer(SimpleNamespace(rates=None), None, print)
    timer.time(script.path("p", 50, 5))
    result = timer.time(script.path("e", 100, 100, "p"))
    assert ("".join(script.calls), result.over_plain, result.repeats) == ("pep", 20, 0)


def test_a_plain_call_that_had_to_load_its_weights_again_does_not_count(monkeypatch):
    samples = iter([Sample(1), Sample(1), Sample(5, call_seconds=1), Sample(1, call_seconds=1)])
    timer = timing.Timer(SimpleNamespace(rates=None), 1, print)
    timer.time(TimedPath("p", "", lambda *_: next(samples)))
    assert timer.time(Scripted(monkeypatch).path("e", 2, 2, "p")).over_plain == 2


def test_rows_come_as_they_finish_the_worst_stands_first_and_a_failure_stops_nothing(monkeypatch):
    def refuse(*_):
        raise K3Error("It does not fit.")

    script = Scripted(monkeypatch)
    paths = [script.path("plain", 1, 1), script.path("bad", 3, 3, "plain"), TimedPath("large", "", refuse)]
    paths += [script.path("worse", 9, 9, "plain"), replace(script.path("tasks", 1, 1), extra="eval")]
    monkeypatch.setattr(run, "all_paths", lambda *_: paths)
    monkeypatch.setitem(table.EXTRAS, "eval", ("no_such_module",))
    done = kimi("bench", "--model", K3, "--paths")
    assert [line.split(":")[0] for line in done.err.splitlines()] == ["plain", "bad", "large", "worse", "tasks"]
    assert "large: FAILED. It does not fit." in done.err and "tasks: skipped" in done.err
    rows = [line.split() for line in done.out.splitlines()[-4:]]
    assert [row[0] for row in rows] == ["large", "worse", "bad", "plain"]
    assert (rows[1][1:6], done.status) == (["9.00", "9.00", "9.00", "plain", "1.00"], 1)


@pytest.mark.parametrize("flag", ["--tokens", "--prompt_tokens"])
def test_a_size_that_the_paths_would_ignore_is_refused(flag):
    done = kimi("bench", "--model", K3, "--paths", "token", flag, 9)
    assert done.status == 2 and f"Leave out {flag}." in done.err


def test_the_floor_counts_an_expert_once_though_two_passes_brought_it_in():
    experts = 8 * 32
    size = experts * EXPERT_BYTES
    traffic = Traffic(expert_demand_reads=2 * experts, expert_bytes=2 * size, link_bytes=2 * size)
    backbone_bytes = sum(block.nbytes for block in TINY.index.backbone)
    assert moved_by_call(TINY.index, traffic) == Moved(backbone_bytes + size, size, size)


def test_the_slice_is_loaded_once_and_leaves_nothing_behind(monkeypatch, home):
    loads = []
    load = subject.load
    monkeypatch.setattr(subject, "load", lambda *args, **options: loads.append(1) or load(*args, **options))
    paths = timed("prompt.tiny,token.reduce", "--profile")
    assert (len(loads), {path["floor"] for path in paths.values()}) == (1, {"memory"})
    token = paths["token"]
    attending = token["profile"].get("attention_half") or token["profile"]["attend"]
    assert 0 < attending["calls"] <= SLICE.layers * token["counts"]["steps"]  # no prompt
    assert not list(home.iterdir())


@pytest.mark.parametrize(
    ("flags", "gpu", "bound", "rate"), [([], None, "disk", 1e6), (["--from_memory"], "nvidia", "link", 1e3)]
)
def test_a_tokens_floor_is_its_experts_at_the_slowest_rate(flags, gpu, bound, rate):
    flags = flags or ["--expert_cache", 0, "--read_ahead", "off"]
    with standing_in(gpu):
        token = timed("token", "--layers", 2, "--sizes", "small", *flags, repeats=0)["token"]
    assert (token["floor"], token["floor_seconds"]) == (bound, pytest.approx(4 * EXPERT_BYTES / rate))


def test_the_slice_with_its_experts_on_the_host():
    with standing_in("nvidia"):
        token = timed("token", "--slice", "--from_memory", "--sizes", "small", repeats=0)["token"]
    assert token["moved_bytes"]["link"] == len(SLICE.moe_layers) * 4 * EXPERT_BYTES


def test_each_function_reaches_the_model(monkeypatch):
    results = []
    logits_batch = model_calls.Model.logits_batch

    def spy(model, prompts, **options):
        results.append(logits_batch(model, [[1, 2, 3]], **options)[0])
        return results[-1:]

    monkeypatch.setattr(model_calls.Model, "logits_batch", spy)
    timed("logits.edit,logits.capture,logits.reduce,logits.policy", repeats=0)
    plain, edited, captured, reduced, routed = results
    assert (edited.logits != plain.logits).any() and routed.variant.policy != plain.variant.policy
    assert [value.shape for value in captured.captured.values()] == [(3, SLICE.width)] * SLICE.layers
    assert [value.shape for value in reduced.captured.values()] == [(3,)] * SLICE.layers


@pytest.mark.slow
def test_the_server_gives_every_client_its_tokens_and_then_stops_listening(monkeypatch):
    listeners = []
    create = socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda *a, **k: listeners.append(create(*a, **k)) or listeners[-1])
    monkeypatch.setattr(synthetic, "SLICE", replace(SLICE, eos_ids=()))
    paths = timed("server.many")
    assert paths["server.many"]["counts"] == paths["server.many.plain"]["counts"] == {"tokens": 8 * 4}
    assert [listener.fileno() for listener in listeners] == [-1, -1]


@pytest.mark.slow
def test_a_study_runs_on_the_pool_beside_an_int8_model_with_its_plan_and_its_waves():
    paths = timed("token,ablate")
    ablate, sweep = paths["ablate"], paths["sweep"]
    assert (ablate["counts"], ablate["floor"], ablate["plain"]) == ({"waves": 1}, "disk", "sweep")
    assert ablate["planned_seconds"] >= ablate["floor_seconds"]
    original = synthetic.Pool(SLICE, "original").checkpoint.index
    experts_bytes = sweep["moved_bytes"]["memory"] - sum(block.nbytes for block in original.backbone)
    assert experts_bytes in range(4 * EXPERT_BYTES, 33 * EXPERT_BYTES, EXPERT_BYTES)


@pytest.mark.slow
def test_only_a_cold_start_compiles():
    paths = timed("start.cold", repeats=0)
    assert paths["start.cold"]["counts"]["programs"] > paths["start.warm"]["counts"]["programs"] == 0


@pytest.mark.slow
def test_every_path_runs():
    paths = timed("*", repeats=0)
    assert paths.keys() == {path.name for path in every_path()}
    assert paths["tasks.choices"]["counts"]["answers"] == 4 * paths["tasks"]["counts"]["answers"]
