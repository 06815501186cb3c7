"""One KDA layer and one MLA layer of K3 at full width, on a long context."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3, Pool
from kimi_k3.mla import MLAState
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.machine import limits as machine
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.memory import footprint

STEPS = 4
SMALL = 128  # the vocabulary and the feed-forward half, so that nearly all the time is attention's


@dataclass(frozen=True)
class LayerFigures:
    prompt_seconds: float
    step_seconds: float
    state_bytes: int
    peak_rss_bytes: int  # so far: KDA runs first
    peak_device_bytes: int | None


@dataclass(frozen=True)
class ContextBenchmark:
    hardware: dict[str, Any]
    positions: int
    prompt_tokens: int
    layers: dict[str, LayerFigures]


def bench_context(
    positions: int, prompt_tokens: int, *, numerics: str = "exact", backbone: str = "int8", **options: Any
) -> ContextBenchmark:
    """Time a prompt, and a decoding step over a cache of random entries, each after a run that compiles."""
    if not (positions > STEPS + 1 and prompt_tokens >= 1 and max(positions, prompt_tokens) <= K3.max_positions):
        raise K3Error(f"A context has {STEPS + 2} to {K3.max_positions:,} positions, and a prompt 1 to as many tokens.")
    settings, layers = make_settings(**options), {}
    for name, kda_layers in ("KDA", (0,)), ("MLA", ()):
        config = replace(K3, layers=1, kda_layers=kda_layers, moe_layers=(), dense_inner_size=SMALL, vocabulary=SMALL)
        pool = Pool(config, backbone)
        model = Model(pool.checkpoint, WeightIndex(config, pool.source), settings, numerics, backbone, None, False)
        with pool.filled(home()):
            seconds = _time_prompt(model, prompt_tokens), _time_step(model, positions)
        peaks = machine.peak_resident_bytes(), settings.gpu.peak_bytes(settings.device) if settings.gpu else None
        layers[name] = LayerFigures(*seconds, footprint.state_bytes(config, positions), *peaks)
    return ContextBenchmark(hardware(settings.device), positions, prompt_tokens, layers)


def _time_prompt(model: Model, length: int) -> float:
    ids = np.random.default_rng(0).integers(SMALL, size=length)
    model.start([ids[:1]], length - 1).prefill()
    (job := model.start([ids], 0)).prefill()
    return job.timing.prefill_seconds


def _time_step(model: Model, positions: int) -> float:
    (job := model.start([[0]], positions - 1)).prefill()
    sequence = job.feeds[0].sequence
    if isinstance(state := sequence.state.pop(), MLAState):
        shape, dtype, state = state.cache.shape, state.cache.dtype, None
        with jax.default_device(model.scheduler.settings.device):
            cache = jax.jit(
                lambda: jax.numpy.resize(jax.random.normal(jax.random.key(0), (1021, shape[1]), dtype), shape)
            )()
            state = MLAState(cache, jax.numpy.int32(positions - STEPS - 1))
    sequence.state.append(state)
    for token in range(STEPS + 1):
        job.step({0: token}, again=False)
    return statistics.median(job.timing.step_seconds[1:])
