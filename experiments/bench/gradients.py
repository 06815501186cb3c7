"""What captures and the reverse pass cost beside a forward pass on the slice, and a projection to K3."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import rates
from kimi_k3.experiments.bench.passes import token_weights
from kimi_k3.experiments.bench.synthetic import K3, SLICE, Pool
from kimi_k3.offload import load
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.runner.spec import Variant

ROUNDS = 3
PASSES = {"forward": 1, "capture": 1, "gradients": 2}


@dataclass(frozen=True)
class Cost:
    seconds: float  # the median
    ratio: float  # to the forward pass of the same round; the median
    disk_bytes: int
    projected_bytes: int
    projected_seconds: float  # the larger of the reading and the computing, each scaled to K3


@dataclass(frozen=True)
class GradientsBenchmark:
    hardware: dict[str, Any]
    variant: Variant
    tokens: int
    costs: dict[str, Cost]
    budget_bytes: int
    peak_rss_bytes: int


def bench_gradients(tokens: int, *, backbone: str = "int8", **options: Any) -> GradientsBenchmark:
    """Each run starts with no weight in memory. The three kinds take turns, after a round that compiles."""
    if not 1 <= tokens <= K3.max_positions:
        raise K3Error(f"--gradients takes from 1 to {K3.max_positions:,} tokens.")
    pool, ids = Pool(SLICE, backbone), np.random.default_rng(0).integers(SLICE.vocabulary, size=tokens)
    with load(pool.checkpoint, backbone=backbone, **options) as model, pool.filled(home()):
        runtime, seconds, sizes = model.runtime, {name: list[float]() for name in PASSES}, {}
        runs: dict[str, Any] = {
            "forward": lambda: model.logits(ids),
            "capture": lambda: model.logits(ids, capture="mlp_out"),
            "gradients": lambda: model.gradients(
                ids, metric=lambda logits: logits[-1, 0], wrt="embedding,expert_weights"
            ),
        }
        for name in list(PASSES) * (1 + ROUNDS):
            runtime.runner.weights.release()
            start = time.perf_counter()
            sizes[name] = runs[name]().stats.disk_bytes
            seconds[name].append(time.perf_counter() - start)
        runtime.runner.weights.release()
        settings, variant, peak = runtime.settings, model.variant, runtime.settings.peak_bytes()[0]
        disk_rate, weights = rates.disk_rate({pool.file}), token_weights(runtime.runner.weights.index, variant.top_k)

    whole, k = Pool(K3, backbone).checkpoint.index, variant.top_k
    distinct = K3.moe.experts * (1 - (1 - k / K3.moe.experts) ** tokens)  # if tokens chose independently
    size = sum(block.nbytes for block in whole.backbone) + int(distinct * len(K3.moe_layers) * whole.expert_bytes)
    costs = {}
    for name, passes in PASSES.items():
        median, ratios = statistics.median(seconds[name][1:]), np.divide(seconds[name], seconds["forward"])[1:]
        projected = max(passes * size / disk_rate, median * token_weights(whole, k) / weights)
        costs[name] = Cost(median, float(np.median(ratios)), sizes[name], passes * size, projected)
    return GradientsBenchmark(hardware(settings.device), variant, tokens, costs, settings.budget_bytes, peak)
