"""Locks against other threads and processes. The system frees them when a process dies."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from absl import logging

from kimi_k3.errors import K3Error


@contextlib.contextmanager
def exclusive(lock: Path, doing: str | None = None) -> Iterator[None]:
    """Wait for a lock, and hold it. With `doing`, say so if another holds it."""
    with _attempt(lock, fcntl.LOCK_EX | (fcntl.LOCK_NB if doing else 0)) as taken:
        if not taken:
            logging.warning("Waiting for another process that is %s.", doing)
        with contextlib.nullcontext() if taken else _attempt(lock, fcntl.LOCK_EX):
            yield


@contextlib.contextmanager
def owning(lock: Path, refusal: str) -> Iterator[None]:
    """Hold a lock, or raise `refusal` if another holds it."""
    with _attempt(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) as taken:
        if not taken:
            raise K3Error(refusal)
        yield


def is_held(lock: Path) -> bool:
    with _attempt(lock, fcntl.LOCK_SH | fcntl.LOCK_NB) as taken:
        return not taken


@contextlib.contextmanager
def _attempt(lock: Path, operation: int) -> Iterator[bool]:
    """NFS gives a shared lock only on a file that is open for reading, and an exclusive one only for writing."""
    with lock.open("a+") as file:
        try:
            fcntl.flock(file, operation)
            taken = True
        except BlockingIOError:
            taken = False
        except OSError as error:
            cure = "Use a local folder, or mount this one with locks (on Lustre, `-o flock`)."
            raise K3Error(f"Cannot lock {lock}: {error.strerror}. {cure}") from error
        yield taken
