"""One layer of each kind at full width, on a long context: K3's KDA and MLA, and K3.1's sparse attention."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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

MIXERS = ("kda", "mla", "dsa")
FEWEST_STEPS, MOST_STEPS, MOST_PROMPTS = 4, 200, 30
SECONDS = 20.0
DISTINCT_ENTRIES = 16_381  # of a cache. So the kept ones are scattered, as a real choice may be
SMALL = 128  # the vocabulary and the feed-forward half, so that nearly all the time is attention's

Timed = Callable[[], float]  # does some work, and returns its seconds


@dataclass(frozen=True)
class LayerFigures:
    prompt_seconds: float
    step_seconds: float
    state_bytes: int
    peak_rss_bytes: int  # once its state is made, beside those of the layers before it
    peak_device_bytes: int | None


@dataclass(frozen=True)
class ContextBenchmark:
    hardware: dict[str, Any]
    positions: int
    prompt_tokens: int
    layers: dict[str, LayerFigures]


def bench_context(positions: int, prompt_tokens: int, *, backbone: str = "int8", **options: Any) -> ContextBenchmark:
    """Time a prompt, and a decoding step over a cache of random entries, each after a run that compiles.

    The layers are open together and take turns, so that a noisy machine slows them alike.
    """
    least = FEWEST_STEPS + 2
    if not (positions >= least and prompt_tokens >= 1 and max(positions, prompt_tokens) <= K3.max_positions):
        raise K3Error(f"A context has {least} to {K3.max_positions:,} positions, and a prompt 1 to as many tokens.")
    most_steps = max(FEWEST_STEPS, min(MOST_STEPS, positions // 10))  # so that all are near the end of the context
    with ExitStack() as stack:
        runtimes = [stack.enter_context(_one_layer(mixer, backbone, options)) for mixer in MIXERS]
        prompts = [_warm_prompt(runtime, prompt_tokens) for runtime in runtimes]
        prompt_seconds = _medians_in_turns(prompts, 1, MOST_PROMPTS)
        steps, sizes = [], []
        for runtime in runtimes:
            steps.append(stack.enter_context(_warm_step(runtime, positions, most_steps)))
            state_bytes = sum(array.nbytes for array in jax.tree.leaves(runtime.engine.running[0].state.layers))
            sizes.append((state_bytes, *runtime.settings.peak_bytes()))
        step_seconds = _medians_in_turns(steps, FEWEST_STEPS, most_steps)
    figures = zip(MIXERS, prompt_seconds, step_seconds, sizes, strict=True)
    layers = {mixer.upper(): LayerFigures(prompt, step, *size) for mixer, prompt, step, size in figures}
    return ContextBenchmark(hardware(runtimes[0].settings.device), positions, prompt_tokens, layers)


@contextmanager
def _one_layer(mixer: str, backbone: str, options: dict[str, Any]) -> Iterator[Runtime]:
    whole = K3 if mixer in K3.mixers else K31
    config = replace(whole, layers=1, mixers=(mixer,), moe_layers=(), dense_inner_size=SMALL, vocabulary=SMALL)
    pool = Pool(config, backbone)
    with load(pool.checkpoint, backbone=backbone, progress=False, **options) as model, pool.filled(home()):
        yield model.runtime


def _medians_in_turns(works: list[Timed], fewest: int, most: int) -> list[float]:
    """Between those numbers of turns, it goes on for SECONDS."""
    turns: list[list[float]] = []
    while len(turns) < most and (len(turns) < fewest or sum(map(sum, turns)) < SECONDS):
        turns.append([work() for work in works])
    return [statistics.median(seconds) for seconds in zip(*turns, strict=True)]


def _warm_prompt(runtime: Runtime, length: int) -> Timed:
    """A shorter prompt would have groups of other sizes, and so would compile other programs."""
    rng = np.random.default_rng(0)

    def read_one() -> float:
        prompt = Prompt(rng.integers(SMALL, size=length, dtype=np.int32))
        return runtime.run([Request(prompt, runtime.spec, 1)]).prefill_seconds

    read_one()
    return read_one


@contextmanager
def _warm_step(runtime: Runtime, positions: int, steps_left: int) -> Iterator[Timed]:
    request = Request(Prompt(np.zeros(1, np.int32)), runtime.spec, positions, headroom=positions)
    with runtime.submitted([request]) as step:
        step()
        layers = runtime.engine.running[0].state.layers
        if layers[0].capacity is not None:
            outline = jax.eval_shape(lambda state: state, layers.pop())
            with runtime.runner.working():
                layers.append(_filled(outline, positions - steps_left - 1))

        def take_one() -> float:
            step()
            return runtime.engine.timing.step_seconds[-1]

        step()
        yield take_one


def _filled(outline: State, length: int) -> State:
    """Caches of that length, with random entries."""

    def fill(like: jax.ShapeDtypeStruct) -> jax.Array:
        if not like.shape:
            return jnp.int32(length)
        rows = jax.random.normal(jax.random.key(0), (min(DISTINCT_ENTRIES, like.shape[0]), like.shape[1]), like.dtype)
        return jax.jit(jnp.resize, static_argnums=1)(rows, like.shape)

    return jax.tree.map(fill, outline)
