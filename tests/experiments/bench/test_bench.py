import itertools
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from command import kimi
from tiny import K3, K31, Driver, all_tensors, ids, nvidia, quiet, standing_in

from kimi_k3 import K3Error
from kimi_k3.experiments.bench import batches, passes, rates, synthetic, ways
from kimi_k3.experiments.bench import context as context_bench
from kimi_k3.experiments.bench import decoding as bench
from kimi_k3.experiments.bench import matmul as matmul_bench
from kimi_k3.experiments.bench import sharing as sharing_bench
from kimi_k3.experiments.bench import sweep as sweep_bench
from kimi_k3.experiments.bench.drafts import DraftFigures
from kimi_k3.experiments.bench.paths.compilations import counting_compilations
from kimi_k3.kernels import MXFP4, Dense, Int8
from kimi_k3.offload.api import settings
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.backends import choose_backend, cuda
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.generation.drafts import Draft
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine.devices import GPU
from kimi_k3.offload.machine.settings import GPU_CHUNK_ROWS
from kimi_k3.offload.memory.machine import GPUMemory, Machine

EXPERT_BYTES = 3 * 64 * 32 * 17 // 32


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for module in (bench, context_bench, sharing_bench, sweep_bench):
        monkeypatch.setattr(module, "K3", open_checkpoint(K3).config)
    monkeypatch.setattr(context_bench, "K31", open_checkpoint(K31).config)
    monkeypatch.setattr(rates, "MEMORY_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(matmul_bench, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setattr(synthetic, "EXPERT_POOL_BYTES", 100_000)
    monkeypatch.setattr(synthetic, "BACKBONE_POOL_BYTES", 100_000)


@pytest.mark.parametrize(("model", "backbone"), [(None, "int8"), (None, "original"), (K3, "original")])
def test_a_token_moves_what_a_real_one_would(home, monkeypatch, model, backbone):
    """Beside so fast a memory, the disk sets the floor."""
    monkeypatch.setattr(rates, "disk_rate", lambda _: 1e12)
    monkeypatch.setattr(rates, "memory_rate", lambda _: 1e18)
    result = bench.bench(model, layers=5, tokens=3, backbone=backbone, expert_cache=0, read_ahead=False, progress=False)
    assert (result.synthetic, result.layers) == (model is None, 5)
    assert result.necessary_disk_bytes_per_token == 4 * 4 * EXPERT_BYTES
    assert result.disk_bytes_per_token == result.necessary_disk_bytes_per_token + 56 * 2
    assert result.floor_seconds_per_token == 4 * 4 * EXPERT_BYTES / 1e12
    assert 0 < result.floor_prefill_seconds * 1e12 <= 4 * (4 * 4 * EXPERT_BYTES + 56 * 2) + 1
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_a_slow_memory_sets_the_floor_by_every_weight_that_a_token_meets(monkeypatch):
    monkeypatch.setattr(rates, "disk_rate", lambda _: 1e12)
    monkeypatch.setattr(rates, "memory_rate", lambda _: 1000.0)
    result = bench.bench(K3, tokens=2, backbone="original", progress=False)
    tensors = {name: array for name, array in all_tensors(K3).items() if name.startswith("language_model.")}
    backbone = sum(array.nbytes for name, array in tensors.items() if not re.search(r"\.experts\.|embed_tokens", name))
    a_log = tensors["language_model.model.layers.0.self_attn.A_log"]
    padding = 6 * a_log[open_checkpoint(K3).config.kda.heads :].nbytes  # which is never read
    assert result.floor_seconds_per_token == (backbone - padding + 8 * 4 * EXPERT_BYTES) / 1000


@pytest.mark.parametrize("backbone", ["int8", "mxfp4"])
def test_the_synthetic_backbone_is_as_large_as_a_real_copy(backbone):
    pool = synthetic.Pool(open_checkpoint(K3).config, backbone)
    made, real = WeightIndex(pool.checkpoint.config, pool.source), quiet(backbone=backbone).runtime.runner.weights.index
    assert [block.nbytes for block in made.backbone] == [block.nbytes for block in real.backbone]


@pytest.mark.slow
def test_experts_from_memory_make_the_link_the_floor(monkeypatch):
    monkeypatch.setattr(settings, "open_devices", lambda *_: (jax.devices()[:1], GPU(10**9, 0, Driver())))
    monkeypatch.setattr(bench.rates, "link_rate", lambda _: 1000.0)
    monkeypatch.setattr(GPU, "peak_bytes", lambda *_: 1)
    result = bench.bench(tokens=3, from_memory=True, expert_cache=0, progress=False)
    assert (result.necessary_disk_bytes_per_token, result.disk_bytes_per_second) == (0, None)
    assert result.link_bytes_per_token >= result.necessary_link_bytes_per_token == 8 * 4 * EXPERT_BYTES
    assert result.floor_seconds_per_token == 8 * 4 * EXPERT_BYTES / 1000


def test_a_sweep_is_projected_from_each_kind_of_layer():
    result = sweep_bench.bench_sweep(2, 130, layers=4, progress=False)
    dense, *kda, mla = result.layer_seconds
    assert result.tokens == 260
    assert result.projected_seconds == pytest.approx(dense + 5 * sum(kda) / 2 + 3 * mla + result.head_seconds)


@pytest.mark.slow
def test_requests_and_a_draft_share_passes(monkeypatch):
    monkeypatch.setattr(Draft, "width", lambda self, streak, most, cost: most)  # as where the backbone is paged
    result = sharing_bench.bench_sharing(4, layers=2, progress=False)
    assert result.passes == {"alone": 11, "requests": 3, "draft": 3}
    assert result.same_tokens


@pytest.mark.slow
def test_a_large_batch_is_timed_with_each_share_and_projected_by_layer(monkeypatch):
    config = open_checkpoint(K3).config
    for module in synthetic, batches:
        monkeypatch.setattr(module, "K3", config)
    monkeypatch.setattr(rates, "link_rate", lambda _: 1e9)
    clock = itertools.count()
    monkeypatch.setattr(batches, "time", SimpleNamespace(perf_counter=lambda: next(clock)))  # a second for each layer
    with standing_in(nvidia()):
        run = kimi(
            "bench", "--batch", 40, "--layers", 6, "--from_memory", "--shares", "0,0.5", "--arm", "k=3", "--json"
        )
    alone, shared = json.loads(run.out)["batches"]
    assert (alone["cpu_experts"], shared["cpu_experts"]) == (0, 0.5)
    assert shared["link_bytes"] == pytest.approx(alone["link_bytes"] / 2, rel=0.2)
    assert alone["projected_tokens_per_second"] == 40 / (alone["step_seconds"] + config.layers - 6)
    assert "belongs to --batch" in kimi("bench", "--shares", "0.5").err


def test_only_the_latent_cache_grows_with_the_context():
    short, long = (context_bench.bench_context(positions, 3).layers for positions in (512, 1024))
    mla = open_checkpoint(K3).config.mla
    assert long["KDA"].state_bytes == short["KDA"].state_bytes > 0
    assert long["MLA"].state_bytes - short["MLA"].state_bytes == 512 * 4 * (mla.latent_size + mla.shared_key_size)
    assert long["DSA"].state_bytes - short["DSA"].state_bytes == 512 * 4 * (28 + 6 + 20)


@pytest.mark.slow
def test_the_timed_prompt_of_a_long_context_compiles_nothing(monkeypatch):
    run = Runtime.run

    def with_programs_for_seconds(runtime, requests):
        with counting_compilations() as compiled:
            return replace(run(runtime, requests), prefill_seconds=compiled.programs)

    jax.clear_caches()
    monkeypatch.setattr(Runtime, "run", with_programs_for_seconds)
    monkeypatch.setattr(context_bench, "MOST_PROMPTS", 1)
    assert [layer.prompt_seconds for layer in context_bench.bench_context(6, 200).layers.values()] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("positions", "seconds", "steps"), [(6, 1e9, 4), (1024, 1e9, 102), (1024, 0, 4)])
