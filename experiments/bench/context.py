"""One KDA layer and one MLA layer of K3 at full width, on a long context."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3, Pool
from kimi_k3.mixers.mla import MLAState
from kimi_k3.offload import load
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.machine.hardware import hardware

FEWEST_STEPS, MOST_STEPS, SECONDS = 4, 200, 1.0  # between those counts, steps are timed for so long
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


def bench_context(positions: int, prompt_tokens: int, *, backbone: str = "int8", **options: Any) -> ContextBenchmark:
    """Time a prompt, and a decoding step over a cache of random entries, each after a run that compiles."""
    least = FEWEST_STEPS + 2
    if not (positions >= least and prompt_tokens >= 1 and max(positions, prompt_tokens) <= K3.max_positions):
        raise K3Error(f"A context has {least} to {K3.max_positions:,} positions, and a prompt 1 to as many tokens.")
    layers = {}
    for mixer in dict.fromkeys(K3.mixers):
        config = replace(K3, layers=1, mixers=(mixer,), moe_layers=(), dense_inner_size=SMALL, vocabulary=SMALL)
        pool = Pool(config, backbone)
        with load(pool.checkpoint, backbone=backbone, progress=False, **options) as model, pool.filled(home()):
            figures = _time_prompt(model.runtime, prompt_tokens), *_time_step(model.runtime, positions)
            settings = model.runtime.settings
        layers[mixer.upper()] = LayerFigures(*figures, *settings.peak_bytes())
    return ContextBenchmark(hardware(settings.device), positions, prompt_tokens, layers)


def _time_prompt(runtime: Runtime, length: int) -> float:
    """The first of two prompts compiles. A shorter one would have groups of other sizes, and so other programs."""
    prompts = np.random.default_rng(0).integers(SMALL, size=(2, length), dtype=np.int32)
    _, timed = (runtime.run([Request(Prompt(ids), runtime.spec, 1)]) for ids in prompts)
    return timed.prefill_seconds


def _time_step(runtime: Runtime, positions: int) -> tuple[float, int]:
    """The median step's seconds, and the bytes of the state. The first few steps after compiling are slower."""
    most = max(FEWEST_STEPS, min(MOST_STEPS, positions // 100))  # so that all are near the end of the context
    request = Request(Prompt(np.zeros(1, np.int32)), runtime.spec, positions, headroom=positions)
    with runtime.submitted([request]) as step:
        step()
        if isinstance((layers := runtime.engine.running[0].state.layers)[0], MLAState):
            shape, dtype = layers[0].cache.shape, layers.pop().cache.dtype
            with runtime.runner.working():
                fill = jax.jit(lambda: jnp.resize(jax.random.normal(jax.random.key(0), (1021, shape[1]), dtype), shape))
                layers.append(MLAState(fill(), jnp.int32(positions - most - 1)))
        step()
        seconds: list[float] = []
        while len(seconds) < most and (len(seconds) < FEWEST_STEPS or sum(seconds) < SECONDS):
            step()
            seconds.append(runtime.engine.timing.step_seconds[-1])
    return statistics.median(seconds), sum(a.nbytes for a in jax.tree.leaves(layers))
