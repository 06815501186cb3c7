"""Keeping compiled programs within the memory that the plan leaves them, and within Linux's limit on memory maps.

JAX keeps every program. Each new policy, kind of edit or metric adds up to 2 MB and about a hundred maps, and at the
limit on maps XLA crashes.
"""

import time
from collections.abc import Hashable, Iterable
from pathlib import Path

import jax

from kimi_k3.offload.disk.buffers import trim_heap

MAPS, MOST_MAPS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
SECONDS_BETWEEN_COUNTS = 5.0  # counting would slow a small model's every token
MOST_IDLE = 32  # programs of users' functions that the pass at hand has no use for

_compiled: set[Hashable] = set()  # a key for each program of a user's function. JAX's caches are the whole process's


class Programs:
    def __init__(self) -> None:
        self._counted_at = -float("inf")
        self._other_maps = 0  # which dropping the programs did not free

    def make_room(self, needed: Iterable[Hashable] = ()) -> None:
        """Before a pass that has these programs of users' functions. After a drop, those in use are compiled again."""
        needed = set(needed)
        if len(_compiled - needed) > MOST_IDLE:
            _drop_all()
        elif self._has_few_maps_left():
            _drop_all()
            self._other_maps = count_maps()
        _compiled.update(needed)

    def _has_few_maps_left(self) -> bool:
        if time.monotonic() < self._counted_at + SECONDS_BETWEEN_COUNTS or not MOST_MAPS.exists():
            return False
        self._counted_at = time.monotonic()
        return count_maps() - self._other_maps > 0.75 * (int(MOST_MAPS.read_text()) - self._other_maps)


def note_program(key: Hashable) -> None:
    """Of a user's function that is not part of a pass."""
    _compiled.add(key)


def count_maps() -> int:
    return MAPS.read_bytes().count(b"\n")


def _drop_all() -> None:
    jax.clear_caches()
    _compiled.clear()
    trim_heap()
