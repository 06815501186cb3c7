"""Every document under every arm, teacher-forced, with one read of the weights for each wave.

A wave is as many whole documents as the budget holds. Activations never spill: reading the model again
costs far less than a full wave's arithmetic.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.compat import allow_float64
from kimi_k3.experiments.arms import Arm
from kimi_k3.experiments.corpus import Document
from kimi_k3.experiments.store import Store
from kimi_k3.offload import footprint, stages
from kimi_k3.offload.batch import Feed, Sequence, Tile, capacity_for, cut
from kimi_k3.offload.inventory import HEAD_ROWS
from kimi_k3.offload.observer import Observer
from kimi_k3.offload.plan import Needs, plan_one_use
from kimi_k3.offload.scheduler import Scheduler, Workload
from kimi_k3.offload.tiers import plan_tiers

SAVE_SECONDS = 600
LIBRARY_BYTES = 350_000_000  # orbax, pyarrow and matplotlib at work
TILE_OVERHEAD_BYTES = 30_000  # the Python and XLA objects of a tile
RESULT_BYTES = 400  # of a token under an arm, while the tables are made


@dataclass(frozen=True, eq=False)
class Place:
    document: int
    arm: int
    targets: NDArray[np.int32]


class Collector(Observer):
    """Turns what it sees into parts in the store. Between layers it must hold nothing that is not stored."""

    traced = False
    store: Store
    first_document: int
    places: dict[Tile, Place]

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
        self._rows = scheduler.settings.tile_rows
        self._spans = [math.ceil(len(document.ids) / self._rows) for document in documents]
        self.plan = plan_tiers(self.needs(), scheduler.settings, plan_one_use)
        self.progress: dict[str, Any] = {"first": 0, "stop": 0, "layer": 0, "waves": 0, "disk_bytes": 0, "seconds": 0.0}

    def needs(self) -> Needs:
        """The plan's tile is a tile's worth of positions under all arms."""
        scheduler, config, longest, rows = self.scheduler, self.scheduler.config, max(self._spans), self._rows
        span = state = 0
        for arm, description in zip(self.arms, self.descriptions, strict=True):
            scale = max(1, arm.dtype.itemsize // footprint.FLOAT)
            tiles, top_k = rows if arm.decoding else 1, description["top_k"] * (3 if self._traced else 1)
            span += tiles * (scale * footprint.tile_bytes(config, rows // tiles, top_k) + TILE_OVERHEAD_BYTES)
            span += self._traced * 4 * rows * config.width
            state += scale * max(footprint.layer_state_bytes(config, capacity_for(longest * rows)))
        pictures = {placed.picture: placed for document in self.documents for placed in document.pictures}
        largest = sorted(pictures.values(), key=lambda placed: placed.picture.tokens(placed.vision))
        cut_through = 2 * len({document.domain for document in self.documents})  # pictures that reach past a wave
        tower = footprint.tower_bytes(config, largest[-cut_through:])
        span += footprint.FLOAT * rows * 3 * config.width * bool(pictures)
        needs = scheduler.needs(Workload((), sum(self._spans), rows, 1, 0))
        derived = max(needs.block_bytes) // 2 if any(arm.form.rounded for arm in self.arms) else 0
        reducing = 6 * 8 * rows * min(HEAD_ROWS, config.vocabulary)
        results = RESULT_BYTES * len(self.arms) * sum(len(document.ids) for document in self.documents) // 4
        widest = max(1, *(arm.dtype.itemsize // footprint.FLOAT for arm in self.arms))
        return replace(
            needs,
            process_bytes=needs.process_bytes + LIBRARY_BYTES,
            state_bytes=state,
            result_bytes=results,
            workspace_bytes=widest * needs.workspace_bytes + derived + reducing + tower,
            tile_bytes=span,
            least_tiles=longest,
            saved=True,
        )

    def waves(self, first: int = 0) -> list[range]:
        waves, spans = [], 0
        for document in range(first, len(self.documents)):
            if spans + self._spans[document] > self.plan.tiles_per_pass:
                waves.append(range(first, document))
                first, spans = document, 0
            spans += self._spans[document]
        return [*waves, range(first, len(self.documents))] if spans else waves

    def run(self, store: Store, announce: Callable[[list[range]], None], say: Callable[[str], None]) -> None:
        self._store, scheduler = store, self.scheduler
        self.progress = store.saves.record() or self.progress
        first, stop, layer = (self.progress[key] for key in ("first", "stop", "layer"))
        if sum(self._spans[first:stop]) > self.plan.tiles_per_pass:  # saved under a larger budget
            layer = 0
        waves = [range(first, stop), *self.waves(stop)] if layer else self.waves(first)
        store.drop_parts_from(first, layer)
        if first or layer:
            say(
                f"Resuming after {first} of {len(self.documents)} documents"
                + (f", at layer {layer}." if layer else ".")
            )
        if not waves:
            return
        announce(waves)
        self._saved_at = time.monotonic()
        scheduler.observers += [*self.collectors, self]
        with allow_float64(any(arm.numerics == "float64" for arm in self.arms)):
            for number, wave in enumerate(waves, 1):
                say(f"Wave {number} of {len(waves)}: documents {wave.start} to {wave.stop - 1}")
                scheduler.arrange(self.plan)
                self._run_wave(wave, layer)
                self._save({"first": wave.stop, "stop": wave.stop, "layer": 0, "waves": self.progress["waves"] + 1}, [])
                layer = 0

    def _run_wave(self, wave: range, layer: int) -> None:
        seen = {} if layer else self.scheduler.see([placed for n in wave for placed in self.documents[n].pictures])
        self._wave, places = wave, self.tiles(wave, seen)
        for collector in self.collectors:
            collector.store, collector.first_document, collector.places = self._store, wave.start, places
        if layer:
            self._restore(list(places))
        self.scheduler.run_tiles(list(places), layer)
        for collector in self.collectors:
            collector.finish_wave()
        places.clear()

    def tiles(self, wave: range, seen: Mapping[str, NDArray[np.float32]] | None = None) -> dict[Tile, Place]:
        """By document, position and arm: few states are alive at once, and the baseline's tile leads the others."""
        places = {}
        for document in wave:
            own, tiles = self.documents[document], []
            vectors, targets = {placed.start: placed.among(seen) for placed in own.pictures if seen}, own.targets
            for number, arm in enumerate(self.arms):
                state: list[Any] = [None] * self.scheduler.config.layers
                sequence = Sequence(arm.dtype, arm.policy, state, arm.form, transient=True, traced=self._traced)
                tiles += [
                    (tile, number) for tile in cut(Feed(sequence, own.ids, None, arm.decoding, vectors), self._rows)
                ]
            for tile, number in sorted(tiles, key=lambda item: item[0].position // self._rows):
                if number == 0:
                    baseline = tile
                tile.leader = baseline if self.arms[number].replays else None
                places[tile] = Place(document, number, targets)
        return places

    def on_layer_end(self, layer: int, tiles: list[Tile]) -> None:
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            kept = [[tile.stream.total, tile.stream.bank, tile.x] for tile in tiles]
            arrays = [array for own in kept for array in own[: 2 + self._traced] if array.size]
            self._save({"first": self._wave.start, "stop": self._wave.stop, "layer": layer + 1}, arrays)

    def _save(self, place: dict[str, int], arrays: list[Any]) -> None:
        self.progress |= place
        self.progress["disk_bytes"] += self.scheduler.traffic.total_bytes
        self.progress["seconds"] += time.monotonic() - self._saved_at
        self.scheduler.reset_traffic()
        self._store.saves.save(self.progress, arrays)
        self._saved_at = time.monotonic()

    def _restore(self, tiles: list[Tile]) -> None:
        config, outline = self.scheduler.config, []
        sharding = jax.device_put(0, self.scheduler.settings.device).sharding
        for tile in tiles:
            shapes = [(), (config.bank_size,), ()][: 2 + self._traced]
            shapes = [(*depth, tile.rows, config.width) for depth in shapes if depth != (0,)]
            outline += [jax.ShapeDtypeStruct(shape, tile.sequence.dtype, sharding=sharding) for shape in shapes]
        arrays = self._store.saves.arrays(outline)[::-1]

        def take() -> Any:
            return jax.numpy.array(np.asarray(arrays.pop()))  # a copy that can be donated, placed as a fresh one is

        with jax.default_device(self.scheduler.settings.device):
            for tile in tiles:
                stream = stages.begin(config, take(), len(tile.ids))
                bank = take() if config.bank_size else stream.bank
                tile.stream = replace(stream, bank=bank, layer=jax.numpy.int32(self.progress["layer"]))
                tile.earlier_x = take() if self._traced else None
