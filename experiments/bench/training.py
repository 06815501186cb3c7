"""A step of `train` on a few layers of full size, with the experts in host memory, and its projection to all."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import pooled, synthetic
from kimi_k3.experiments.bench.profile import StageTime, profiling
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.terms import make_arm
from kimi_k3.experiments.training.lora import Lora
from kimi_k3.experiments.training.options import RANK, Hyperparameters
from kimi_k3.experiments.training.trainer import Trainer
from kimi_k3.offload import load
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.runner.spec import Variant

LAYERS = 9
DOCUMENT_TOKENS = 2048
STEPS = 2  # after one that compiles
PATTERNS = ("layers.*.self_attn.*", "layers.*.shared_experts.*")
UP, DOWN = "The pass up", "The pass down"


@dataclass(frozen=True)
class TrainingBenchmark:
    hardware: dict[str, Any]
    variant: Variant
    tokens: int
    layers: int
    waves: int
    seconds: float  # of a step, as are all that follow; the median
    up_seconds: float  # of a layer with experts
    down_seconds: float
    head_seconds: float  # with the metric
    other_seconds: float  # outside the passes: tracing the adapter, and the optimiser
    link_bytes: int
    kept_bytes: int  # of a token
    projected_seconds: float
    projected_kept_bytes: int
    peak_rss_bytes: int
    peak_gpu_bytes: int | None
    profile: dict[str, StageTime]  # of one more step, which waits for each program

    @property
    def projected_rate(self) -> float:
        return self.tokens / self.projected_seconds


class _Clock(Terminal):
    """Notes when a pass begins, when each of its layers does, and when the device has finished it."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.passes: list[tuple[str, list[float]]] = []

    @contextlib.contextmanager
    def task(self, name: str, layers: int) -> Iterator[Callable[[int], None]]:
        times = [time.perf_counter()]
        yield lambda _: times.append(time.perf_counter())
        if name in (UP, DOWN):
            jax.block_until_ready(jax.live_arrays())
            self.passes.append((name, [*times, time.perf_counter()]))


def bench_training(
    tokens: int, *, layers: int | None = None, arm: str | None = None, backbone: str = "int8", **options: Any
) -> TrainingBenchmark:
    """A LoRA of rank 16 on every attention and shared-expert matrix. With an `arm`, it is distilled.

    The projection has K3's number of layers with experts, and scales the time outside the passes by the adapter.
    Blocks are made shorter, so that the AttnRes bank has at least K3's size.
    """
    if tokens < 2 or (layers or LAYERS) < 2:
        raise K3Error("--train takes 2 tokens or more, and 2 layers or more.")
    config = synthetic.first_layers(synthetic.K3, layers or LAYERS)
    if config.bank_size < synthetic.K3.bank_size:
        config = replace(config, block_size=max(1, config.layers // synthetic.K3.bank_size))
    pool, rng = synthetic.Pool(config, backbone), np.random.default_rng(0)
    options |= {"expert_cache": options.get("expert_cache") or 0, "progress": False}
    with load(pool.checkpoint, backbone=backbone, **options) as model, pool.filled(home()):
        runtime = model.runtime
        pooled.serve_from_memory(runtime)
        runtime.runner.terminal = clock = _Clock()
        student = make_arm(arm, [arm], runtime.spec, runtime).spec if arm else runtime.spec
        lora = Lora(config, PATTERNS, RANK, RANK)
        trainer = Trainer(runtime, student, runtime.spec if arm else None, lora, Hyperparameters(lora=PATTERNS), 100)
        state, timings = trainer.initial(), []

        def documents() -> list[Document]:
            ids = rng.integers(config.vocabulary, size=tokens, dtype=np.int32)
            return [Document(part, "", "") for part in np.split(ids, range(DOCUMENT_TOKENS, tokens, DOCUMENT_TOKENS))]

        for number in range(1 + STEPS):
            clock.passes.clear()
            start = time.perf_counter()
            state, _ = trainer.step(state, number, documents())
            timings.append(_parts(time.perf_counter() - start, clock.passes))
        link_bytes, reversal = runtime.runner.traffic.link_bytes, trainer.plan(documents())
        with profiling() as profile:
            trainer.step(state, 1 + STEPS, documents())
        settings, variant = runtime.settings, runtime.variant(student)
    seconds, up, down, head, other = map(statistics.median, zip(*timings[1:], strict=True))
    more_layers = len(synthetic.K3.moe_layers) - len(config.moe_layers)
    more_adapter = Lora(synthetic.K3, PATTERNS, RANK, RANK).size / lora.size - 1
    projected = seconds + more_layers * (up + down) + more_adapter * other
    kept = footprint.kept_bytes(synthetic.K3, student.top_k, student.dtype.itemsize)
    sizes = tokens, config.layers, len(reversal.waves)
    measured = seconds, up, down, head, other, link_bytes, reversal.kept_bytes
    return TrainingBenchmark(
        hardware(settings.device), variant, *sizes, *measured, projected, kept, *settings.peak_bytes(), dict(profile)
    )


def _parts(seconds: float, passes: list[tuple[str, list[float]]]) -> tuple[float, ...]:
    """A step's time, a layer's going up and going down, the head's, and the rest. The first layer has no experts."""
    ups, downs = (np.array([times for name, times in passes if name == wanted]) for wanted in (UP, DOWN))
    up, down = np.diff(ups)[:, 2:].mean(axis=1).sum(), np.diff(downs)[:, 1:-1].mean(axis=1).sum()
    head = (downs[:, 0] - ups[:, -1]).sum()
    return seconds, float(up), float(down), float(head), float(seconds - (downs[:, -1] - ups[:, 0]).sum())
