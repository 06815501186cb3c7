"""Dividing documents and arms into waves that fit the memory: functions of sizes, which need no weights.

A wave is as many whole documents as the budget holds. Activations never spill: reading the model again costs far less
than a full wave's arithmetic. A document that does not fit under all the arms runs under a few at a time.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.offload.checkpoint.index import HEAD_ROWS, WeightIndex
from kimi_k3.offload.machine.packing import chunk_lengths
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand, pass_demand, transit_bytes
from kimi_k3.offload.memory.fit import fit, require_fit
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.memory.plan import Plan, plan_one_use
from kimi_k3.offload.memory.waves import waves
from kimi_k3.offload.runner.demands import arrays_demand, changing_bytes
from kimi_k3.offload.runner.selection import edit_bytes
from kimi_k3.offload.runner.spec import RunSpec

LIBRARY_BYTES = 350_000_000  # tensorstore, pyarrow and matplotlib at work
RESULT_BYTES = 200  # of a token, while an arm's figures are made
SHORT_CHUNK = 32  # the tokens that share a chunk's overhead
ROWS_FOR_A_READ = 128  # that a GPU takes as long to attend as a fast disk takes for an expert

Pending = NDArray[np.bool_]  # [arms, documents]


class SweepWave(NamedTuple):
    documents: range
    arms: tuple[int, ...]  # whose results it gives
    homes: list[int]  # the rank of the device that each document goes to

    @property
    def running(self) -> tuple[int, ...]:
        return with_baseline(self.arms)


def with_baseline(arms: Sequence[int]) -> tuple[int, ...]:
    """It runs in every wave, since the others are compared with it."""
    return tuple(dict.fromkeys((0, *arms)))


def find_homes(sizes: Sequence[int], ranks: int) -> list[int]:
    """For documents of so many chunks. Each goes to the device that has the fewest chunks so far."""
    loads = [0] * ranks
    homes = []
    for size in sizes:
        home = loads.index(min(loads))
        loads[home] += size
        homes.append(home)
    return homes


class Waves:
    """Making one refuses a corpus whose longest document does not fit under the baseline and one other arm."""

    def __init__(
        self,
        index: WeightIndex,
        machine: Machine,
        standing: Demand,
        documents: list[Document],
        arms: list[Arm],
        collectors: list[Collector],
    ) -> None:
        """`standing` is the demand of the weights, and of whatever else the process holds."""
        self.machine = machine
        self._index = index
        self._arms = arms
        self._collectors = collectors
        self._lengths = [len(document.ids) for document in documents]
        self._sizes = [math.ceil(length / machine.chunk_rows) for length in self._lengths]
        self._longest = max(self._lengths)
        self._packings = {machine.packing(arm.spec.backend) for arm in arms}
        self._tower_bytes = _tower_bytes(index, documents)
        self._arm_demands = list(map(self._arm_demand, arms))
        self._standing = (
            standing
            + arrays_demand([arm.spec for arm in arms])
            + Demand(
                host_bytes=LIBRARY_BYTES,
                result_bytes=RESULT_BYTES * sum(len(document.ids) for document in documents),
                state_bytes=machine.devices * self._turn_bytes(),
                saved=True,
            )
        )
        # A large corpus asks for the same few demands again and again.
        self._by_arms: dict[tuple[int, ...], Demand] = {}
        self._by_load: dict[tuple[tuple[int, ...], int], Demand] = {}
        self._require_longest_fits()

    def on(self, machine: Machine) -> Self:
        """The same work on a machine that differs only in its memory."""
        other = copy.copy(self)
        other.machine = machine
        return other

    def demand(self, arms: tuple[int, ...], documents: range) -> Demand:
        """Of those documents in one pass, under those arms and the baseline."""
        by_rank: list[list[int]] = [[] for _ in range(self.machine.ranks)]
        for number, home in zip(documents, self._homes(documents), strict=True):
            by_rank[home].append(self._lengths[number])
        return self._demand_of_load(arms, max(map(self._rows_for, by_rank)))

    def whole(self) -> SweepWave:
        """Everything at once, for a benchmark."""
        return self._wave(range(len(self._sizes)), tuple(range(len(self._arms))))

    def plan_of(self, wave: SweepWave) -> Plan:
        return require_fit(self.demand(wave.arms, wave.documents), self.machine, plan_one_use)

    def fitting(self, documents: range, arms: tuple[int, ...]) -> SweepWave:
        """As many of the documents as fit under those arms: perhaps none."""
        fitting = self._as_many_as_fit(documents, arms) if self._fits(arms, documents[:1]) else documents[:0]
        return self._wave(fitting, arms)

    def cover(self, pending: Pending) -> Iterator[SweepWave]:
        pending = pending.copy()
        arms_left = pending.sum(axis=0)  # of each document
        for first in range(len(arms_left)):
            while arms_left[first]:
                arms = self._few_enough(tuple(np.flatnonzero(pending[:, first]).tolist()), first)
                documents = self._as_many_as_fit(range(first, len(arms_left)), arms)
                owed = pending[arms, first : documents.stop].all(axis=0)
                stop = documents.stop if owed.all() else first + int(owed.argmin())
                pending[arms, first:stop] = False
                arms_left[first:stop] -= len(arms)
                yield self._wave(range(first, stop), arms)

    def _wave(self, documents: range, arms: tuple[int, ...]) -> SweepWave:
        return SweepWave(documents, arms, self._homes(documents))

    def _homes(self, documents: range) -> list[int]:
        if self.machine.ranks == 1:
            return [0] * len(documents)
        return find_homes(self._sizes[documents.start : documents.stop], self.machine.ranks)

    def _rows_for(self, lengths: list[int]) -> int:
        """That documents take under one arm."""
        chunks = [tokens for length in lengths for tokens in chunk_lengths(length, self.machine.chunk_rows)]
        return max(packing.rows_for(chunks) for packing in self._packings)

    def _turn_bytes(self) -> int:
        """A document of one chunk needs no state, unless it shares its group with a longer one."""
        if max(self._sizes) == 1 and not any(arm.decoding for arm in self._arms):
            return 0
        scale = max(_scale(arm.spec) for arm in self._arms)
        capacity, sequences = footprint.capacity_for(self._longest), len(self._lengths) * len(self._arms)
        return scale * footprint.turn_bytes(self._index.config, capacity, sequences)

    def _fits(self, arms: tuple[int, ...], documents: range) -> bool:
        return fit(self.demand(arms, documents), self.machine, plan_one_use) is not None

    def _as_many_as_fit(self, documents: range, arms: tuple[int, ...]) -> range:
        """Refuses a first document that does not fit."""
        return next(waves(documents, partial(self.demand, arms), self.machine, plan_one_use)).items

    def _few_enough(self, arms: tuple[int, ...], document: int) -> tuple[int, ...]:
        """The first of as few equal sets of the arms as fit, or else one arm. The baseline is not counted."""
        baselines = int(arms[0] == 0)
        others = len(arms) - baselines
        tried = None
        for sets in range(1, others):
            some = arms[: baselines + math.ceil(others / sets)]
            if some != tried and self._fits(some, range(document, document + 1)):
                return some
            tried = some
        return arms[: baselines + 1]

    def _require_longest_fits(self) -> None:
        """Of the arms that ask the same, one stands for all."""
        kinds = {}
        for number, arm in enumerate(self._arms):
            kinds[self._arm_demands[number], arm.spec.changes] = number
        for number in sorted(kinds.values()):
            require_fit(self._demand_of_load((number,), self._rows_for([self._longest])), self.machine, plan_one_use)

    def _demand_of_load(self, arms: tuple[int, ...], load: int) -> Demand:
        """`load` is the most rows that a device has under one arm."""
        if arms not in self._by_arms:
            self._by_arms[arms] = self._demand_of_arms(with_baseline(arms))
        if (arms, load) not in self._by_load:
            rows = self.machine.devices * load
            reads_early = self.machine.runs_ahead and self.machine.ranks == 1
            early = rows * len(with_baseline(arms)) // ROWS_FOR_A_READ if reads_early else 0
            self._by_load[arms, load] = replace(self._by_arms[arms], rows=rows, least_rows=rows, early_copies=early)
        return self._by_load[arms, load]

    def _demand_of_arms(self, arms: tuple[int, ...]) -> Demand:
        """What the plan counts as one row is a position under all those arms."""
        config, machine = self._index.config, self.machine
        specs = [self._arms[number].spec for number in arms]
        of_each_arm = [self._arm_demands[number] for number in arms]
        logits = min(HEAD_ROWS, config.vocabulary)
        baseline_logits = logits if len(arms) > 1 else 0
        image_vectors = 3 * config.width if self._tower_bytes else 0
        stage_bytes = max(map(_scale, specs)) * pass_demand(self._index, machine, 1).workspace_bytes
        reducing_bytes = 6 * 8 * machine.chunk_rows * logits
        shared = Demand(
            workspace_bytes=stage_bytes + reducing_bytes + self._tower_bytes + changing_bytes(self._index, specs),
            row_bytes=footprint.FLOAT * (baseline_logits + image_vectors),
            transit_bytes=transit_bytes(machine, max(demand.stream_bytes for demand in of_each_arm)),
        )
        return sum(of_each_arm, self._standing + shared)

    def _arm_demand(self, arm: Arm) -> Demand:
        """For one position, and for its state."""
        config, machine, spec = self._index.config, self.machine, arm.spec
        scale = _scale(spec)
        itemsize = min(footprint.FLOAT, spec.dtype.itemsize) if machine.runs_ahead else footprint.FLOAT
        is_traced = any("expert_norms" in collector.sites for collector in self._collectors)
        top_k = spec.top_k * (3 if is_traced else 1)
        of_row = footprint.token_bytes if arm.decoding else footprint.row_bytes
        row_bytes = scale * of_row(config, top_k, machine.ranks, itemsize)
        row_bytes += footprint.CHUNK_OVERHEAD_BYTES // (1 if arm.decoding else SHORT_CHUNK)
        row_bytes += edit_bytes(config, spec) + sum(collector.row_bytes for collector in self._collectors)
        row_bytes += is_traced * footprint.FLOAT * config.width + RESULT_BYTES
        state_bytes = footprint.layer_state_bytes(config, footprint.capacity_for(self._longest))
        stream_can_wait = machine.can_offload and not arm.decoding
        return Demand(
            row_bytes=row_bytes,
            stream_bytes=scale * footprint.stream_bytes(config, 1, itemsize) if stream_can_wait else 0,
            state_bytes=machine.devices * scale * state_bytes,
        )


def _tower_bytes(index: WeightIndex, documents: list[Document]) -> int:
    images = {placed.image: placed for document in documents for placed in document.images}
    by_size = sorted(images.values(), key=lambda placed: placed.image.tokens(placed.vision))
    cut_through = 2 * len({document.domain for document in documents})  # images that reach past a wave
    return footprint.tower_bytes(index.config, by_size[-cut_through:])


def _scale(spec: RunSpec) -> int:
    return max(1, spec.dtype.itemsize // footprint.FLOAT)
