"""Dividing documents and arms into waves that fit the memory: functions of sizes, which need no weights.

A wave is as many whole documents as the budget holds. Activations never spill: reading the model again costs far less
than a full wave's arithmetic. A document that does not fit under all the arms runs under a few at a time.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.mixers import MIXERS
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Needs, Plan, plan_one_use
from kimi_k3.offload.memory.planner import Planner, Workload
from kimi_k3.offload.runner.selection import edit_bytes
from kimi_k3.offload.runner.spec import RunSpec

LIBRARY_BYTES = 350_000_000  # tensorstore, pyarrow and matplotlib at work
RESULT_BYTES = 200  # of a token, while an arm's figures are made

Pending = NDArray[np.bool_]  # [arms, documents]


class Wave(NamedTuple):
    documents: range
    arms: tuple[int, ...]  # whose results it gives
    homes: list[int]  # the rank of the device that each document goes to

    @property
    def running(self) -> tuple[int, ...]:
        return with_baseline(self.arms)


def with_baseline(arms: Sequence[int]) -> tuple[int, ...]:
    """It runs in every wave, since the others are compared with it."""
    return tuple(dict.fromkeys((0, *arms)))


def find_homes(sizes: Sequence[int], documents: range, ranks: int, most: int) -> list[int]:
    """For as many of `documents`, from the first, as fit. Each goes to the device that has the fewest chunks so far."""
    loads, homes = [0] * ranks, list[int]()
    for document in documents:
        home = loads.index(min(loads))
        loads[home] += sizes[document]
        if loads[home] > most:
            break
        homes.append(home)
    return homes


def rounding_bytes(planner: Planner, specs: Sequence[RunSpec]) -> int:
    """The copies of a block that are rounded in memory. A simulated one is float32, and made from two more."""
    index, formats = planner.index, {name for spec in specs for name in spec.formats}
    largest = max(block.capacity for block in index.backbone)
    simulated, most = {own for spec in specs for own in spec.simulated}, 0
    for number, block in enumerate(index.backbone if simulated else ()):
        layer = index.layer_of(number)
        is_attention = number % 2 == 0 and layer < index.config.layers
        here = [own for own in simulated if layer in own.layers and (own.kind in MIXERS) == is_attention]
        count = len({own.format for own in here if own.kind != "experts"})
        held = (count + 1.5) * block.count_weights() if count else 0
        held += 4 * index.expert(layer, 0).count_weights() if any(own.kind == "experts" for own in here) else 0
        most = max(most, int(footprint.FLOAT * held))
    return len(formats) * (largest // 2) + most  # any format may fall back on int8


class Waves:
    """Making one refuses a corpus whose longest document does not fit under the baseline and one other arm."""

    def __init__(
        self, planner: Planner, documents: list[Document], arms: list[Arm], collectors: list[Collector]
    ) -> None:
        self._planner, self._arms, self._collectors, self._config = planner, arms, collectors, planner.index.config
        self._rows, self._parallel = planner.settings.chunk_rows, planner.settings.parallel
        self._sizes = [math.ceil(len(document.ids) / self._rows) for document in documents]
        self._longest, self._tokens = max(self._sizes), sum(len(document.ids) for document in documents)
        images = {placed.image: placed for document in documents for placed in document.images}
        largest = sorted(images.values(), key=lambda placed: placed.image.tokens(placed.vision))
        cut_through = 2 * len({document.domain for document in documents})  # images that reach past a wave
        self._tower_bytes = footprint.tower_bytes(self._config, largest[-cut_through:]) if images else 0
        self._total, self._costs = sum(self._sizes), list(map(self._arm_bytes, arms))
        self.plan = functools.cache(self._plan)
        kinds = {(self._costs[n], bool(arm.spec.simulated), arm.spec.rounded): n for n, arm in enumerate(arms)}
        for number in {*kinds.values(), *(n for n, arm in enumerate(arms) if arm.spec.simulated)}:
            self.plan(with_baseline([number]), self._longest)

    def needs(self, arms: Sequence[int], longest: int = 1, whole: bool = False) -> Needs:
        """What the plan counts as one chunk is a chunk's worth of positions under all those arms."""
        config, rows, ranks, devices = self._config, self._rows, self._parallel.count, len(self._parallel.devices)
        specs = [self._arms[n].spec for n in arms]
        chunk_bytes, state_bytes = (sum(self._costs[n][kind] for n in arms) for kind in (0, 1))
        chunks = devices * min(self._total, self._total // ranks + self._longest)
        needs = self._planner.needs(Workload((), chunks, rows, 1))
        logits = rows * min(HEAD_ROWS, config.vocabulary)
        chunk_bytes += footprint.FLOAT * (logits * (len(arms) > 1) + rows * 3 * config.width * bool(self._tower_bytes))
        workspace_bytes = max(map(_scale, specs)) * needs.workspace_bytes + 6 * 8 * logits + self._tower_bytes
        prompts = [self._arms[n].spec for n in arms if not self._arms[n].decoding and needs.stream_bytes]
        streams = [_scale(spec) * footprint.stream_bytes(config, rows, self._itemsize(spec)) for spec in prompts]
        return replace(
            needs,
            stream_bytes=sum(streams),
            transit_bytes=(footprint.LEAVING_GROUPS + 2) * max(streams, default=0),
            process_bytes=needs.process_bytes + LIBRARY_BYTES + sum(arm.spec.edits.nbytes for arm in self._arms),
            state_bytes=devices * state_bytes,
            result_bytes=RESULT_BYTES * self._tokens,
            workspace_bytes=workspace_bytes + rounding_bytes(self._planner, specs),
            chunk_bytes=chunk_bytes,
            least_chunks=chunks if whole else devices * longest,
            saved=True,
        )

    def whole(self) -> Wave:
        """Everything at once, for a benchmark."""
        documents = range(len(self._sizes))
        return Wave(
            documents,
            tuple(range(len(self._arms))),
            find_homes(self._sizes, documents, self._parallel.count, self._total),
        )

    def plan_of(self, wave: Wave) -> Plan:
        return self.plan(wave.running, self._sizes[wave.documents.start])

    def fitting(self, documents: range, arms: tuple[int, ...]) -> Wave:
        """As many of the documents as fit under those arms: perhaps none."""
        try:
            plan = self.plan(with_baseline(arms), self._sizes[documents.start])
        except K3Error:
            return Wave(documents[:0], arms, [])
        most = plan.chunks_per_pass // len(self._parallel.devices)
        homes = find_homes(self._sizes, documents, self._parallel.count, most)
        return Wave(documents[: len(homes)], arms, homes)

    def cover(self, pending: Pending) -> Iterator[Wave]:
        pending = pending.copy()
        for first in range(pending.shape[1]):
            while arms := tuple(np.flatnonzero(pending[:, first]).tolist()):
                wave = self._few_enough(range(first, pending.shape[1]), arms)
                owed = pending[wave.arms, first : wave.documents.stop].all(axis=0)
                count = int(np.append(owed, False).argmin())
                pending[wave.arms, first : first + count] = False
                yield Wave(wave.documents[:count], wave.arms, wave.homes[:count])

    def _few_enough(self, documents: range, arms: tuple[int, ...]) -> Wave:
        """The first of as few equal sets of the arms as fit. The baseline is not one of their number."""
        others = len(arms) - (arms[0] == 0)
        for count in dict.fromkeys(math.ceil(others / sets) for sets in range(1, max(1, others) + 1)):
            if (wave := self.fitting(documents, arms[: count + (arms[0] == 0)])).homes:
                return wave
        self.plan(with_baseline(arms[:2]), self._sizes[documents.start])
        raise K3Error(f"Document {documents.start} does not fit. Raise --memory, or for a text lower --seq_len.")

    def _plan(self, arms: tuple[int, ...], longest: int) -> Plan:
        return self._planner.spend(self.needs(arms, longest), plan_one_use)

    def _arm_bytes(self, arm: Arm) -> tuple[int, int]:
        """For a chunk's worth of positions, and for its state."""
        config, rows, spec = self._config, self._rows, arm.spec
        traced, chunks = any("expert_norms" in own.sites for own in self._collectors), rows if arm.decoding else 1
        top_k, itemsize = spec.top_k * (3 if traced else 1), self._itemsize(spec)
        each = _scale(spec) * footprint.chunk_bytes(config, rows // chunks, top_k, self._parallel.count, itemsize)
        row_bytes = edit_bytes(config, spec) + sum(own.row_bytes for own in self._collectors)
        row_bytes += traced * footprint.FLOAT * config.width + RESULT_BYTES
        state_bytes = footprint.layer_state_bytes(config, footprint.capacity_for(self._longest * rows))
        return chunks * (each + footprint.CHUNK_OVERHEAD_BYTES) + rows * row_bytes, _scale(spec) * state_bytes

    def _itemsize(self, spec: RunSpec) -> int:
        return min(footprint.FLOAT, spec.dtype.itemsize) if self._planner.settings.runs_ahead else footprint.FLOAT


def _scale(spec: RunSpec) -> int:
    return max(1, spec.dtype.itemsize // footprint.FLOAT)
