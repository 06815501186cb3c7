"""Reading files of weights past the page cache."""

import contextlib
import errno
import fcntl
import functools
import os
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

from absl import logging
from zlib_ng.zlib_ng import crc32

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import PAGE, Buffer, allocate, page_ceil
from kimi_k3.offload.disk.mounts import mount_point

CHECKED_BYTES = 1 << 20  # that are read at a time for a checksum


def home() -> Path:
    """The folder for installs and for all that is derived from a checkpoint."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kimi-k3"
    return user_path(os.environ.get("KIMI_K3_HOME") or cache)


class Filled(NamedTuple):
    """A buffer that `File.read` has filled with bytes [start, stop)."""

    start: int
    stop: int
    buffer: Buffer

    def view(self, start: int, stop: int) -> Buffer:
        return self.buffer[start - self.start + self.start % PAGE :][: stop - start]


class File:
    """A file of weights, opened at its first read.

    Reads bypass the page cache: a pass is far larger than memory, so the cache would never hit, and it
    would cost a copy and push out what the memory plan keeps.
    """

    connections = 0  # to the hub, for fetching the bytes that it lacks; 0 for a whole file

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.uncached = True
        self._descriptors: dict[bool, int] = {}
        self._lock = threading.Lock()
        self._opened: os.stat_result | None = None  # as it was when `watch` was called
        self._status: os.stat_result | None = None  # and when it was last found unchanged

    @functools.cached_property
    def drive(self) -> str:
        """The mount point of its drive."""
        with contextlib.suppress(OSError):  # the read will say what is wrong
            return str(mount_point(self._locate()))
        return ""

    def watch(self) -> None:
        """From now on a read fails if the file has changed, since its bytes would be mixed with the earlier ones."""
        self._opened = self._status = self._locate().stat()

    def require_unchanged(self) -> None:
        if (before := self._status) is None:
            return
        try:
            status = self._locate().stat()
        except OSError as error:
            raise K3Error(f"{self.path} could not be read: {error.strerror}.") from error
        if not _is_same(before, status):
            raise K3Error(f"{self.path} was changed or replaced after the model was loaded. Load the model again.")
        self._status = status

    def stamp(self, strict: bool = True) -> str:
        """A text that changes when the contents do. If `strict`, it does so even if the modification time is reset."""
        status = self._opened or self.path.stat()
        return f"{status.st_size}:{status.st_mtime_ns}" + f":{status.st_ctime_ns}" * strict

    def has(self, start: int, stop: int) -> bool:
        """Whether these bytes are on the disk."""
        return True

    def read(self, start: int, stop: int, buffer: Buffer, cancelled: threading.Event | None = None) -> None:
        """Put bytes [start, stop) at `start % PAGE` in `buffer`, which begins on a page and has room to end on one."""
        try:
            self._read_stored(start, stop, buffer)
        finally:
            self.require_unchanged()  # which also explains a short read

    def checksum(self, start: int, stop: int, filled: Filled | None = None) -> int:
        """The CRC-32 of bytes [start, stop), which are read unless `filled` has them all."""
        if filled and filled.start <= start and stop <= filled.stop:
            return crc32(filled.view(start, stop).data)
        checksum, buffer = 0, allocate(CHECKED_BYTES + PAGE)
        for at in range(start, stop, CHECKED_BYTES):
            self._read_stored(*(piece := Filled(at, min(stop, at + CHECKED_BYTES), buffer)))
            checksum = crc32(piece.view(piece.start, piece.stop).data, checksum)
        return checksum

    def _read_stored(self, start: int, stop: int, buffer: Buffer) -> None:
        start -= start % PAGE
        size, done = stop - start, 0
        while done < size:
            done -= done % PAGE
            count = self._read_some(start + done, buffer[done : page_ceil(size)])
            if count < min(PAGE, size - done):
                raise K3Error(f"{self.path} gave a short read at byte {start + done + count:,}; check the file.")
            done += count

    def _locate(self) -> Path:
        return self.path

    def _read_some(self, start: int, buffer: Buffer) -> int:
        uncached = self.uncached
        try:
            return os.preadv(self._descriptor(uncached), [buffer.data], start)
        except OSError as error:
            if not uncached or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise K3Error(f"{self.path} could not be read: {error.strerror}.") from error
        self.uncached = False
        logging.log_first_n(logging.WARNING, "%s refuses uncached reads; using ordinary ones.", 1, self.path.parent)
        return self._read_some(start, buffer)

    def _descriptor(self, uncached: bool) -> int:
        with self._lock:
            if (descriptor := self._descriptors.get(uncached)) is None:
                descriptor = os.open(self._locate(), os.O_RDONLY | (getattr(os, "O_DIRECT", 0) if uncached else 0))
                weakref.finalize(self, os.close, descriptor)
                if uncached and hasattr(fcntl, "F_NOCACHE"):
                    fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
                self._descriptors[uncached] = descriptor
            return descriptor


def _is_same(before: os.stat_result, now: os.stat_result) -> bool:
    """The change time catches a write whose modification time was put back. A new mode, owner or link is no change."""
    contents, access = ("st_size", "st_mtime_ns"), ("st_mode", "st_uid", "st_gid", "st_nlink")
    written, touched = (any(getattr(before, n) != getattr(now, n) for n in names) for names in (contents, access))
    return not written and (before.st_ctime_ns == now.st_ctime_ns or (touched and before.st_ino == now.st_ino))