def test_quick_steps_are_timed_more_often_but_only_near_the_end_of_the_context(monkeypatch, positions, seconds, steps):
    monkeypatch.setattr(context_bench, "SECONDS", seconds)
    monkeypatch.setattr(context_bench, "statistics", SimpleNamespace(median=len))
    layers = context_bench.bench_context(positions, 3).layers
    assert [layer.step_seconds for layer in layers.values()] == [steps] * 3


def test_drafts_are_shown_by_domain_and_temperature(monkeypatch):
    figures = DraftFigures(proposed=9, right=7, drafted=5, accepted=4, plain_seconds=2, seconds=1)
    monkeypatch.setattr("kimi_k3.app.bench.bench_drafts", lambda: {("code", 1.0): figures})
    assert "Code at 1    7 of 9 proposed correctly; 4 of 5 drafts accepted; 0.50 of" in kimi("bench", "--drafts").out
    assert json.loads(kimi("bench", "--drafts", "--json").out)["drafts"]["code at 1"]["accepted"] == 4


def test_the_first_layers_of_a_model_leave_the_rest_of_its_int8_copy_alone(home, caplog):
    quiet(backbone="int8").logits([1])
    next(home.glob("int8-v1/*/layer-001.*.safetensors")).unlink()
    others = {path: path.stat().st_ino for path in home.glob("int8-v1/*/*.safetensors")}
    bench.bench(K3, layers=3, tokens=1, progress=False)
    now = {path: path.stat().st_ino for path in home.glob("int8-v1/*/*.safetensors")}
    assert (len(now), others.items() < now.items()) == (10, True)
    assert "no use for" not in caplog.text


