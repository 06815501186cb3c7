"""A file that is derived from a checkpoint. It is checked as it is read, and rebuilt if it is damaged."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from absl import logging
from zlib_ng.zlib_ng import crc32

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import Buffer
from kimi_k3.offload.disk.files import CHECKED_BYTES, File, Filled
from kimi_k3.offload.disk.locks import exclusive
from kimi_k3.offload.disk.writing import write_atomically

FORMAT, VERSION = "kimi-k3-checksums", 1
RECHECK = 64  # a piece is checked on its first read, and then on one read in so many


class Summer:
    """The CRC-32 of each piece of a file, from its bytes in order."""

    def __init__(self) -> None:
        self.checksums: list[int] = []
        self._room = 0

    def add(self, data: memoryview) -> None:
        while len(data):
            if not self._room:
                self.checksums.append(0)
                self._room = CHECKED_BYTES
            taken, data = data[: self._room], data[self._room :]
            self.checksums[-1] = crc32(taken, self.checksums[-1])
            self._room -= len(taken)


class CheckedFile(File):
    """`rebuild` writes the file and its checksums again. It is called while `lock` is held."""

    def __init__(self, path: Path, size: int, lock: Path, rebuild: Callable[["CheckedFile"], None]) -> None:
        super().__init__(path)
        self.size, self._build_lock, self._rebuild = size, lock, rebuild
        self.checksums_path, self.checksums = path.with_suffix(".crc32.json"), list[int]()
        self._reads = np.zeros(-(-size // CHECKED_BYTES), np.int64)  # of each piece, since the file last changed
        self._changed_at: int | None = None

    def load_checksums(self) -> bool:
        """Whether they are there and well formed."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self.checksums_path.read_bytes())
            if (stored["format"], stored["version"], len(stored["crc32"])) == (FORMAT, VERSION, len(self._reads)):
                self.checksums = stored["crc32"]
        return bool(self.checksums)

    def store_checksums(self, checksums: list[int]) -> None:
        self.checksums = checksums
        with write_atomically(self.checksums_path) as file:
            file.write(json.dumps({"format": FORMAT, "version": VERSION, "crc32": checksums}).encode())

    def is_sound(self) -> bool:
        """Read the whole file."""
        with contextlib.suppress(K3Error):
            return self._matches(range(len(self._reads)), None)
        return False

    def read(self, start: int, stop: int, buffer: Buffer, cancelled: threading.Event | None = None) -> None:
        with contextlib.suppress(K3Error):  # a file that is short or gone is rebuilt too
            if self._read_checked(Filled(start, stop, buffer)):
                return
        self._repair()
        if not self._read_checked(Filled(start, stop, buffer)):
            raise K3Error(f"{self.path} reads back wrong, though it was just rebuilt. Check its drive and the memory.")

    def _read_checked(self, filled: Filled) -> bool:
        self._read_stored(*filled)
        if (changed_at := os.fstat(self._descriptor(self.uncached)).st_ctime_ns) != self._changed_at:
            self._reads[:], self._changed_at = 0, changed_at
        pieces = np.arange(filled.start // CHECKED_BYTES, -(-filled.stop // CHECKED_BYTES))
        reads = self._reads[pieces]
        if not self._matches(pieces[(reads == 0) | ((reads + pieces) % RECHECK == 0)].tolist(), filled):
            return False
        self._reads[pieces] += 1
        return True

    def _matches(self, pieces: Iterable[int], filled: Filled | None) -> bool:
        spans = ((piece, piece * CHECKED_BYTES, min(self.size, (piece + 1) * CHECKED_BYTES)) for piece in pieces)
        return all(self.checksum(start, stop, filled) == self.checksums[piece] for piece, start, stop in spans)

    def _repair(self) -> None:
        """Another thread or process may have rebuilt it in the meantime."""
        try:
            self._build_lock.parent.mkdir(parents=True, exist_ok=True)
            with exclusive(self._build_lock):
                self._descriptors = {}
                if not self.is_sound():
                    logging.warning("%s is damaged, and is being rebuilt.", self.path)
                    self._rebuild(self)
                    self._descriptors = {}
        except OSError as error:
            raise K3Error(f"{self.path} is damaged, and cannot be rebuilt: {error.strerror}.") from error
