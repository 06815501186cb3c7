"""Reads in the background, the most urgent first. Each drive has a queue of its own, and so has the hub."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.disk.buffers import PAGE, Buffer
from kimi_k3.offload.disk.files import CHECKED_BYTES, File
from kimi_k3.offload.disk.mounts import is_in_memory
from kimi_k3.offload.paging.traffic import Traffic

HUB = "hub"
THREADS = 4  # for each drive
MOST_COPIERS = 16  # which outrun a GPU's link
PIECE_BYTES = 32 << 20  # more than an expert, and little enough that an urgent read soon gets its turn


class Urgency(IntEnum):
    DEMAND = 0  # an expert that the layer is waiting for
    BACKBONE = 1  # certain to be needed, and what keeps the disk busy between demands
    EXPECTED = 2  # an expert that a long pass is sure to want, once it has attended
    PREFETCH = 3  # an expert that the next layer is likely to want


@dataclass(eq=False)
class Read:
    """A block on its way into a buffer."""

    block: Block
    buffer: Buffer
    traffic: Traffic
    pieces: dict[futures.Future[None], tuple[str, int]] = field(default_factory=dict)  # with their drives and bytes
    fetched_bytes: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)  # ends a fetch, which may wait for minutes

    def done(self) -> bool:
        return all(piece.done() for piece in self.pieces)

    def wait(self) -> None:
        try:
            for piece, (drive, size) in self.pieces.items():
                start = time.perf_counter()
                piece.result()
                self._count(piece, drive, size, time.perf_counter() - start)
        except K3Error as error:
            raise K3Error(f"Reading {self.block.name}: {error}") from error

    def cancel(self) -> int:
        """Drop the pieces that have not begun, and return about how many bytes the others read.

        The buffer is still being written until `done`.
        """
        begun = [piece for piece in self.pieces if not piece.cancel()]
        self.cancelled.set()
        for piece in begun:
            self._count(piece, *self.pieces[piece])
        return self.block.nbytes * len(begun) // len(self.pieces)

    def abandon(self) -> int:
        """Cancel, and wait until the buffer is left alone."""
        wasted = self.cancel()
        futures.wait([piece for piece in self.pieces if not piece.cancelled()])
        return wasted

    def _count(self, piece: futures.Future[None], drive: str, size: int, wait_seconds: float = 0.0) -> None:
        self.traffic.count_drive(drive, size, wait_seconds)
        self.pieces[piece] = drive, 0  # so that it counts once


class Reader:
    def __init__(self, traffic: Traffic, idle_cores: int = 0) -> None:
        self._traffic, self._idle_cores = traffic, idle_cores
        self._lanes: dict[str, _Lane] = {}

    def start(self, block: Block, buffer: Buffer, urgency: Urgency) -> Read:
        read = Read(block, buffer, self._traffic)
        for extent in block.extents:
            file, size = extent.file, extent.stop - extent.start
            if file.has(extent.start, extent.stop):
                drive, step = file.drive, PIECE_BYTES
            else:
                drive, step = HUB, CHECKED_BYTES + size  # one request
                read.fetched_bytes += size
            # Pieces meet where checksums do, so that a file that is checked need not be read twice.
            for edge in range(extent.start - extent.start % min(step, CHECKED_BYTES), extent.stop, step):
                start, stop = max(edge, extent.start), min(edge + step, extent.stop)
                target = buffer[extent.position + start - start % PAGE - extent.start :]
                work = partial(file.read, start, stop, target, read.cancelled)
                read.pieces[self._lane(drive, file).submit(urgency, work)] = drive, stop - start
        return read

    def close(self) -> None:
        """End the threads. No read may be under way."""
        while self._lanes:
            self._lanes.popitem()[1].pool.shutdown()

    def _lane(self, drive: str, file: File) -> "_Lane":
        if drive not in self._lanes:
            self._lanes[drive] = _Lane(file.connections if drive == HUB else self._threads_for(drive))
        return self._lanes[drive]

    def _threads_for(self, drive: str) -> int:
        """From a file system in memory the cores do the copying, so more of them are faster."""
        copiers = min(MOST_COPIERS, self._idle_cores * 3 // 4)
        return copiers if copiers > THREADS and is_in_memory(Path(drive)) else THREADS


class _Lane:
    def __init__(self, threads: int) -> None:
        self.pool = futures.ThreadPoolExecutor(threads, "kimi-k3-read")
        self._queue: list[tuple[Urgency, int, futures.Future[None], Callable[[], None]]] = []
        self._arrival = itertools.count()
        self._lock = threading.Lock()

    def submit(self, urgency: Urgency, work: Callable[[], None]) -> futures.Future[None]:
        piece: futures.Future[None] = futures.Future()
        with self._lock:
            heapq.heappush(self._queue, (urgency, next(self._arrival), piece, work))
        self.pool.submit(self._do_most_urgent)
        return piece

    def _do_most_urgent(self) -> None:
        with self._lock:
            _, _, piece, work = heapq.heappop(self._queue)
        if piece.set_running_or_notify_cancel():
            try:
                work()
            except Exception as error:
                piece.set_exception(error)
            else:
                piece.set_result(None)
