"""What a sweep will read and compute, and roughly how long it will take. No weight is needed."""

import functools
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.sharing import layers_run
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.waves import SweepWave
from kimi_k3.kernels import Dense, Kernels, matmul
from kimi_k3.kernels.simulated import grid_named
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.backend import DECODING_STACKS
from kimi_k3.offload.machine.compiled import Program
from kimi_k3.offload.machine.packing import Packing, chunk_lengths
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.roundings import formats_in

PROBE_WIDTH, GPU_PROBE_WIDTH = 1024, 8192
FEW_ROWS_PROBE_WIDTH = 3072  # or the call would take as long as the product
PROBE_SHARE = 0.005  # of the bytes to be read, and at most PROBE_BYTES
PROBE_BYTES = 64 << 20
BESIDE_PRODUCTS = 1.35  # a layer's time over that of its products: attention, norms, and moving rows and weights
GROUP_SECONDS = 0.003  # to call a layer's stages for a group, which is most of a small model's time
TOKEN_SECONDS = 0.0003  # and its attention for a decoded token
OPENING_SECONDS = 1.0  # to open the model and to draw the report
SHARE_OF_DATA_SHEET = {"float32": 0.25, "bfloat16": 0.44}  # that our products reach of an H100's rate in dense bf16
SIMULATED_WEIGHTS = 2e9  # that one core of our kernels rounds in a second
GPU_SIMULATED_WEIGHTS = 4e11
SLOWLY_SIMULATED_WEIGHTS = 1e8  # by a user's function, or by XLA on a CPU


class Phase(NamedTuple):
    """Reading and arithmetic that go on side by side."""

    disk_bytes: int  # this process's, and at most: a wave may skip some experts
    compute_seconds: float  # or those of a GPU's link, if they are more


class Cost(NamedTuple):
    waves: int
    phases: tuple[Phase, ...]  # that take turns
    shared: float  # the layers that are computed, over those that the arms would compute if each ran alone

    @property
    def disk_bytes(self) -> int:
        return sum(phase.disk_bytes for phase in self.phases)

    @property
    def compute_seconds(self) -> float:
        return sum(phase.compute_seconds for phase in self.phases)

    def seconds(self, disk_rate: float) -> float:
        return sum(max(phase.compute_seconds, phase.disk_bytes / disk_rate) for phase in self.phases)

    def times(self, reads: float, arithmetic: float) -> "Cost":
        phases = (Phase(round(reads * phase.disk_bytes), arithmetic * phase.compute_seconds) for phase in self.phases)
        return self._replace(phases=tuple(phases))


class Work(NamedTuple):
    """What one pass computes."""

    lengths: list[int]  # of its sequences, under each arm
    layers: dict[int, list[int]]  # that each arm computes itself, by the arm's number
    arms: int  # whose results it gives
    effort: float = 1  # its arithmetic over that of a plain pass


