"""An install's shards as files to read weights from. Reading an expert that is not there fetches it."""

from pathlib import Path
from threading import Event

from absl import logging
from huggingface_hub import constants

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import PAGE, Buffer
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.ledger import Entry
from kimi_k3.offload.installer.parts import State
from kimi_k3.offload.machine.hosts import Hosts

DAMAGED = "damaged"  # as a whole file's stamp


class WholeShard(File):
    """While unmodified, its stamp is its hash. So an int8 copy or a sweep stays valid when a download finishes."""

    def __init__(self, install: Install, entry: Entry) -> None:
        super().__init__(install.path(entry.name))
        self._install, self._entry, self.name = install, entry, Path(entry.name).name

    def stamp(self, strict: bool = True) -> str:
        return f"{self._entry.digest}:{self._entry.repairs}" if self._is_untouched() else super().stamp(strict)

    def _is_untouched(self) -> bool:
        return super().stamp() == self._entry.stamp


class PartialShard(WholeShard):
    def __init__(self, install: Install, entry: Entry) -> None:
        super().__init__(install, entry)
        self.connections = install.ledger.setting("connections")

    def _is_untouched(self) -> bool:
        return True

    def _locate(self) -> Path:
        """A download may have finished the shard since it was opened."""
        return self._install.path(self._entry.name)

    def has(self, start: int, stop: int) -> bool:
        parts = self._install.ledger.overlapping(self._entry.name, start, stop)
        return all(part.state == State.PRESENT for part in parts)

    def read(self, start: int, stop: int, buffer: Buffer, cancelled: Event | None = None) -> None:
        """Another thread or process may evict a part at any time, so the ledger is asked again after the read."""
        install, name, origin = self._install, self._entry.name, start - start % PAGE
        while True:
            parts = install.ledger.overlapping(name, start, stop)
            if present := [part for part in parts if part.state == State.PRESENT]:
                super().read(start, stop, buffer)
            claims = {part.start: part.claim for part in install.ledger.overlapping(name, start, stop)}
            if all(claims[part.start] == part.claim for part in present):
                break
        if install.ledger.setting("disk_cache") is not None:
            install.ledger.touch(part for part in present if part.expert is not None)
        for part in parts:
            if part.state != State.PRESENT:
                data, low, high = install.fetch([part], cancelled), max(start, part.start), min(stop, part.stop)
                buffer[low - origin : high - origin] = data[low - part.start : high - part.start]


def open_shard(install: Install, name: str) -> File:
    """Open an install's shard. Only a streaming install may lack anything, and only experts."""
    entry, ledger = install.ledger.entries().get(name), install.ledger
    if entry is None:
        raise K3Error(
            f"The index of {install.folder} names {name!r:.80}, which the hub does not list. {install.cure()}"
        )
    if not install.partial(name):
        if entry.stamp == DAMAGED:
            raise K3Error(f"{install.path(name)} is damaged. {install.cure()}")
        return WholeShard(install, entry)
    lacking = ledger.parts("file = ? AND state != ? AND expert IS NULL LIMIT 1", name, State.PRESENT)
    if lacking or not ledger.setting("stream") or not ledger.overlapping(name, 0, 1):
        raise K3Error(f"The download of {name} is unfinished, or needs repair. {install.cure()}")
    return PartialShard(install, entry)


def warn_of_fetches(install: Install, hosts: Hosts, choices: list[int]) -> None:
    """Say the most that may be fetched. `choices` has the number of a layer's choices of an expert in each pass."""
    if constants.HF_HUB_OFFLINE:
        return
    ledger, limit = install.ledger, install.ledger.setting("disk_cache")
    layers = ledger.query(
        "SELECT count(DISTINCT expert), total(stop - start), total((stop - start) * (state != ?)) FROM parts "
        "WHERE expert % ? = ? AND file IN (SELECT name FROM files WHERE stamp IS NULL) GROUP BY layer",
        State.PRESENT,
        hosts.count,
        hosts.index,
    )
    wanted = [sum(min(count, number) for number in choices) * size / count for count, size, _ in layers]
    most = sum(min(asked, missing) for asked, (_, _, missing) in zip(wanted, layers, strict=True))
    if most and limit is not None and ledger.evictable_bytes() + most > limit:
        most = sum(wanted)  # an expert may be evicted, and fetched again
    if most:
        logging.warning("This is a streaming install: up to %s of experts may be fetched.", format_size(most))
