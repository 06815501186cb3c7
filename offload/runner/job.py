"""Running tokens that are given: for their logits, or to time and check decoding. `engine.py` chooses its own."""

import json
import math
import os
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.checkpoint.shards import save_arrays
from kimi_k3.offload.generation.budget import require_positions
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.paging.traffic import Stats, Timing
from kimi_k3.offload.runner.batch import Chunk, Feed, capacity_for
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.offload.runner.spec import NUMERICS, Variant
from kimi_k3.router import TopK

LOGITS_VERSION = 1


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


class Job:
    """A batch of prompts under one variant. Making one plans its memory, and so refuses what cannot fit."""

    def __init__(self, scheduler: Scheduler, prompts: list[Prompt], variant: Variant, steps: int | None) -> None:
        """`steps` is the most tokens that may follow; None asks for every position's logits instead."""
        self.scheduler, self.variant, self._steps = scheduler, variant, steps
        self.prompts, self._images = [prompt.ids for prompt in prompts], [prompt.images for prompt in prompts]
        config, lengths = scheduler.config, [len(prompt.ids) for prompt in prompts]
        require_positions(config, max(lengths) + (steps or 0))
        self._logit_rows = [length if steps is None else 1 for length in lengths]
        self._capacities = tuple(capacity_for(length + (steps or 0)) for length in lengths)
        row_bytes = footprint.FLOAT * (config.vocabulary + 2 * len(config.moe_layers) * variant.top_k)
        rows, tower = scheduler.settings.chunk_rows, footprint.tower_bytes(config, sum(self._images, ()))
        chunks, results = sum(math.ceil(length / rows) for length in lengths), sum(self._logit_rows) * row_bytes
        on_host = results + tower * bool(scheduler.settings.gpu)
        self.prefill_plan = scheduler.plan(Workload(self._capacities, chunks, rows, variant.top_k, on_host, tower))
        self.decoding_plan = scheduler.plan(Workload(self._capacities, len(prompts), 1, variant.top_k, results))
        self.timing = Timing()
        self.feeds: list[Feed] = []
        self.logits: list[NDArray[np.float32]] = []  # of each prompt, or of its latest token

    def prefill(self) -> None:
        scheduler, dtype, policy = self.scheduler, NUMERICS[self.variant.numerics], TopK(self.variant.top_k)
        scheduler.reset_traffic()
        with self.timing.loading():
            scheduler.arrange(self.prefill_plan)
        start, seen = time.perf_counter(), scheduler.see(list(sum(self._images, ())))
        for index, prompt in enumerate(self.prompts):
            sequence = scheduler.new_sequence(self._capacities[index], dtype, policy)
            self.logits.append(np.empty((self._logit_rows[index], scheduler.config.vocabulary), np.float32))
            vectors = {placed.start: placed.among(seen) for placed in self._images[index]}
            self.feeds.append(Feed(sequence, prompt, self.logits[-1], vectors=vectors))
        if self._steps:
            scheduler.compile_ahead(self.feeds[0].sequence, rows=1)
        scheduler.run(self.feeds)
        self.timing.prefill_seconds = time.perf_counter() - start

    def step(self, tokens: Mapping[int, int], again: bool) -> None:
        """Feed a token to some of the sequences, by index. `logits` then holds their next ones."""
        scheduler = self.scheduler
        if not self.timing.step_seconds:
            with self.timing.loading():
                scheduler.arrange(self.decoding_plan)
        start = time.perf_counter()
        for index, token in tokens.items():
            self.feeds[index] = Feed(self.feeds[index].sequence, np.array([token], np.int32), self.logits[index], True)
        scheduler.run([self.feeds[index] for index in tokens], again)
        self.timing.step_seconds.append(time.perf_counter() - start)


class _Routes(Observer):
    def __init__(self, job: Job) -> None:
        self._job, self._layers = job, job.scheduler.config.moe_layers
        shapes = [(len(self._layers), len(prompt), job.variant.top_k) for prompt in job.prompts]
        self.ids = [np.empty(shape, np.int32) for shape in shapes]
        self.weights = [np.empty(shape, np.float32) for shape in shapes]

    def on_layer(self, layer: int, chunk: Chunk) -> None:
        if chunk.routing is not None:
            index, count = self._job.feeds.index(chunk.feed), len(chunk.ids)
            place = self._layers.index(layer), slice(chunk.start, chunk.start + count)
            ids, weights = np.asarray(chunk.routing.ids)[:count], np.asarray(chunk.routing.weights)[:count]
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
    stats = job.timing.stats(job.scheduler.traffic)
    return [
        Logits(*arrays, variant=job.variant, stats=stats)
        for arrays in zip(job.prompts, job.logits, routes.ids, routes.weights, strict=True)
    ]
