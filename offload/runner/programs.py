"""Keeping compiled programs within Linux's limit on a process's memory maps, at which XLA crashes.

JAX keeps every program, and each new policy or kind of edit adds about a hundred maps.
"""

import time
from pathlib import Path

import jax

MAPS, MOST_MAPS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
SECONDS_BETWEEN_COUNTS = 5.0  # counting would slow a small model's every token


class Programs:
    def __init__(self) -> None:
        self._counted_at = -float("inf")
        self._other_maps = 0  # which dropping the programs did not free

    def make_room(self) -> None:
        """Drop all programs once they have three quarters of their room. Those still in use are compiled again."""
        if time.monotonic() < self._counted_at + SECONDS_BETWEEN_COUNTS or not MOST_MAPS.exists():
            return
        self._counted_at = time.monotonic()
        if count_maps() - self._other_maps > 0.75 * (int(MOST_MAPS.read_text()) - self._other_maps):
            jax.clear_caches()
            self._other_maps = count_maps()


def count_maps() -> int:
    return MAPS.read_bytes().count(b"\n")
