"""Running a sweep's waves with saves along the way, so that the same command resumes after a kill."""

import json
import secrets
import time
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from absl import logging

from kimi_k3.compat import allow_float64
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep import streams
from kimi_k3.experiments.sweep.collector import Tables, deliver
from kimi_k3.experiments.sweep.sharing import layers_run
from kimi_k3.experiments.sweep.store import PartPlace, Store
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.waves import SweepWave
from kimi_k3.experiments.upgrades.progress import upgrade_record, upgrade_streams
from kimi_k3.offload.disk.saves import Damaged
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.spec import ARITHMETIC

SAVE_SECONDS = 600
DRIVE_FIGURES = ("drive_bytes", "drive_wait_seconds")  # of the first process
HEAD_LAYER = 9999  # the layer under which the tables of logits are stored, so that they sort last


class ResumableRun:
    """`progress` is what is saved. `done` lists runs of documents with the arms that have finished them.

    The documents from `first` to `stop` have reached `layer` under `arms`.
    """

    def __init__(self, sweep: Sweep, store: Store) -> None:
        self._sweep, self._store, self._runner, self._hosts = sweep, store, sweep.runner, sweep.runner.settings.hosts
        self._ranks = [self._hosts.count, len(self._runner.settings.devices)]
        self.progress: dict[str, Any] = self._hosts.from_first(self._read_progress)
        self.pending = np.ones((len(sweep.arms), len(sweep.documents)), bool)
        for first, stop, arms in self.progress["done"]:
            self.pending[arms, first:stop] = False

    def _read_progress(self) -> dict[str, Any]:
        """It goes back to before any results that have been damaged."""
        try:
            record = self._store.saves.record()
        except Damaged as error:
            raise K3Error(f"{error} Delete that folder to compute the study again.") from error
        progress = upgrade_record(record, self._store.history()) if record else _no_progress()
        before = json.dumps(progress)
        for arm, document, _ in self._store.damaged(progress["parts"]):
            for run in progress["done"]:
                run[1] = document if run[2][0] == arm and run[0] <= document < run[1] else run[1]
            progress["layer"] *= [arm, document] != [*progress["arms"][:1], progress["first"]]
        if json.dumps(progress) != before:
            logging.warning("Results in %s are damaged, and are computed again.", self._store.out)
        return progress

    def finish(self, announce: Callable[[list[SweepWave]], None]) -> None:
        """Run what is left. `announce` is first given its waves."""
        sweep, hosts, say, progress = self._sweep, self._hosts, self._runner.terminal.say, self.progress
        first, stop, layer, rest = progress["first"], progress["stop"], progress["layer"], self.pending.copy()
        waves = [sweep.waves.fitting(range(first, stop), tuple(progress["arms"]))] if layer else []
        if layer and not all(hosts.tell(waves[0].documents.stop == stop and self._has_streams())):
            waves, layer = [], 0  # saved under a larger budget or by other devices, or damaged
        if waves:
            rest[waves[0].arms, first:stop] = False
        waves += sweep.waves.cover(rest)
        begun = [*progress["arms"][:1], first]

        def is_kept(part: PartPlace) -> bool:
            return self._is_done(part) or ([part.arm, part.document] == begun and part.layer < layer)

        hosts.on_first(lambda: self._store.keep_parts(is_kept))
        if layer or not self.pending.all():
            say(self._resuming(layer))
        if not waves:
            return
        self._note_arithmetic(waves[0].documents.start, layer, min(waves[0].arms))
        announce(waves)
        self._saved_at = time.monotonic()
        saved = self._store.streams(hosts.index, progress["save"])
        saved = upgrade_streams(progress, saved, partial(sweep.are_saved, waves[0], layer))
        with allow_float64(any(arm.spec.numerics == "float64" for arm in sweep.arms)):
            for number, wave in enumerate(waves, 1):
                some = f", under {len(wave.arms)} of the arms" * (len(wave.arms) < len(sweep.arms))
                say(f"Wave {number} of {len(waves)}: documents {wave.documents[0]} to {wave.documents[-1]}{some}")
                self._runner.arrange(sweep.waves.plan_of(wave))
                tables = sweep.run_wave(wave, partial(self._after_layer, wave), layer, saved)
                deliver(tables, hosts, self._store, HEAD_LAYER, wave.documents.start, wave.arms[0])
                self._finish_wave(wave)
                layer = 0

    def _is_done(self, part: PartPlace) -> bool:
        """Whether it belongs to a wave that was finished."""
        runs = self.progress["done"]
        return any(arms[0] == part.arm and first <= part.document < stop for first, stop, arms in runs)

    def _resuming(self, layer: int) -> str:
        done, total = (~self.pending).sum(axis=1), self.pending.shape[1]
        if 0 < (finished := int((done == total).sum())) < len(done):
            return f"{finished} of the {len(done)} arms are finished already."
        return f"Resuming after {done.min()} of {total} documents" + f", at layer {layer}" * bool(layer) + "."

    def _finish_wave(self, wave: SweepWave) -> None:
        progress, (first, stop), arms = self.progress, (wave.documents.start, wave.documents.stop), list(wave.arms)
        if earlier := [run for run in progress["done"] if run[1:] == [first, arms]]:
            earlier[0][1] = stop
        else:
            progress["done"].append([first, stop, arms])
        run, layers = layers_run(self._sweep.owners(wave.running)), self._runner.config.layers
        tokens = sum(len(self._sweep.documents[number].ids) for number in wave.documents)
        for key, count in {"computed": sum(map(len, run.values())), "if_alone": len(arms) * layers}.items():
            progress["token_layers"][key] = progress["token_layers"].get(key, 0) + count * tokens
        self._save({"first": stop, "stop": stop, "layer": 0, "arms": arms, "waves": progress["waves"] + 1}, [])

    def _note_arithmetic(self, document: int, layer: int, arm: int) -> None:
        """Record what computes from here on, unless it gives the same bits as what came before."""
        now, place = {"version": ARITHMETIC, "kernels": self._runner.settings.backend.name}, (arm, document, layer)
        before = [
            own for own in self.progress["arithmetic"] if (own.get("arm", 0), own["document"], own["layer"]) < place
        ]
        if not (before and now.items() <= before[-1].items()):
            before.append(now | {"document": document, "layer": layer} | ({"arm": arm} if arm else {}))
        self.progress["arithmetic"] = before

    def _after_layer(self, wave: SweepWave, layer: int, tables: Tables, captured: dict[Chunk, Captures]) -> None:
        deliver(tables, self._hosts, self._store, layer, wave.documents.start, wave.arms[0])
        if self._hosts.tell(time.monotonic() - self._saved_at >= SAVE_SECONDS)[0]:
            place = {"first": wave.documents.start, "stop": wave.documents.stop, "layer": layer + 1, "arms": wave.arms}
            self._save(place, streams.arrays_of(captured))

    def _has_streams(self) -> bool:
        index, same = self._hosts.index, self.progress["shares"] == self._ranks
        return same and self._store.has_streams(index, self.progress["save"])

    def _save(self, place: dict[str, Any], arrays: list[Any]) -> None:
        """The first process saves last, and its record names the others' saves. So a kill leaves a whole set."""
        progress, traffic, hosts = self.progress, self._runner.traffic, self._hosts
        told = hosts.tell([traffic.total_bytes, traffic.expert_bytes, secrets.token_hex(4)])
        disk_bytes, expert_bytes, (name, *_) = zip(*told, strict=True)
        earlier = progress["expert_bytes_by_process"]
        progress |= place | {"shares": self._ranks, "save": name, "parts": self._store.part_names()}
        progress["disk_bytes"] += sum(disk_bytes)
        progress["expert_bytes_by_process"] = list(map(sum, zip_longest(earlier, expert_bytes, fillvalue=0)))
        progress["seconds"] += time.monotonic() - self._saved_at
        for key in DRIVE_FIGURES:
            totals = progress[key]
            totals |= {drive: totals.get(drive, 0) + amount for drive, amount in getattr(traffic, key).items()}
        traffic.reset()
        hosts.others_then_first(
            lambda: self._store.save_streams(hosts.index, name, arrays) if progress["layer"] else None,
            lambda: self._store.saves.save(progress, arrays),
        )
        self._store.drop_streams(hosts.index, but=name)
        self._saved_at = time.monotonic()


def _no_progress() -> dict[str, Any]:
    place = {"done": [], "arms": [], "first": 0, "stop": 0, "layer": 0, "arithmetic": []}
    save = {"shares": [1, 1], "save": None, "parts": []}
    figures = {"waves": 0, "disk_bytes": 0, "seconds": 0.0, "token_layers": {}, "expert_bytes_by_process": []}
    return {**place, **save, **figures, **{key: {} for key in DRIVE_FIGURES}}
