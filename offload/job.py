"""The two jobs that are given to the scheduler: the logits of prompts, and decoding."""

import json
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.batch import Feed, Tile, capacity_for
from kimi_k3.offload.devices import with_float64
from kimi_k3.offload.machine import peak_resident_bytes
from kimi_k3.offload.observer import Observer
from kimi_k3.offload.plan import Plan
from kimi_k3.offload.scheduler import Scheduler, Workload
from kimi_k3.offload.shards import save_arrays
from kimi_k3.offload.stats import Stats
from kimi_k3.offload.variant import NUMERICS, Variant
from kimi_k3.router import Policy, TopK
from kimi_k3.sampling import sample

LOGITS_VERSION = 1
LOGIT_BYTES = 4


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]  # the new ones, with the stop token if one came
    text: str | None  # None if the checkpoint has no tokenizer
    finish_reason: str  # "stop" or "length"
    variant: Variant
    stats: Stats


@dataclass(frozen=True)
class Logits:
    input_ids: NDArray[np.int32]
    logits: NDArray[np.float32]  # [tokens, vocabulary]
    expert_ids: NDArray[np.int32]  # [MoE layers, tokens, k], ascending within a token
    expert_weights: NDArray[np.float32]  # likewise
    variant: Variant
    stats: Stats

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays as safetensors, with the variant in the metadata."""
        arrays = {name: getattr(self, name) for name in ("logits", "expert_ids", "expert_weights", "input_ids")}
        metadata = {
            "format": "kimi-k3-logits",
            "version": str(LOGITS_VERSION),
            "variant": json.dumps(asdict(self.variant)),
        }
        save_arrays(Path(path), arrays, metadata)


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise K3Error(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise K3Error(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.seed < 2**32:
            raise K3Error(f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")

    def choose(self, logits: NDArray[np.float32], position: int, device: Any) -> int:
        with jax.default_device(with_float64(device)):
            return int(_draw(logits, np.uint32(self.seed), position, self.temperature, self.top_p))


def _sample_at(logits: jax.Array, seed: jax.Array, position: int, temperature: float, top_p: float) -> jax.Array:
    """The key depends on the seed and the position alone, and so not on the batch."""
    return sample(logits, jax.random.fold_in(jax.random.key(seed), position), temperature, top_p)


_draw = jax.jit(_sample_at, static_argnames=("temperature", "top_p"))


class Job:
    """A batch of prompts under one variant. Making one plans its memory, and so refuses what cannot fit."""

    def __init__(
        self, scheduler: Scheduler, prompts: list[NDArray[np.int32]], variant: Variant, steps: int | None
    ) -> None:
        """`steps` is the most decoding steps that may follow; None asks for every position's logits instead."""
        self.scheduler, self.prompts, self.variant, self._steps = scheduler, prompts, variant, steps
        config = scheduler.config
        longest = max(map(len, prompts)) + (steps or 0)
        if longest > config.max_positions:
            raise K3Error(f"{longest:,} positions are needed, and the model's limit is {config.max_positions:,}.")
        self._logit_rows = [len(prompt) if steps is None else 1 for prompt in prompts]
        self._capacities = tuple(capacity_for(len(prompt) + (steps or 0)) for prompt in prompts)
        row_bytes = LOGIT_BYTES * (config.vocabulary + 2 * len(config.moe_layers) * variant.top_k)
        rows = scheduler.settings.tile_rows
        tiles = sum(math.ceil(len(prompt) / rows) for prompt in prompts)
        work = Workload(self._capacities, tiles, rows, variant.top_k, sum(self._logit_rows) * row_bytes)
        self.prefill_plan = scheduler.plan(work)
        self.decoding_plan = scheduler.plan(replace(work, tiles=len(prompts), tile_rows=1))
        self.load_seconds = self.prefill_seconds = 0.0
        self.step_seconds: list[float] = []
        self.feeds: list[Feed] = []
        self.logits: list[NDArray[np.float32]] = []  # of each prompt, or of its latest token
        self.policies: list[Policy] = [TopK(variant.top_k)] * len(prompts)
        self.traced = False

    def prefill(self) -> None:
        scheduler, dtype = self.scheduler, NUMERICS[self.variant.numerics]
        scheduler.reset_traffic()
        self._arrange(self.prefill_plan)
        start = time.perf_counter()
        for index, prompt in enumerate(self.prompts):
            sequence = scheduler.new_sequence(self._capacities[index], dtype, self.policies[index], self.traced)
            self.logits.append(np.empty((self._logit_rows[index], scheduler.config.vocabulary), np.float32))
            self.feeds.append(Feed(sequence, prompt, self.logits[-1]))
        if self._steps:
            scheduler.compile_ahead(self.feeds[0].sequence, rows=1)
        scheduler.run(self.feeds)
        self.prefill_seconds = time.perf_counter() - start

    def step(self, tokens: dict[int, int], again: bool) -> None:
        """Feed a token to some of the sequences, by index. `logits` then holds their next ones."""
        if not self.step_seconds:
            self._arrange(self.decoding_plan)
        start = time.perf_counter()
        for index, token in tokens.items():
            self.feeds[index] = replace(self.feeds[index], ids=np.array([token], np.int32), decoding=True)
        self.scheduler.run([self.feeds[index] for index in tokens], again)
        self.step_seconds.append(time.perf_counter() - start)

    def _arrange(self, plan: Plan) -> None:
        start = time.perf_counter()
        self.scheduler.arrange(plan)
        self.load_seconds += time.perf_counter() - start

    def stats(self) -> Stats:
        steps, traffic = self.step_seconds[1:] or self.step_seconds, self.scheduler.traffic
        return Stats(
            **asdict(traffic),
            load_seconds=self.load_seconds,
            prefill_seconds=self.prefill_seconds,
            seconds_per_token=statistics.median(steps) if steps else None,
            disk_bytes=traffic.total_bytes,
            peak_rss_bytes=peak_resident_bytes(),
        )


