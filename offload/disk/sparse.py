"""Files with holes, in which a partial shard takes only the room of its parts."""

import ctypes
import fcntl
import functools
import os
import struct
import sys
import tempfile
from pathlib import Path

from kimi_k3.offload.disk.buffers import PAGE, page_ceil
from kimi_k3.offload.disk.writing import sync

PUNCH_HOLE, KEEP_SIZE = 2, 1  # Linux's FALLOC_FL_
F_PUNCHHOLE = 99  # macOS's


def write_durably(path: Path, start: int, data: memoryview) -> None:
    with path.open("r+b") as file:
        file.seek(start)
        file.write(data)
        file.flush()
        sync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # reads bypass the page cache, so it would only be in the way
            os.posix_fadvise(file.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)


def punch(path: Path, start: int, stop: int) -> None:
    """Give back the room of the whole pages within [start, stop)."""
    start, stop = page_ceil(start), stop - stop % PAGE
    if start >= stop:
        return
    with path.open("r+b") as file:
        if sys.platform == "darwin":
            fcntl.fcntl(file, F_PUNCHHOLE, struct.pack("IIqq", 0, 0, start, stop - start))
        elif ctypes.CDLL(None, use_errno=True).fallocate(
            file.fileno(), PUNCH_HOLE | KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(stop - start)
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def allows_holes(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(size := 64 << 20)
        return 512 * os.fstat(probe.fileno()).st_blocks < size // 2


@functools.cache
def can_punch(folder: Path) -> bool:
    """Some file systems have sparse files, and yet cannot make a hole in what was written: NFS before 4.2 is one."""
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"\1" * 3 * PAGE)
        try:
            punch(Path(probe.name), PAGE, 2 * PAGE)
        except OSError:
            return False
        return os.pread(probe.fileno(), PAGE, PAGE) == bytes(PAGE)
