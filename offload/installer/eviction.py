"""Holding a streaming install's experts within `disk_cache`, the least recently used out first."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from absl import logging

from kimi_k3.offload.disk import sparse
from kimi_k3.offload.disk.buffers import PAGE
from kimi_k3.offload.disk.locks import exclusive, is_held
from kimi_k3.offload.installer.ledger import EVICTABLE, Ledger
from kimi_k3.offload.installer.parts import Part, State

FULL_LOCK = "full.lock"
ABANDONED_SECONDS = 600  # after which a claim is taken for a dead process's


@contextlib.contextmanager
def keeping_all(private: Path) -> Iterator[None]:
    """Suspend `disk_cache` for every process, while a full download runs. However that ends, the bound is back."""
    with exclusive(private / FULL_LOCK):
        yield


def make_room(ledger: Ledger, size: int, path: Callable[[str], Path]) -> bool:
    """Whether `size` more bytes may be kept. The caller holds the lock under which all claims are made."""
    if (limit := ledger.setting("disk_cache")) is None or is_held(ledger.path.parent / FULL_LOCK):
        return True
    ledger.store_touches()
    excess = ledger.evictable_bytes() + size - limit
    if size:  # what an unfinished full download left over the bound is given up only by `download --stream`
        excess = min(excess, size)
    while size <= limit and excess > 0 and (victim := _choose(ledger)):
        if not sparse.can_punch(folder := path(victim.file).parent):
            logging.log_first_n(logging.WARNING, "%s cannot free part of a file, so no more is kept.", 1, folder)
            break
        with ledger.durably():  # or after a power cut the hole could pass for the expert
            [victim] = ledger.hand_over([victim], State.CLAIMED)
        sparse.punch(path(victim.file), *_hole(ledger, victim))
        ledger.settle([victim._replace(state=State.ABSENT)])
        excess -= victim.nbytes
    return excess <= 0


def _choose(ledger: Ledger) -> Part | None:
    oldest = f"state = ? AND used < ? AND {EVICTABLE} ORDER BY used LIMIT 1"
    stale = time.time() - ABANDONED_SECONDS
    for state, before in (State.DAMAGED, math.inf), (State.CLAIMED, stale), (State.PRESENT, math.inf):
        if found := ledger.parts(oldest, state, before):
            return found[0]
    return None


def _hole(ledger: Ledger, victim: Part) -> tuple[int, int]:
    """The range to free for a part. It includes the pages at the part's ends, if no other part uses them."""
    start, stop = max(0, victim.start - PAGE), victim.stop + PAGE
    for part in ledger.overlapping(victim.file, start, stop):
        if part.state != State.ABSENT and part.start < victim.start:
            start = part.stop
        elif part.state != State.ABSENT and part.start > victim.start:
            stop = min(stop, part.start)
    return start, stop
