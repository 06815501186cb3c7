"""Locks against other threads and processes. The system frees them when a process dies.

They are `flock`'s, as in every release. We open the file and `filelock` locks it, since its `FileLock` would make
missing folders, and where there is no `flock` would fall back on a marker file that a release does not see.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from absl import logging
from filelock import lock_descriptor

from kimi_k3.errors import K3Error

BRIEF_POLL_SECONDS = 0.002  # for a lock that threads take in turn, as before each fetch
LONG_POLL_SECONDS = 0.1  # for one that is held long enough to say so


@contextlib.contextmanager
def exclusive(lock: Path, doing: str | None = None) -> Iterator[None]:
    """Wait for a lock, and hold it. With `doing`, say so if another holds it."""
    with _opened(lock) as file:
        with _naming_failure(lock):
            if not doing:
                lock_descriptor(file.fileno(), poll_interval=BRIEF_POLL_SECONDS)
            elif not lock_descriptor(file.fileno(), blocking=False):
                logging.warning("Waiting for another process that is %s.", doing)
                lock_descriptor(file.fileno(), poll_interval=LONG_POLL_SECONDS)
        yield


@contextlib.contextmanager
def owning(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock, or raise `refusal` if another holds it."""
    with _opened(lock) as file:
        with _naming_failure(lock):
            if not lock_descriptor(file.fileno(), blocking=False):
                raise K3Error(refusal)
        yield


def is_held(lock: Path) -> bool:
    """It asks for a shared lock, which `filelock` lacks, so that two who ask do not take each other for the holder."""
    with _opened(lock) as file, _naming_failure(lock):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


def _opened(lock: Path) -> BinaryIO:
    """Closing it frees the lock. NFS shares a lock only on a file open for reading, and excludes only for writing."""
    return lock.open("a+b")


@contextlib.contextmanager
def _naming_failure(lock: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Use a local folder, or mount this one with locks (on Lustre, `-o flock`)."
        raise K3Error(f"Cannot lock {lock}: {error.strerror}. {cure}") from error
