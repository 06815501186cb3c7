"""Every document under every arm, teacher-forced, with one read of the weights for each wave.

A wave is as many whole documents as the budget holds. Activations never spill: reading the model again
costs far less than a full wave's arithmetic. With several devices, each has documents of its own.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kimi_k3.experiments.sweep import streams
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.corpus import Document
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Needs, plan_one_use
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.runner import batch
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.states import ScratchStates

LIBRARY_BYTES = 350_000_000  # orbax, pyarrow and matplotlib at work
RESULT_BYTES = 400  # of a token under an arm, while the tables are made

AfterLayer = Callable[[int, Tables, dict[batch.Chunk, Captures]], None]


class Wave(NamedTuple):
    documents: range
    homes: list[int]  # the rank of the device that each document goes to


def next_wave(sizes: Sequence[int], documents: range, ranks: int, most: int) -> Wave:
    """As many of `documents`, from the first, as fit. Each goes to the device that has the fewest chunks so far."""
    loads, homes = [0] * ranks, list[int]()
    for document in documents:
        home = loads.index(min(loads))
        loads[home] += sizes[document]
        if loads[home] > most:
            break
        homes.append(home)
    return Wave(documents[: len(homes)], homes)


class Sweep:
    """Making one plans its memory, and so refuses what cannot fit."""

    def __init__(self, runner: Runner, documents: list[Document], arms: list[Arm], collectors: list[Collector]) -> None:
        self.runner, self.documents, self.arms, self._collectors = runner, documents, arms, collectors
        sites = frozenset[str]().union(*(collector.sites for collector in collectors))
        self._sites = sites.union(streams.saved_sites(sites))
        self._rows, self._parallel = runner.settings.chunk_rows, runner.settings.parallel
        self._sizes = [math.ceil(len(document.ids) / self._rows) for document in documents]
        self.plan = runner.planner.spend(self.needs(), plan_one_use)

    def needs(self) -> Needs:
        """What the plan counts as one chunk is a chunk's worth of positions under all the arms."""
        config, longest, rows, ranks = self.runner.config, max(self._sizes), self._rows, self._parallel.count
        traced, chunk_bytes, state_bytes = "expert_norms" in self._sites, 0, 0
        scales = [max(1, arm.spec.dtype.itemsize // footprint.FLOAT) for arm in self.arms]
        for arm, scale in zip(self.arms, scales, strict=True):
            chunks, top_k = rows if arm.decoding else 1, arm.spec.top_k * (3 if traced else 1)
            each = scale * footprint.chunk_bytes(config, rows // chunks, top_k, ranks) + footprint.CHUNK_OVERHEAD_BYTES
            chunk_bytes += chunks * each + traced * footprint.FLOAT * rows * config.width
            state_bytes += scale * max(footprint.layer_state_bytes(config, footprint.capacity_for(longest * rows)))
        images = {placed.image: placed for document in self.documents for placed in document.images}
        largest = sorted(images.values(), key=lambda placed: placed.image.tokens(placed.vision))
        cut_through = 2 * len({document.domain for document in self.documents})  # images that reach past a wave
        tower = footprint.tower_bytes(config, largest[-cut_through:])
        devices, total = len(self._parallel.devices), sum(self._sizes)
        needs = self.runner.planner.needs(Workload((), devices * min(total, total // ranks + longest), rows, 1))
        rounding = max(needs.block_bytes) // 2 if any(arm.spec.int8 for arm in self.arms) else 0
        reducing = 6 * 8 * rows * min(HEAD_ROWS, config.vocabulary)
        return replace(
            needs,
            process_bytes=needs.process_bytes + LIBRARY_BYTES,
            state_bytes=devices * state_bytes,
            result_bytes=RESULT_BYTES * len(self.arms) * sum(len(document.ids) for document in self.documents) // 4,
            workspace_bytes=max(scales) * needs.workspace_bytes + rounding + reducing + tower,
            chunk_bytes=chunk_bytes + footprint.FLOAT * rows * 3 * config.width * bool(images),
            least_chunks=devices * longest,
            saved=True,
        )

    def wave(self, documents: range) -> Wave:
        most = self.plan.chunks_per_pass // len(self._parallel.devices)
        return next_wave(self._sizes, documents, self._parallel.count, most)

    def run_wave(self, wave: Wave, after_layer: AfterLayer, layer: int = 0, saved: Iterable[Any] = ()) -> Tables:
        """Returns the tables of the logits. From a later `layer`, `saved` has the activations that enter it."""
        places = self._places(wave, with_images=not layer)
        states = ScratchStates(self.runner.config, {chunk.sequence: len(p.targets) for chunk, p in places.items()})
        with self.runner.working():
            config, arrays = self.runner.config, iter(saved)
            resume = (layer, [streams.restore(config, chunk, layer, arrays) for chunk in places]) if layer else None
        with self.runner.run("Sweeping", list(places), states, data_parallel=True, resume=resume) as run:
            for layer, captured in run.layers():
                after_layer(layer, self._tabulate(layer, places, captured), captured)
            for chunk, first_token, logits in run.logits():
                for collector in self._collectors:
                    collector.add_logits(places[chunk], first_token, logits)
        return dict(ChainMap(*(collector.tabulate_logits() for collector in self._collectors)))

    def _tabulate(self, layer: int, places: dict[batch.Chunk, Place], captured: dict[batch.Chunk, Captures]) -> Tables:
        placed = {places[chunk]: values for chunk, values in captured.items()}
        return dict(ChainMap(*(collector.tabulate_layer(layer, placed) for collector in self._collectors)))

    def _places(self, wave: Wave, with_images: bool) -> dict[batch.Chunk, Place]:
        """By document, position and arm, so that few states are alive at once and the baseline's chunks come first."""
        places, devices = {}, dict(zip(self._parallel.ranks, self._parallel.placements, strict=True))
        own = {number: devices[home] for number, home in zip(*wave, strict=True) if home in devices}
        vectors = self.runner.encode_images([p for number in own for p in self.documents[number].images if with_images])
        for number, device in own.items():
            document, chunks = self.documents[number], list[tuple[batch.Chunk, int]]()
            images, targets = {p.start: p.vectors(vectors) for p in document.images if with_images}, document.targets
            for index, arm in enumerate(self.arms):
                sequence, rows = batch.Sequence(arm.spec, device), 1 if arm.decoding else self._rows
                cut = batch.cut(sequence, document.ids, 0, rows, capture=self._sites, images=images)
                chunks += ((chunk, index) for chunk in cut)
            for chunk, index in sorted(chunks, key=lambda item: item[0].position // self._rows):
                if index == 0:
                    baseline = chunk
                chunk = replace(chunk, routes_from=baseline) if self.arms[index].replays else chunk
                places[chunk] = Place(chunk, number, index, targets)
        return places
