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
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload import load
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.memory.fit import require_fit
from kimi_k3.offload.memory.plan import Needs, Plan, plan_memory, plan_one_use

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


def bench_sweep(documents: int, length: int, *, layers: int | None = None, **options: Any) -> SweepBenchmark:
    """Time a pass over synthetic layers with all weights in host memory, after one that compiles."""
    config = first_layers(K3, min(LAYERS, K3.layers) if layers is None else layers)
    if {_kind(config, n) for n in range(config.layers)} != {_kind(K3, n) for n in range(K3.layers)}:
        raise K3Error(f"The first {config.layers} layers lack a kind of layer. Time 4 or more.")
    if documents < 1 or not 1 <= length <= K3.max_positions:
        raise K3Error(f"A sweep needs 1 or more documents, of 1 to {K3.max_positions:,} tokens.")
    config = replace(config, block_size=-(-config.layers // K3.bank_size))  # a bank as deep as the whole model's
    pool, marks = Pool(config, "original"), list[float]()
    texts = np.random.default_rng(0).integers(config.vocabulary, size=(documents, length), dtype=np.int32)
    with load(pool.checkpoint, **options) as model:
        runtime, settings = model.runtime, model.runtime.settings
        settings.hosts.agree({"the benchmark": [documents, length, config.layers, str(model.variant)]})
        pooled.serve_from_memory(runtime)
        sweep = Sweep(runtime, [Document(i, "", "") for i in texts], [Arm("", runtime.spec)], [Divergence(1)])
        wave = sweep.waves.whole()
        plan = require_fit(sweep.waves.demand(wave.arms, wave.documents), runtime.machine, _keep_on_host)
        with pool.filled(home()):
            runtime.runner.arrange(plan)
            for _ in ("compiling", "timed"):
                marks[:] = [time.perf_counter()]
                sweep.run_wave(wave, lambda *_: marks.append(time.perf_counter()))
                *layer_seconds, head_seconds = np.diff([*marks, time.perf_counter()]).tolist()

    by_kind = defaultdict(list)
    for layer, seconds in enumerate(layer_seconds):
        by_kind[_kind(config, layer)].append(seconds)
    projected = head_seconds + sum(statistics.mean(by_kind[_kind(K3, layer)]) for layer in range(K3.layers))
    figures = layer_seconds, head_seconds, projected, *settings.peak_bytes()
    return SweepBenchmark(hardware(settings.device), model.variant.numerics, texts.size, config.layers, *figures)


def _kind(config: Config, layer: int) -> tuple[str, bool]:
    return config.mixers[layer], layer in config.moe_layers


def _keep_on_host(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None) -> Plan | None:
    """A plan in which the GPU keeps no weights, as in a real sweep, and the host keeps the backbone."""
    return (plan_one_use if needs.on_gpu else plan_memory)(needs, budget_bytes, 0)