class Costs:
    """Of passes over prompts. Its pairs of figures are of the backbone and of the routed experts."""

    def __init__(self, runner: Runner, arms: list[Arm], last_layer: int | None = None) -> None:
        self._arms = arms
        self._settings = runner.settings
        index, config = runner.weights.index, runner.config
        halves = [index.backbone[2 * n : 2 * n + 2] for n in range(index.layers)]
        experts = [[index.expert(n, 0)] if n in config.moe_layers else [] for n in range(index.layers)]
        head = index.backbone[2 * config.layers :] if last_layer is None else []
        self._experts = np.array([config.moe.experts_in(n) for n in range(index.layers)])
        self._layers = config.layers if last_layer is None else last_layer + 1
        self._backbone_bytes = sum(block.nbytes for block in (*index.backbone[: 2 * self._layers], *head))
        self._head_weights = _count_weights(head)
        self._weights = np.array(list(map(_count_weights, halves)))
        self.backbone_weights = float(self._weights.sum()) + self._head_weights
        # For each layer:
        self.expert_bytes = np.array([sum(block.nbytes for block in blocks) for blocks in experts])
        self.expert_weights = np.array(list(map(_count_weights, experts)))
        self.ks = np.array([[arm.spec.policy_in(n).k for n in range(index.layers)] for arm in arms])

    def of(self, passes: Iterable[Work]) -> Cost:
        sizes, seconds = np.zeros((2, 2))
        count = computed = alone = 0
        for work in passes:
            tokens = sum(work.lengths)
            groups = functools.cache(functools.partial(self._count_groups, work.lengths))
            choices = np.zeros(len(self._weights))
            for number, every_layer in work.layers.items():
                arm = self._arms[number]
                layers = [layer for layer in every_layer if layer < self._layers]
                choices[layers] += tokens * self.ks[number, layers]
                calls = groups(self._packing(arm, arm.decoding), arm.decoding) * GROUP_SECONDS
                seconds[0] += work.effort * len(layers) * (calls + arm.decoding * tokens * TOKEN_SECONDS)
                seconds[1] += self._rounding_seconds(number, layers, tokens)
                seconds += work.effort * tokens * self._token_seconds(number, layers, arm.decoding)
                computed += tokens * len(layers)
            sizes += self._bytes_of_pass(choices)
            count += 1
            alone += tokens * work.arms * self._layers
        return Cost(count, self._phases(sizes, seconds / self._settings.parallel.count), computed / max(1, alone))

    def experts_chosen(self, choices: NDArray[Any]) -> NDArray[np.float64]:
        """In each layer, if so many choices there are even and unrelated."""
        return np.minimum(choices, -self._experts * np.expm1(-choices / self._experts))

    def _packing(self, arm: Arm, is_decoding: bool) -> Packing:
        with jax.default_device(self._settings.device):
            return arm.spec.backend.packing(1 if is_decoding else self._settings.chunk_rows, self._settings.group_rows)

    def _count_groups(self, lengths: list[int], packing: Packing, is_decoding: bool) -> int:
        if is_decoding:
            return math.ceil(sum(lengths) / packing.sizes[-1])
        chunks = (tokens for length in lengths for tokens in chunk_lengths(length, self._settings.chunk_rows))
        return len(list(packing.fill(chunks)))

    def _bytes_of_pass(self, choices: NDArray[Any]) -> NDArray[np.float64]:
        """`choices` counts those of each layer."""
        expert_bytes = np.minimum(self._experts, choices) @ self.expert_bytes / self._settings.hosts.count
        return np.array([self._backbone_bytes, expert_bytes])

    def _token_seconds(self, number: int, layers: list[int], is_decoding: bool) -> NDArray[np.float64]:
        arm = self._arms[number]
        dtype = "bfloat16" if arm.spec.numerics == "approx" else "float32"
        kernels = arm.spec.backend.kernels_for(is_decoding)
        rate = product_rate(self._settings, kernels, dtype, self._packing(arm, is_decoding).sizes[-1])
        of_backbone = self._weights[layers].sum() + self._head_weights
        of_experts = self.ks[number, layers] @ self.expert_weights[layers]
        slowness = BESIDE_PRODUCTS * (2 if arm.spec.numerics == "float64" else 1)
        return slowness * 2 * np.array([of_backbone, of_experts]) / rate

    def _phases(self, sizes: NDArray[np.float64], seconds: NDArray[np.float64]) -> tuple[Phase, ...]:
        """A GPU takes in a layer's experts while it attends. A CPU reads them once it has their routes."""
        if (gpu := self._settings.gpu) and self._settings.runs_ahead:
            crossing = sizes.sum() / len(self._settings.devices) / gpu.link_rate
            return (Phase(round(sizes.sum()), float(max(seconds.sum(), crossing))),)
        return tuple(Phase(round(size), time) for size, time in zip(sizes.tolist(), seconds.tolist(), strict=True))

    def _rounding_seconds(self, number: int, layers: list[int], tokens: int) -> float:
        arm, seconds = self._arms[number], 0.0
        for layer in layers if arm.spec.simulated else ():
            if name := formats_in(arm.spec.simulated, layer).get("experts"):
                experts = min(self._experts[layer], tokens * self.ks[number, layer])
                seconds += experts * self.expert_weights[layer] / self._rounding_rate(arm, name)
        return seconds

    def _rounding_rate(self, arm: Arm, name: str) -> float:
        if grid_named(name) and self._settings.gpu:
            return GPU_SIMULATED_WEIGHTS
        is_ours = grid_named(name) and arm.spec.backend.rounds_experts
        return SIMULATED_WEIGHTS * self._settings.threads if is_ours else SLOWLY_SIMULATED_WEIGHTS


def sweep_cost(sweep: Sweep, waves: Iterable[SweepWave]) -> Cost:
    layers_of = functools.cache(lambda arms: layers_run(sweep.owners(arms)))
    passes = (
        Work([len(sweep.documents[n].ids) for n in wave.documents], layers_of(wave.running), len(wave.arms))
        for wave in waves
    )
    return Costs(sweep.runner, sweep.arms, sweep.last_layer).of(passes)


def product_rate(settings: Settings, kernels: Kernels, dtype: str, rows: int) -> float:
    """Operations a second. One product of each kind is timed, unless the GPU is another machine's."""
    if settings.gpu and settings.gpu.flops:
        return SHARE_OF_DATA_SHEET[dtype] * settings.gpu.flops
    width = GPU_PROBE_WIDTH if settings.gpu else PROBE_WIDTH if rows > DECODING_STACKS[-1] else FEW_ROWS_PROBE_WIDTH
    return _flops(settings.device, settings.threads, kernels, dtype, rows, width)


def announce(sweep: Sweep, waves: list[SweepWave]) -> str:
    cost, tokens = sweep_cost(sweep, waves), sum(len(document.ids) for document in sweep.documents)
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


def _count_weights(blocks: Iterable[Block]) -> float:
    return float(sum(block.count_weights() for block in blocks))


@functools.cache
def _flops(device: Any, threads: int, kernels: Kernels, dtype: str, rows: int, width: int) -> float:
    """`threads` is here because it changes the result."""
    seconds = []
    with jax.default_device(device):
        x, product = jax.device_put(np.ones((rows, width), dtype)), Program(matmul)
        matrix = Dense(jax.device_put(np.ones((width, width), DTYPES["BF16"])), kernels)
        for _ in range(6):
            start = time.perf_counter()
            product(x, matrix).block_until_ready()
            seconds.append(time.perf_counter() - start)
    return 2 * rows * width**2 / min(seconds)


def _disk_rate(table: Tensor, size: int) -> float:
    rows, start = table.rows(0, max(1, size * table.shape[0] // table.nbytes)), time.perf_counter()
    rows.read()
    return rows.nbytes / (time.perf_counter() - start)
