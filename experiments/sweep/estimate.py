"""What a sweep will read and compute, and roughly how long it will take. No weight is needed."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.sharing import layers_run
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.waves import SweepWave
from kimi_k3.kernels import Dense, Kernels, matmul
from kimi_k3.kernels.simulated import grid_named
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.compiled import Program
from kimi_k3.offload.paging.forms import formats_in

PROBE_WIDTH, GPU_PROBE_WIDTH = 1024, 8192
PROBE_SHARE = 0.005  # of the bytes to be read, and at most PROBE_BYTES
PROBE_BYTES = 64 << 20
CHUNK_LAYER_SECONDS = 0.006  # dispatch and elementwise work, which is most of a small model's time
EXPERT_CALL_SECONDS = 0.0003
SIMULATED_WEIGHTS = 2e9  # that one core of our kernels rounds in a second
GPU_SIMULATED_WEIGHTS = 2e11
SLOWLY_SIMULATED_WEIGHTS = 1e8  # by a user's function, or by XLA on a CPU


class Cost(NamedTuple):
    waves: int
    disk_bytes: int  # this process's, and at most: a wave may skip some experts
    compute_seconds: float
    shared: float  # the layers that are computed, over those that the arms would compute if each ran alone

    def seconds(self, disk_rate: float) -> float:
        return max(self.compute_seconds, self.disk_bytes / disk_rate)


class Costs:
    def __init__(self, sweep: Sweep) -> None:
        """It times one product of each kind."""
        self._sweep, self._settings = sweep, sweep.runner.settings
        index, config = sweep.runner.weights.index, sweep.runner.config
        halves = [index.backbone[2 * n : 2 * n + 2] for n in range(config.layers)]
        experts = [[index.expert(n, 0)] if n in config.moe_layers else [] for n in range(config.layers)]
        self._head = index.backbone[2 * config.layers :] if sweep.last_layer is None else []
        self._layers = config.layers if sweep.last_layer is None else sweep.last_layer + 1
        self._bytes, self._expert_bytes = (
            np.array([sum(b.nbytes for b in own) for own in kind]) for kind in (halves, experts)
        )
        self._weights, self._expert_weights = (
            np.array([sum(b.count_weights() for b in own) for own in kind], float) for kind in (halves, experts)
        )
        self._ks = np.array([[arm.spec.policy_in(n).k for n in range(config.layers)] for arm in sweep.arms])
        rows, width = self._settings.chunk_rows, GPU_PROBE_WIDTH if self._settings.gpu else PROBE_WIDTH
        with jax.default_device(self._settings.device):
            self._rates = {kind: _flops(*kind, rows, width) for kind in set(map(_kind, sweep.arms))}

    def of(self, waves: Iterable[SweepWave]) -> Cost:
        sweep, settings, experts = self._sweep, self._settings, self._sweep.runner.config.moe.experts
        head_weights, runs = sum(block.count_weights() for block in self._head), {}
        count, size, seconds, computed, alone = 0, 0.0, 0.0, 0, 0
        for wave in waves:
            if wave.arms not in runs:
                runs[wave.arms] = {
                    arm: [n for n in own if n < self._layers] for arm, own in layers_run(sweep.owners(wave)).items()
                }
            lengths = [len(sweep.documents[number].ids) for number in wave.documents]
            tokens, chunks = sum(lengths), sum(-(-length // settings.chunk_rows) for length in lengths)
            chosen = np.zeros(len(self._bytes))
            for number, layers in runs[wave.arms].items():
                arm, ks = sweep.arms[number], self._ks[number, layers]
                chosen[layers] += tokens * ks
                weights = self._weights[layers].sum() + ks @ self._expert_weights[layers] + head_weights
                slowness = 10 if arm.decoding else 2 if arm.spec.numerics == "float64" else 1
                seconds += slowness * 2 * tokens * weights / self._rates[_kind(arm)]
                seconds += (
                    tokens * ks.sum() * EXPERT_CALL_SECONDS
                    if arm.decoding
                    else chunks * len(layers) * CHUNK_LAYER_SECONDS
                )
                for n in layers if arm.spec.simulated else ():
                    if name := formats_in(arm.spec.simulated, n).get("experts"):
                        weights = min(experts, tokens * self._ks[number, n]) * self._expert_weights[n]
                        seconds += weights / self._rounding_rate(arm, name)
                computed += tokens * len(layers)
            size += self._bytes[: self._layers].sum() + sum(block.nbytes for block in self._head)
            size += np.minimum(experts, chosen) @ self._expert_bytes / settings.hosts.count
            count, alone = count + 1, alone + tokens * len(wave.arms) * self._layers
        return Cost(count, round(size), float(seconds / settings.parallel.count), computed / max(1, alone))

    def _rounding_rate(self, arm: Arm, name: str) -> float:
        if grid_named(name) and self._settings.gpu:
            return GPU_SIMULATED_WEIGHTS
        is_ours = grid_named(name) and arm.spec.backend.rounds_experts
        return SIMULATED_WEIGHTS * self._settings.threads if is_ours else SLOWLY_SIMULATED_WEIGHTS

    def of_decoding(self, prompts: list[int], tokens: int) -> Cost:
        """For prompts of these lengths under every arm in one batch, with no weight kept from one pass to the next."""
        experts, arms = self._sweep.runner.config.moe.experts, self._sweep.arms
        backbone_bytes = self._bytes.sum() + sum(block.nbytes for block in self._head)
        backbone_weights = self._weights.sum() + sum(block.count_weights() for block in self._head)
        rows = np.array([sum(prompts), len(prompts)])  # for each arm, in the first pass and in a later one
        passes = np.array([1, tokens - 1])
        chosen = np.minimum(experts, rows[:, None] * self._ks.sum(axis=0))
        size = passes @ (backbone_bytes + chosen @ self._expert_bytes / self._settings.hosts.count)
        seconds = tokens * len(arms) * self._layers * CHUNK_LAYER_SECONDS
        for arm, ks in zip(arms, self._ks, strict=True):
            seconds += 2 * (passes @ rows) * (backbone_weights + ks @ self._expert_weights) / self._rates[_kind(arm)]
        return Cost(0, round(size), float(seconds), 1.0)


def announce(sweep: Sweep, waves: list[SweepWave]) -> str:
    cost, tokens = Costs(sweep).of(waves), sum(len(document.ids) for document in sweep.documents)
    disk_rate = _disk_rate(sweep.runner.weights.index.embedding, min(PROBE_BYTES, int(PROBE_SHARE * cost.disk_bytes)))
    return (
        f"{sweep.waves.plan_of(waves[0])}\n{tokens:,} tokens under {len(sweep.arms)} arm(s), in {cost.waves} wave(s): "
        f"at most {format_size(cost.disk_bytes)} to read, roughly {duration(cost.seconds(disk_rate))} after compiling."
    )


def duration(seconds: float) -> str:
    size, unit = next(
        ((s, u) for s, u in ((86_400, "days"), (3600, "hours"), (60, "minutes")) if seconds >= 2 * s), (1, "s")
    )
    return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"


def _kind(arm: Arm) -> tuple[Kernels, str]:
    return arm.spec.backend.kernels, "bfloat16" if arm.spec.numerics == "approx" else "float32"


def _flops(kernels: Kernels, dtype: str, rows: int, width: int) -> float:
    x, product = jax.device_put(np.ones((rows, width), dtype)), Program(matmul)
    matrix = Dense(jax.device_put(np.ones((width, width), DTYPES["BF16"])), kernels)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        product(x, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * width**2 / min(seconds)


def _disk_rate(table: Tensor, size: int) -> float:
    rows, start = table.rows(0, max(1, size * table.shape[0] // table.nbytes)), time.perf_counter()
    rows.read()
    return rows.nbytes / (time.perf_counter() - start)
