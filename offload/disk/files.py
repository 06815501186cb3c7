"""Reading files past the page cache, and writing them whole or not at all."""

import contextlib
import errno
import fcntl
import functools
import os
import shutil
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import PAGE, Buffer, page_ceil
from kimi_k3.offload.disk.sizes import format_size


def home() -> Path:
    """The folder for installs and for all that is derived from a checkpoint."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kimi-k3"
    return Path(os.environ.get("KIMI_K3_HOME") or cache).expanduser()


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

    @functools.cached_property
    def drive(self) -> int | None:
        with contextlib.suppress(OSError):  # the read will say what is wrong
            return self._locate().stat().st_dev
        return None

    def stamp(self, strict: bool = True) -> str:
        """A text that changes when the contents do. If `strict`, it does so even if the modification time is reset."""
        status = self.path.stat()
        return f"{status.st_size}:{status.st_mtime_ns}" + f":{status.st_ctime_ns}" * strict

    def has(self, start: int, stop: int) -> bool:
        """Whether these bytes are on the disk."""
        return True

    def read(self, start: int, stop: int, buffer: Buffer, cancelled: threading.Event | None = None) -> None:
        """Put bytes [start, stop) at `start % PAGE` in `buffer`, which begins on a page and has room to end on one."""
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
            if uncached not in self._descriptors:
                descriptor = os.open(self._locate(), os.O_RDONLY | (getattr(os, "O_DIRECT", 0) if uncached else 0))
                weakref.finalize(self, os.close, descriptor)
                if uncached and hasattr(fcntl, "F_NOCACHE"):
                    fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
                self._descriptors[uncached] = descriptor
            return self._descriptors[uncached]


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is complete and on the disk."""
    require_writable(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise K3Error(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def exclusive(lock: Path, doing: str | None = None) -> Iterator[None]:
    """Hold a lock against other threads and processes. With `doing`, say so if another holds it."""
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if doing else 0))
        except BlockingIOError:
            logging.warning("Waiting for another process that is %s.", doing)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise K3Error(f"Cannot create {folder}: {error.strerror}. Set KIMI_K3_HOME to a writable folder.") from error
    return folder


def require_space(folder: Path, size: int, purpose: str, cure: str) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise K3Error(
            f"Not enough disk space: {purpose} needs {format_size(size)} in {folder}, "
            f"which has {format_size(free)} free. {cure}"
        )


def require_writable(path: Path) -> None:
    """Refuse an output file now rather than after the hours of work that were to be saved in it."""
    if not path.parent.is_dir():
        raise K3Error(f"Cannot write {path}: there is no folder {path.parent}.")
    if path.exists() and not path.is_file():
        raise K3Error(f"Cannot write {path}: it exists and is not an ordinary file.")
    if not os.access(path.parent, os.W_OK):
        raise K3Error(f"Cannot write {path}: its folder is read-only.")
