"""Every document under every arm, teacher-forced, with one read of the weights for each wave.

A wave is as many whole documents as the budget holds. Activations never spill: reading the model again
costs far less than a full wave's arithmetic. With several devices, each has documents of its own.
"""

import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.compat import allow_float64
from kimi_k3.experiments.sweep import streams
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.corpus import Document
from kimi_k3.experiments.sweep.outbox import Outbox
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.waves import Wave, next_wave
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Needs, plan_one_use
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.memory.tiers import plan_tiers
from kimi_k3.offload.runner.batch import Chunk, Feed, Sequence, capacity_for, cut
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.scheduler import Scheduler

SAVE_SECONDS = 600
LIBRARY_BYTES = 350_000_000  # orbax, pyarrow and matplotlib at work
CHUNK_OVERHEAD_BYTES = 30_000  # the Python and XLA objects of a chunk
LAST = 9999  # as a layer's number: after them all
RESULT_BYTES = 400  # of a token under an arm, while the tables are made


@dataclass(frozen=True, eq=False)
class Place:
    document: int
    arm: int
    targets: NDArray[np.int32]


class Collector(Observer):
    """Turns what it sees into tables. Between layers it must hold nothing that is not in the outbox."""

    traced = False
    outbox: Outbox
    places: dict[Chunk, Place]

    def finish_wave(self) -> None:
        """The wave's logits have all been seen."""