def decode(
    job: Job, max_tokens: int, sampling: Sampling, stop_ids: frozenset[int], on_token: Callable[[int, int], None]
) -> list[list[int]]:
    """Each prompt's new tokens. A sequence leaves the batch when it stops."""
    outputs: list[list[int]] = [[] for _ in job.prompts]
    active = list(range(len(outputs)))
    job.prefill()
    try:
        for count in range(1, max_tokens + 1):
            for index in active:
                position = job.feeds[index].sequence.length
                outputs[index].append(sampling.choose(job.logits[index][0], position, job.scheduler.settings.device))
                on_token(index, outputs[index][-1])
            active = [index for index in active if outputs[index][-1] not in stop_ids]
            if not active or count == max_tokens:
                break
            job.step({index: outputs[index][-1] for index in active}, again=count + 1 < max_tokens)
    finally:
        job.scheduler.stop()
    return outputs


class _Routes(Observer):
    def __init__(self, job: Job) -> None:
        self._job, self._layers = job, job.scheduler.config.moe_layers
        shapes = [(len(self._layers), len(prompt), job.variant.top_k) for prompt in job.prompts]
        self.ids = [np.empty(shape, np.int32) for shape in shapes]
        self.weights = [np.empty(shape, np.float32) for shape in shapes]

    def on_layer(self, layer: int, tile: Tile) -> None:
        if tile.routing is not None:
            index, count = self._job.feeds.index(tile.feed), len(tile.ids)
            place = self._layers.index(layer), slice(tile.start, tile.start + count)
            ids, weights = np.asarray(tile.routing.ids)[:count], np.asarray(tile.routing.weights)[:count]
            order = ids.argsort(axis=-1)
            self.ids[index][place] = np.take_along_axis(ids, order, axis=-1)
            self.weights[index][place] = np.take_along_axis(weights, order, axis=-1)


def score(job: Job) -> list[Logits]:
    """The logits and the routes at every position of each prompt."""
    job.scheduler.observers.append(routes := _Routes(job))
    try:
        job.prefill()
    finally:
        job.scheduler.observers.remove(routes)
    stats = job.stats()
    return [
        Logits(*arrays, variant=job.variant, stats=stats)
        for arrays in zip(job.prompts, job.logits, routes.ids, routes.weights, strict=True)
    ]
