"""An install's shards as files to read weights from. Reading an expert that is not there fetches it."""

import contextlib
import itertools
import os
from pathlib import Path
from threading import Event

from absl import logging
from huggingface_hub import constants

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import Buffer
from kimi_k3.offload.disk.files import File, Filled
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.installer import integrity
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.ledger import Entry
from kimi_k3.offload.installer.parts import Part, State, describe
from kimi_k3.offload.machine.hosts import Hosts

DAMAGED = "damaged"  # as a whole file's stamp


class WholeShard(File):
    """While unmodified, its stamp is its hash. So a rounded copy or a sweep stays valid when a download finishes.

    If it has been touched since its hash matched, its parts are checked as they are first read.
    """

    def __init__(self, install: Install, entry: Entry) -> None:
        super().__init__(install.path(entry.name))
        self._install, self._entry, self.name = install, entry, Path(entry.name).name
        self._sound: set[tuple[int, int]] = set()  # the start and the claim of each part that has been checked

    def stamp(self, strict: bool = True) -> str:
        return f"{self._entry.digest}:{self._entry.repairs}" if self.is_untouched() else super().stamp(strict)

    def is_untouched(self) -> bool:
        return super().stamp() == self._entry.stamp

    def read(self, start: int, stop: int, buffer: Buffer, cancelled: Event | None = None) -> None:
        super().read(start, stop, buffer)
        parts = [] if self.is_untouched() else self._install.ledger.overlapping(self._entry.name, start, stop)
        if self._damaged([part for part in parts if part.state == State.PRESENT], Filled(start, stop, buffer)):
            raise K3Error(f"{self.path} differs from what was fetched. {self._install.cure()}")

    def _damaged(self, parts: list[Part], filled: Filled) -> list[Part]:
        unchecked = [part for part in parts if (part.start, part.claim) not in self._sound]
        damaged = [part for part in unchecked if self.checksum(part.start, part.stop, filled) != part.crc]
        # A read-only ledger does not show what another host evicts later, so its experts are checked on every read.
        lasting = (part for part in unchecked if part.expert is None or not self._install.ledger.read_only)
        self._sound.update((part.start, part.claim) for part in lasting if part not in damaged)
        return damaged


class PartialShard(WholeShard):
    """Its parts are always checked as they are first read, and a damaged one is fetched again."""

    def __init__(self, install: Install, entry: Entry) -> None:
        super().__init__(install, entry)
        self.connections = install.ledger.setting("connections")

    def is_untouched(self) -> bool:
        return True

    def require_unchanged(self) -> None:
        """Every fetch writes to it, so only its removal counts."""
        if any(os.fstat(descriptor).st_nlink == 0 for descriptor in list(self._descriptors.values())):
            raise K3Error(f"{self.path} was removed or replaced after the model was loaded. Load the model again.")

    def _locate(self) -> Path:
        """A download may have finished the shard since it was opened."""
        return self._install.path(self._entry.name)

    def has(self, start: int, stop: int) -> bool:
        return all(part.state == State.PRESENT for part in self._parts(start, stop))

    def read(self, start: int, stop: int, buffer: Buffer, cancelled: Event | None = None) -> None:
        """Another thread or process may evict a part at any time, so the ledger is asked again after the read."""
        install, filled = self._install, Filled(start, stop, buffer)
        while True:
            parts = self._parts(start, stop)
            if present := [part for part in parts if part.state == State.PRESENT]:
                File.read(self, start, stop, buffer)
            damaged = self._damaged(present, filled)
            claims = {part.start: part.claim for part in self._parts(start, stop)}
            if all(claims[part.start] == part.claim for part in present):
                break
        if damaged:
            logging.warning("%s is damaged, and is fetched again.", describe(damaged[0]))
            with contextlib.suppress(K3Error):  # on a full disk
                integrity.condemn(install, self._entry, damaged)
        if install.ledger.setting("disk_cache") is not None:
            install.ledger.touch(part for part in present if part.expert is not None)
        for part in parts:
            if part.state != State.PRESENT or part in damaged:
                data, low, high = install.fetch([part], cancelled), max(start, part.start), min(stop, part.stop)
                filled.view(low, high)[:] = data[low - part.start : high - part.start]

    def _parts(self, start: int, stop: int) -> list[Part]:
        parts = self._install.ledger.overlapping(self._entry.name, start, stop)
        if not (parts and parts[-1].stop >= stop and all(a.stop == b.start for a, b in itertools.pairwise(parts))):
            raise self._install.ledger.damaged(f"it lacks a part of {self.name}")
        return parts


def open_shard(install: Install, name: str, layers: int | None = None) -> File:
    """Open an install's shard. Of what those first layers need, only a streaming install may lack any: experts."""
    entry, ledger = install.ledger.entries().get(name), install.ledger
    if entry is None:
        raise K3Error(
            f"The index of {install.folder} names {name!r:.80}, which the hub does not list. {install.cure()}"
        )
    if not install.partial(name):
        if not install.whole(name):
            raise K3Error(f"{install.folder} is missing the shard {name}. {install.cure_for(layers)}")
        if entry.stamp == DAMAGED:
            raise K3Error(f"{install.path(name)} is damaged. {install.cure()}")
        if not (shard := WholeShard(install, entry)).is_untouched() and not ledger.overlapping(name, 0, 1):
            _require_hash(install, entry, shard)
        return shard
    if not install.serves(name, layers):
        raise K3Error(f"The download of {name} is unfinished, or needs repair. {install.cure_for(layers)}")
    return PartialShard(install, entry)


def _require_hash(install: Install, entry: Entry, shard: WholeShard) -> None:
    """A shard that we did not fetch has no checksums of its parts, so after each change all of it is checked."""
    setting = f"checked {entry.name}"
    stamp = shard.stamp()
    if install.ledger.setting(setting) == stamp:
        return
    logging.log_first_n(logging.WARNING, "%s has been touched, so its hash is checked again.", 3, shard.path)
    if not integrity.matches(entry, shard.path):
        raise K3Error(f"{shard.path} differs from the hub's. {install.cure()}")
    with contextlib.suppress(K3Error):  # a read-only install is checked each time
        install.ledger.configure(**{setting: stamp})


def warn_of_fetches(install: Install, layer_count: int, hosts: Hosts, choices: list[int]) -> None:
    """Say the most that may be fetched. `choices` has the number of a layer's choices of an expert in each pass."""
    if constants.HF_HUB_OFFLINE:
        return
    ledger, limit = install.ledger, install.ledger.setting("disk_cache")
    layers = ledger.query(
        "SELECT count(DISTINCT expert), total(stop - start), total((stop - start) * (state != ?)) FROM parts "
        "WHERE expert % ? = ? AND layer < ? AND file IN (SELECT name FROM files WHERE stamp IS NULL) GROUP BY layer",
        State.PRESENT,
        hosts.count,
        hosts.index,
        layer_count,
    )
    wanted = [sum(min(count, number) for number in choices) * size / count for count, size, _ in layers]
    most = sum(min(asked, missing) for asked, (_, _, missing) in zip(wanted, layers, strict=True))
    if most and limit is not None and ledger.evictable_bytes() + most > limit:
        most = sum(wanted)  # an expert may be evicted, and fetched again
    if most:
        logging.warning("This is a streaming install: up to %s of experts may be fetched.", format_size(most))