class Sweep(Observer):
    """Making one plans the waves, and so refuses what cannot fit."""

    def __init__(
        self, scheduler: Scheduler, documents: list[Document], arms: list[Arm], collectors: list[Collector]
    ) -> None:
        self.scheduler, self.documents, self.arms, self.collectors = scheduler, documents, arms, collectors
        self.descriptions = [arm.describe(scheduler.config) for arm in arms]
        self._traced = any(collector.traced for collector in collectors)
        self._rows, self._shares = scheduler.settings.chunk_rows, scheduler.settings.shares
        self._spans = [math.ceil(len(document.ids) / self._rows) for document in documents]
        self.plan = plan_tiers(self.needs(), scheduler.settings, plan_one_use)
        self.progress: dict[str, Any] = {"first": 0, "stop": 0, "layer": 0, "waves": 0, "disk_bytes": 0, "seconds": 0.0}

    def needs(self) -> Needs:
        """The plan's chunk is a chunk's worth of positions under all arms."""
        scheduler, config, longest, rows = self.scheduler, self.scheduler.config, max(self._spans), self._rows
        span = state = 0
        for arm, description in zip(self.arms, self.descriptions, strict=True):
            scale = max(1, arm.dtype.itemsize // footprint.FLOAT)
            chunks, top_k = rows if arm.decoding else 1, description["top_k"] * (3 if self._traced else 1)
            span += chunks * (
                scale * footprint.chunk_bytes(config, rows // chunks, top_k, self._shares.count) + CHUNK_OVERHEAD_BYTES
            )
            span += self._traced * 4 * rows * config.width
            state += scale * max(footprint.layer_state_bytes(config, capacity_for(longest * rows)))
        images = {placed.image: placed for document in self.documents for placed in document.images}
        largest = sorted(images.values(), key=lambda placed: placed.image.tokens(placed.vision))
        cut_through = 2 * len({document.domain for document in self.documents})  # images that reach past a wave
        tower = footprint.tower_bytes(config, largest[-cut_through:])
        span += footprint.FLOAT * rows * 3 * config.width * bool(images)
        devices, total = len(self._shares.devices), sum(self._spans)
        needs = scheduler.needs(Workload((), devices * min(total, total // self._shares.count + longest), rows, 1, 0))
        derived = max(needs.block_bytes) // 2 if any(arm.form.rounded for arm in self.arms) else 0
        reducing = 6 * 8 * rows * min(HEAD_ROWS, config.vocabulary)
        results = RESULT_BYTES * len(self.arms) * sum(len(document.ids) for document in self.documents) // 4
        widest = max(1, *(arm.dtype.itemsize // footprint.FLOAT for arm in self.arms))
        return replace(
            needs,
            process_bytes=needs.process_bytes + LIBRARY_BYTES,
            state_bytes=devices * state,
            result_bytes=results,
            workspace_bytes=widest * needs.workspace_bytes + derived + reducing + tower,
            chunk_bytes=span,
            least_chunks=devices * longest,
            saved=True,
        )

    def wave(self, documents: range) -> Wave:
        most_chunks = self.plan.chunks_per_pass // len(self._shares.devices)
        return next_wave(self._spans, documents, self._shares.count, most_chunks)

    def run(self, store: Store, announce: Callable[[list[range]], None], say: Callable[[str], None]) -> None:
        self._store, scheduler, hosts = store, self.scheduler, self._shares.hosts
        self.progress = hosts.tell(hosts.index == 0 and store.saves.record())[0] or self.progress
        first, stop, layer = (self.progress[key] for key in ("first", "stop", "layer"))
        waves = [self.wave(range(first, stop))] if layer else []
        if layer and not all(hosts.tell(waves[0].documents.stop == stop and self._has_streams())):
            waves, layer = [], 0  # saved under a larger budget, or by other devices
        while (start := waves[-1].documents.stop if waves else first) < len(self.documents):
            waves.append(self.wave(range(start, len(self.documents))))
        if hosts.index == 0:
            store.drop_parts_from(first, layer)
        if first or layer:
            where = f", at layer {layer}" if layer else ""
            say(f"Resuming after {first} of {len(self.documents)} documents{where}.")
        if not waves:
            return
        announce([wave.documents for wave in waves])
        self._saved_at, self._outbox = time.monotonic(), Outbox(hosts, store)
        scheduler.observers += [*self.collectors, self]
        with allow_float64(any(arm.numerics == "float64" for arm in self.arms)):
            for number, wave in enumerate(waves, 1):
                say(f"Wave {number} of {len(waves)}: documents {wave.documents[0]} to {wave.documents[-1]}")
                scheduler.arrange(self.plan)
                self._run_wave(wave, layer)
                done, layer = wave.documents.stop, 0
                self._save({"first": done, "stop": done, "layer": 0, "waves": self.progress["waves"] + 1}, [])

    def _run_wave(self, wave: Wave, layer: int) -> None:
        scheduler, hosts = self.scheduler, self._shares.hosts
        own = [self.documents[n] for n, home in zip(*wave, strict=True) if home in self._shares.own]
        seen = {} if layer else scheduler.see([placed for document in own for placed in document.images])
        self._wave, places = wave.documents, self.chunks(wave, seen)
        for collector in self.collectors:
            collector.outbox, collector.places = self._outbox, places
        if layer:
            read = partial(self._store.streams, hosts.index, self.progress.get("save"))
            streams.restore(scheduler.config, list(places), layer, read, scheduler.settings.device, hosts.count > 1)
        scheduler.run_chunks(list(places), layer, divided=True)
        for collector in self.collectors:
            collector.finish_wave()
        self._outbox.deliver(LAST, self._wave.start)
        places.clear()

    def chunks(self, wave: Wave, seen: Mapping[str, NDArray[np.float32]] | None = None) -> dict[Chunk, Place]:
        """By document, position and arm: few states are alive at once, and the baseline's chunk leads the others."""
        places, devices = {}, dict(zip(self._shares.own, self._shares.placements, strict=True))
        for document, home in zip(*wave, strict=True):
            if home not in devices:
                continue
            own, chunks = self.documents[document], []
            vectors, targets = {placed.start: placed.among(seen) for placed in own.images if seen}, own.targets
            for number, arm in enumerate(self.arms):
                state: list[Any] = [None] * self.scheduler.config.layers
                form = replace(arm.form, device=devices[home])
                sequence = Sequence(arm.dtype, arm.policy, state, form, transient=True, traced=self._traced)
                chunks += [
                    (chunk, number) for chunk in cut(Feed(sequence, own.ids, None, arm.decoding, vectors), self._rows)
                ]
            for chunk, number in sorted(chunks, key=lambda item: item[0].position // self._rows):
                if number == 0:
                    baseline = chunk
                chunk.leader = baseline if self.arms[number].replays else None
                places[chunk] = Place(document, number, targets)
        return places

    def on_layer_end(self, layer: int, chunks: list[Chunk]) -> None:
        self._outbox.deliver(layer, self._wave.start)
        if (hosts := self._shares.hosts).tell(time.monotonic() - self._saved_at >= SAVE_SECONDS)[0]:
            place = {"first": self._wave.start, "stop": self._wave.stop, "layer": layer + 1}
            self._save(place, streams.arrays_of(chunks, on_host=hosts.count > 1))

    def _has_streams(self) -> bool:
        hosts = self._shares.hosts
        same = self.progress.get("shares", [1, 1]) == [hosts.count, len(self._shares.devices)]
        return same and (hosts.index == 0 or self._store.streams_file(hosts.index, self.progress.get("save")).exists())

    def _save(self, place: dict[str, int], arrays: list[Any]) -> None:
        """The first process saves last, and its record names the others' saves. So a kill leaves a whole set."""
        progress, traffic, hosts = self.progress, self.scheduler.traffic, self._shares.hosts
        told = hosts.tell([traffic.total_bytes, traffic.expert_bytes, secrets.token_hex(4)])
        disk_bytes, expert_bytes, (name, *_) = zip(*told, strict=True)
        earlier = progress.get("expert_bytes_by_process", [])
        progress |= place | {"shares": [hosts.count, len(self._shares.devices)], "save": name}
        progress["disk_bytes"] += sum(disk_bytes)
        progress["expert_bytes_by_process"] = list(map(sum, zip_longest(earlier, expert_bytes, fillvalue=0)))
        progress["seconds"] += time.monotonic() - self._saved_at
        self.scheduler.reset_traffic()
        if hosts.index and progress["layer"]:
            self._store.save_streams(hosts.index, name, arrays)
        hosts.wait()
        if hosts.index == 0:
            self._store.saves.save(progress, arrays)
        hosts.wait()
        self._store.drop_streams(hosts.index, but=name)
        self._saved_at = time.monotonic()