FULL_CACHE = """
import json, sys
from dataclasses import replace
from kimi_k3.experiments.bench import synthetic
from kimi_k3.offload import load
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.installer.opening import open_checkpoint

config, synthetic.EXPERT_POOL_BYTES = open_checkpoint(sys.argv[1]).config, 20_000_000
config = replace(config, moe=replace(config.moe, experts=128, latent_size=1024, inner_size=1024))
pool = synthetic.Pool(config, "original")
with load(pool.checkpoint, device="cpu", progress=False) as model:
    budget = model.runtime.outlook()[1].needs.minimum_bytes + 400_000_000  # which differs between machines
with load(pool.checkpoint, memory=budget, device="cpu", progress=False) as model, pool.filled(home()):
    stats = model.generate(list(range(128)), top_k=16, max_tokens=20, temperature=50).stats
    held, plan = model.runtime.runner.weights.held_bytes.host, model.runtime.outlook()[1]
    print(json.dumps([stats.peak_rss_bytes, budget, stats.expert_bytes, held, plan.cache_bytes]))
"""


@pytest.mark.slow
def test_a_full_expert_cache_stays_within_the_budget():
    """The experts take 1.7 GB, and the run reads more of them than the budget would hold."""
    run = subprocess.run([sys.executable, "-P", "-c", FULL_CACHE, K3], stdout=subprocess.PIPE, check=True)
    peak, budget, read, held, cache = json.loads(run.stdout)
    assert peak <= budget < read
    assert held >= 0.9 * cache > 200e6


def test_wasted_read_ahead_counts_against_us():
    result = bench.bench(tokens=20, expert_cache=0, read_ahead=True, progress=False)
    assert result.necessary_disk_bytes_per_token == 8 * 4 * EXPERT_BYTES
    assert result.disk_bytes_per_token > result.necessary_disk_bytes_per_token + 56 * 2


def test_the_synthetic_layers_have_the_sizes_of_the_release():
    config = replace(synthetic.K3, layers=4, moe_layers=(1, 2, 3))
    index = WeightIndex(config, synthetic.Pool(config, "original").source)
    sizes = [sum(block.nbytes for block in index.backbone[2 * n : 2 * n + 2]) for n in (0, 1, 3)]
    assert sizes == [2_341_213_184 - 128, 1_267_744_256 - 128, 844_335_616]  # less the padding of A_log
    expert = index.expert(2, 895)
    assert (expert.nbytes, len(expert.extents)) == (17_547_264, 1)


