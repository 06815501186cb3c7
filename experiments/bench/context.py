"""One layer of each kind at full width, on a long context: K3's KDA and MLA, and K3.1's sparse attention."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3, K31, Pool
from kimi_k3.mixers import State
from kimi_k3.offload import load
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.machine.hardware import hardware

FEWEST_STEPS, MOST_STEPS, SECONDS = 4, 200, 1.0  # between those counts, steps are timed for so long
MOST_PROMPTS = 15
DISTINCT_ENTRIES = 16_381  # of a cache. So the kept ones are scattered, as a real choice may be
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
    for mixer, whole in {"kda": K3, "mla": K3, "dsa": K31}.items():
        config = replace(whole, layers=1, mixers=(mixer,), moe_layers=(), dense_inner_size=SMALL, vocabulary=SMALL)
        pool = Pool(config, backbone)
        with load(pool.checkpoint, backbone=backbone, progress=False, **options) as model, pool.filled(home()):
            figures = _time_prompt(model.runtime, prompt_tokens), *_time_step(model.runtime, positions)
            settings = model.runtime.settings
        layers[mixer.upper()] = LayerFigures(*figures, *settings.peak_bytes())
    return ContextBenchmark(hardware(settings.device), positions, prompt_tokens, layers)


def _time_prompt(runtime: Runtime, length: int) -> float:
    """The first prompt compiles. A shorter one would have groups of other sizes, and so other programs."""
    rng = np.random.default_rng(0)

    def seconds_of_one() -> float:
        prompt = Prompt(rng.integers(SMALL, size=length, dtype=np.int32))
        return runtime.run([Request(prompt, runtime.spec, 1)]).prefill_seconds

    seconds_of_one()
    seconds = [seconds_of_one()]
    while len(seconds) < MOST_PROMPTS and sum(seconds) < SECONDS:
        seconds.append(seconds_of_one())
    return statistics.median(seconds)


def _time_step(runtime: Runtime, positions: int) -> tuple[float, int]:
    """The median step's seconds, and the bytes of the state. The first few steps after compiling are slower."""
    most = max(FEWEST_STEPS, min(MOST_STEPS, positions // 100))  # so that all are near the end of the context
    request = Request(Prompt(np.zeros(1, np.int32)), runtime.spec, positions, headroom=positions)
    with runtime.submitted([request]) as step:
        step()
        layers = runtime.engine.running[0].state.layers
        if layers[0].capacity is not None:
            outline = jax.eval_shape(lambda state: state, layers.pop())
            with runtime.runner.working():
                layers.append(_filled(outline, positions - most - 1))
        step()
        seconds: list[float] = []
        while len(seconds) < most and (len(seconds) < FEWEST_STEPS or sum(seconds) < SECONDS):
            step()
            seconds.append(runtime.engine.timing.step_seconds[-1])
    return statistics.median(seconds), sum(a.nbytes for a in jax.tree.leaves(layers))


def _filled(outline: State, length: int) -> State:
    """Caches of that length, with random entries."""

    def fill(like: jax.ShapeDtypeStruct) -> jax.Array:
        if not like.shape:
            return jnp.int32(length)
        rows = jax.random.normal(jax.random.key(0), (min(DISTINCT_ENTRIES, like.shape[0]), like.shape[1]), like.dtype)
        return jax.jit(jnp.resize, static_argnums=1)(rows, like.shape)

    return jax.tree.map(fill, outline)
