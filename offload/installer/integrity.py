"""Telling whether an install's bytes are still those that were fetched."""

from collections.abc import Iterator
from pathlib import Path

from kimi_k3.offload.disk.buffers import PAGE, allocate
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.hub.repository import Listed
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.ledger import Entry
from kimi_k3.offload.installer.parts import REQUEST_BYTES, Part, State
from kimi_k3.offload.machine.progress import Advance


def matches(listed: Listed, path: Path, advance: Advance = lambda _: None) -> bool:
    return path.stat().st_size == listed.size and listed.matches(_chunks(File(path), 0, listed.size, advance))


def damaged_parts(install: Install, name: str, advance: Advance = lambda _: None) -> list[Part]:
    """The present parts whose bytes do not match their checksums. One that was evicted meanwhile does not count."""
    file, found = File(install.path(name)), []
    size = file.path.stat().st_size
    for part in install.ledger.parts("file = ? AND state = ?", name, State.PRESENT):
        crc = file.checksum(part.start, min(part.stop, size))
        advance(part.nbytes)
        if crc != part.crc and install.ledger.overlapping(name, part.start, part.stop)[0].claim == part.claim:
            found.append(part)
    return found


def condemn(install: Install, entry: Entry, parts: list[Part]) -> None:
    """Mark parts to be fetched again. If they are of the backbone, the rounded copy of them becomes outdated."""
    if any(part.expert is None for part in parts):
        install.ledger.query("UPDATE files SET repairs = repairs + 1 WHERE name = ?", entry.name)
    install.ledger.hand_over(parts, State.DAMAGED)


def _chunks(file: File, start: int, stop: int, advance: Advance) -> Iterator[memoryview]:
    """Read past the page cache, which would hide what the drive returns."""
    buffer = allocate(REQUEST_BYTES + 2 * PAGE)
    for at in range(start, stop, REQUEST_BYTES):
        size = min(REQUEST_BYTES, stop - at)
        file.read(at, at + size, buffer)
        yield buffer[at % PAGE :][:size].data
        advance(size)