def test_free_space_is_checked_first(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(K3Error, match="Not enough disk space"):
        bench.bench(progress=False)


@pytest.fixture
def small_products(monkeypatch):
    for name, value in {"COLUMNS": 64, "STREAMED_BYTES": 1 << 16, "BLOCKED_ROWS": 32}.items():
        monkeypatch.setattr(matmul_bench, name, value)


def test_the_product_benchmark_gives_the_rates_of_the_products_that_it_ran(monkeypatch, small_products):
    """With a clock by which an exact product takes 2 s, an approximate one 1 s, and the yardstick 8 s."""
    multiplied = []

    def race(exact, approximate, yardstick):
        (x, matrix), (rounded, _) = exact.args, approximate.args
        assert (x.dtype, rounded.dtype, exact().shape) == (jnp.float32, jnp.bfloat16, (len(x), matrix.shape[0]))
        multiplied.append((type(matrix), len(x), *matrix.shape))
        return [2.0, 1.0, 8.0]

    monkeypatch.setattr(matmul_bench, "_race", race)
    results = matmul_bench.bench_matmul(choose_backend("cpu"))
    formats = [("int8", Int8, 64 + 4), ("bf16", Dense, 64 * 2), ("mxfp4", MXFP4, 32 + 2)]  # with the bytes of a row
    for result, (name, kind, row_bytes) in zip(results, formats, strict=True):
        one, many = multiplied.pop(0), multiplied.pop(0)
        assert (one, many) == ((kind, 1, (1 << 16) // row_bytes, 64), (kind, 256, 32, 64))
        flops = 2 * 256 * 32 * 64
        assert result == matmul_bench.MatmulResult(name, one[2] * row_bytes / 2, 4.0, flops / 2, 4.0, 8.0, flops)


@pytest.mark.slow
def test_one_command_gives_every_row_with_a_profile(monkeypatch, small_products):
    monkeypatch.setattr(passes, "SLICE", synthetic.first_layers(open_checkpoint(K3).config, 5))
    monkeypatch.setattr(passes, "SECONDS", 0.05)
    report = json.loads(kimi("bench", "--all", "--layers", 2, "--json").out)
    assert (report["decoding"]["layers"], len(report["matmul"]["formats"])) == (2, 3)
    timed = report["passes"]["passes"]
    assert [name for name, own in timed.items() if own["floor_seconds"]] == ["token", "prompt", "approx"]
    calls = {name: own["profile"]["attention_half"]["calls"] for name, own in timed.items()}
    # For each document, the dense layer runs once, and four more under each of four distinct k.
    assert calls == dict.fromkeys(("token", "step", "short", "prompt", "approx"), 5) | {"sweep": 4 * (1 + 4 * 4)}


@pytest.mark.slow
def test_gradients_read_the_experts_twice_and_are_projected(monkeypatch):
    config = open_checkpoint(K3).config
    five_layers = synthetic.first_layers(config, 5)
    monkeypatch.setattr("kimi_k3.experiments.bench.gradients.K3", config)
    monkeypatch.setattr("kimi_k3.experiments.bench.gradients.SLICE", five_layers)
    monkeypatch.setattr(rates, "disk_rate", lambda _: 1.0)
    costs = json.loads(kimi("bench", "--gradients", 40, "--expert_cache", 0, "--json").out)["costs"]
    forward, gradients = costs["forward"], costs["gradients"]
    assert costs["capture"]["disk_bytes"] == forward["disk_bytes"]
    # The backbone stays in memory between the two passes, and each reads the experts.
    backbone = sum(block.nbytes for block in synthetic.Pool(five_layers, "int8").checkpoint.index.backbone)
    experts = gradients["disk_bytes"] - forward["disk_bytes"]
    embedding = forward["disk_bytes"] - backbone - experts
    assert 0 < embedding <= 40 * 56 * 2

    whole = quiet(backbone="int8", expert_cache=0).logits(ids("prompt150")[:40]).stats.disk_bytes
    assert forward["projected_bytes"] == pytest.approx(whole, rel=0.1)
    assert gradients["projected_seconds"] == 2 * forward["projected_seconds"] == 2 * forward["projected_bytes"]


def test_passes_that_would_read_the_disk_and_unknown_ones_are_refused():
    with pytest.raises(K3Error, match="every weight in memory"):
        passes.bench_passes(K3, expert_cache=0, progress=False)
    with pytest.raises(K3Error, match="'tokens' is not a kind of pass"):
        passes.bench_passes(K3, ["tokens"])


@pytest.mark.parametrize(
    ("gpu_bytes", "link_rate", "fastest"),
    [
        (80e9, 46e9, "--cpu_experts 0.688"),
        (12e9, 46e9, "--cpu_experts 1 --cpu_shared_experts"),
        (12e9, 6e9, "--device cpu"),
        (2000e9, 46e9, ""),
    ],
)
def test_the_fastest_way_follows_the_link_and_the_gpus_memory(gpu_bytes, link_rate, fastest):
    config = replace(synthetic.K3, moe=replace(synthetic.K3.moe, experts=32))
    limit = None if gpu_bytes > 100e9 else 0
    machine = Machine(cuda.CUDA, 10**11, 0, limit, GPUMemory(int(gpu_bytes)), GPU_CHUNK_ROWS, runs_ahead=True)
    found = ways.compare_ways(synthetic.Pool(config, "int8").checkpoint.index, machine, 16, link_rate, 100e9)
    assert found[0].flags == fastest
    alone = next(way.floor_seconds for way in found if not way.flags)
    assert gpu_bytes != 80e9 or alone == pytest.approx(25.8e9 / link_rate, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("arm", [[], ["--arm", "k=2"]])
def test_a_training_step_is_projected_by_layer(monkeypatch, arm):
    monkeypatch.setattr(synthetic, "K3", open_checkpoint(K3).config)
    monkeypatch.setattr(GPU, "peak_bytes", lambda *_: 1)
    with standing_in(nvidia()):
        run = kimi("bench", "--train", 100, "--layers", 3, *arm, "--json")
    found = json.loads(run.out)
    by_layers = found["seconds"] + 6 * (found["up_seconds"] + found["down_seconds"])
    assert by_layers < found["projected_seconds"] < by_layers + 3 * found["other_seconds"]
    assert 2.5 * found["kept_bytes"] < found["projected_kept_bytes"] < 4 * found["kept_bytes"]
    assert found["link_bytes"] > 2 * 2 * 16 * EXPERT_BYTES and "pull_around_experts" in found["profile"]
