"""Running a sweep's waves with saves along the way, so that the same command resumes after a kill."""

import secrets
import time
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

from absl import logging

from kimi_k3.compat import allow_float64
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep import streams
from kimi_k3.experiments.sweep.collector import Tables, deliver
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload.disk.saves import Damaged
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures

SAVE_SECONDS = 600
DRIVE_FIGURES = ("drive_bytes", "drive_wait_seconds")  # of the first process
LAST = 9999  # as a layer's number: after them all


class ResumableRun:
    """`progress` is what is saved: documents before `first` are done, and those up to `stop` have reached `layer`."""

    def __init__(self, sweep: Sweep, store: Store) -> None:
        self._sweep, self._store, self._runner, self._hosts = sweep, store, sweep.runner, sweep.runner.settings.hosts
        self._ranks = [self._hosts.count, len(self._runner.settings.devices)]
        self.progress: dict[str, Any] = self._hosts.tell(self._hosts.index == 0 and self._read_progress())[0]

    def _read_progress(self) -> dict[str, Any]:
        """It goes back to before any results that have been damaged."""
        fresh: dict[str, Any] = {"first": 0, "stop": 0, "layer": 0, "waves": 0, "disk_bytes": 0, "seconds": 0.0}
        try:
            progress = self._store.saves.record() or fresh
        except Damaged as error:
            raise K3Error(f"{error} Delete that folder to compute the study again.") from error
        if (first := self._store.first_damaged(progress.get("parts", []))) is not None and first < progress["stop"]:
            logging.warning("Results in %s are damaged, and are computed again.", self._store.out)
            progress |= {"first": first, "stop": first, "layer": 0}
        return progress

    def finish(self, announce: Callable[[list[range]], None]) -> None:
        """Run what is left. `announce` is first given the documents of each wave."""
        sweep, hosts, say, total = self._sweep, self._hosts, self._runner.terminal.say, len(self._sweep.documents)
        first, stop, layer = (self.progress[key] for key in ("first", "stop", "layer"))
        waves = [sweep.wave(range(first, stop))] if layer else []
        if layer and not all(hosts.tell(waves[0].documents.stop == stop and self._has_streams())):
            waves, layer = [], 0  # saved under a larger budget or by other devices, or damaged
        while (start := waves[-1].documents.stop if waves else first) < total:
            waves.append(sweep.wave(range(start, total)))
        if hosts.index == 0:
            self._store.drop_parts_from(first, layer)
        if first or layer:
            say(f"Resuming after {first} of {total} documents" + f", at layer {layer}" * bool(layer) + ".")
        if not waves:
            return
        announce([wave.documents for wave in waves])
        self._saved_at = time.monotonic()
        saved = self._store.streams(hosts.index, self.progress.get("save"))
        with allow_float64(any(arm.spec.numerics == "float64" for arm in sweep.arms)):
            for number, wave in enumerate(waves, 1):
                say(f"Wave {number} of {len(waves)}: documents {wave.documents[0]} to {wave.documents[-1]}")
                self._runner.arrange(sweep.plan)
                tables = sweep.run_wave(wave, partial(self._after_layer, wave.documents), layer, saved)
                deliver(tables, hosts, self._store, LAST, wave.documents.start)
                done, layer = wave.documents.stop, 0
                self._save({"first": done, "stop": done, "layer": 0, "waves": self.progress["waves"] + 1}, [])

    def _after_layer(self, documents: range, layer: int, tables: Tables, captured: dict[Chunk, Captures]) -> None:
        deliver(tables, self._hosts, self._store, layer, documents.start)
        if self._hosts.tell(time.monotonic() - self._saved_at >= SAVE_SECONDS)[0]:
            place = {"first": documents.start, "stop": documents.stop, "layer": layer + 1}
            self._save(place, streams.arrays_of(captured, on_host=self._hosts.count > 1))

    def _has_streams(self) -> bool:
        index, same = self._hosts.index, self.progress.get("shares", [1, 1]) == self._ranks
        return same and self._store.has_streams(index, self.progress.get("save"))

    def _save(self, place: dict[str, int], arrays: list[Any]) -> None:
        """The first process saves last, and its record names the others' saves. So a kill leaves a whole set."""
        progress, traffic, hosts = self.progress, self._runner.traffic, self._hosts
        told = hosts.tell([traffic.total_bytes, traffic.expert_bytes, secrets.token_hex(4)])
        disk_bytes, expert_bytes, (name, *_) = zip(*told, strict=True)
        earlier = progress.get("expert_bytes_by_process", [])
        progress |= place | {"shares": self._ranks, "save": name, "parts": self._store.part_names()}
        progress["disk_bytes"] += sum(disk_bytes)
        progress["expert_bytes_by_process"] = list(map(sum, zip_longest(earlier, expert_bytes, fillvalue=0)))
        progress["seconds"] += time.monotonic() - self._saved_at
        for key in DRIVE_FIGURES:
            totals = progress.setdefault(key, {})
            totals |= {drive: totals.get(drive, 0) + amount for drive, amount in getattr(traffic, key).items()}
        traffic.reset()
        if hosts.index and progress["layer"]:
            self._store.save_streams(hosts.index, name, arrays)
        hosts.wait()
        if hosts.index == 0:
            self._store.saves.save(progress, arrays)
        hosts.wait()
        self._store.drop_streams(hosts.index, but=name)
        self._saved_at = time.monotonic()
