"""How long one pass of a sweep over K3 would compute on this machine, projected from its first layers."""

import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import pooled
from kimi_k3.experiments.bench.synthetic import K3, Pool, first_layers
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.corpus import Document
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload.api.settings import join_first, make_settings
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.machine import limits as machine
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.machine.progress import TerminalProgress
from kimi_k3.offload.memory.plan import Needs, Plan, plan_memory, plan_one_use
from kimi_k3.offload.memory.tiers import plan_tiers
from kimi_k3.offload.paging.forms import Form
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.offload.runner.spec import NUMERICS, require_choice
from kimi_k3.router import TopK

LAYERS = 8


@dataclass(frozen=True)
class SweepBenchmark:
    hardware: dict[str, Any]
    numerics: str
    tokens: int
    layers: int
    layer_seconds: list[float]  # the first includes the embedding
    head_seconds: float  # with the reduction of the logits
    projected_seconds: float
    peak_rss_bytes: int
    peak_device_bytes: int | None


class _Clock(Observer):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_layer_end(self, layer: int, chunks: list[Chunk]) -> None:
        self.marks.append(time.perf_counter())


def bench_sweep(
    documents: int,
    length: int,
    *,
    layers: int | None = None,
    numerics: str = "exact",
    top_k: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> SweepBenchmark:
    """Time a pass over synthetic layers with all weights in host memory, after one that compiles."""
    require_choice("numerics", numerics, NUMERICS)
    config = first_layers(K3, min(LAYERS, K3.layers) if layers is None else layers)
    if {_kind(config, n) for n in range(config.layers)} != {_kind(K3, n) for n in range(K3.layers)}:
        raise K3Error(f"The first {config.layers} layers lack a kind of layer. Time 4 or more.")
    if documents < 1 or not 1 <= length <= K3.max_positions:
        raise K3Error(f"A sweep needs 1 or more documents, of 1 to {K3.max_positions:,} tokens.")
    config = replace(config, block_size=max(1, config.layers // K3.bank_size))  # a bank as deep as the whole model's
    join_first(settings)
    pool = Pool(config, "original")
    index, chosen = WeightIndex(config, pool.source), make_settings(**settings)
    chosen = replace(chosen, process_bytes=chosen.process_bytes + pooled.HELD_BYTES)
    scheduler = Scheduler(index, chosen, pooled.PooledExperts)
    texts = np.random.default_rng(0).integers(config.vocabulary, size=(documents, length), dtype=np.int32)
    arm = Arm("timed", TopK(TopK(top_k).count(config)), numerics, Form(chosen.kernels))
    chosen.hosts.agree({"the benchmark": [documents, length, config.layers, numerics, top_k]})
    sweep = Sweep(scheduler, [Document(ids, "", "") for ids in texts], [arm], [])
    sweep.plan = plan = plan_tiers(replace(needs := sweep.needs(), least_chunks=needs.chunks), chosen, _keep_on_host)
    clock, divergence = _Clock(), Divergence(1)
    scheduler.observers += [clock, divergence, *([TerminalProgress()] if progress else [])]
    with pool.filled(home()):
        scheduler.arrange(plan)
        for _ in ("compiling", "timed"):
            divergence.places = sweep.chunks(sweep.wave(range(documents)))
            divergence.clear()
            clock.marks = [time.perf_counter()]
            scheduler.run_chunks(list(divergence.places), divided=True)
            *layer_seconds, head_seconds = np.diff([*clock.marks, time.perf_counter()]).tolist()

    by_kind = defaultdict(list)
    for layer, seconds in enumerate(layer_seconds):
        by_kind[_kind(config, layer)].append(seconds)
    projected = head_seconds + sum(statistics.mean(by_kind[_kind(K3, layer)]) for layer in range(K3.layers))
    peaks = machine.peak_resident_bytes(), chosen.gpu.peak_bytes(chosen.device) if chosen.gpu else None
    return SweepBenchmark(
        hardware(chosen.device), numerics, texts.size, config.layers, layer_seconds, head_seconds, projected, *peaks
    )


def _kind(config: Config, layer: int) -> tuple[bool, bool]:
    return layer in config.kda_layers, layer in config.moe_layers


def _keep_on_host(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None) -> Plan:
    """A GPU keeps nothing, as in a real sweep, and the host keeps the backbone."""
    return (plan_one_use if needs.on_gpu else plan_memory)(needs, budget_bytes, 0)
