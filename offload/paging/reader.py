"""Reads in the background, the most urgent first. Each drive has a queue of its own, and so has the hub."""

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.disk.buffers import PAGE, Buffer

THREADS = 4  # for each drive
PIECE_BYTES = 32 << 20  # more than an expert, and little enough that an urgent read soon gets its turn


class Urgency(IntEnum):
    DEMAND = 0  # an expert that the layer is waiting for
    BACKBONE = 1  # certain to be needed, and what keeps the disk busy between demands
    PREFETCH = 2  # an expert that the next layer is likely to want


@dataclass(eq=False)
class Read:
    """A block on its way into a buffer."""

    block: Block
    buffer: Buffer
    pieces: list[futures.Future[None]]
    fetched_bytes: int = 0
    cancelled: threading.Event = field(default_factory=threading.Event)  # ends a fetch, which may wait for minutes

    def done(self) -> bool:
        return all(piece.done() for piece in self.pieces)

    def wait(self) -> None:
        try:
            for piece in self.pieces:
                piece.result()
        except K3Error as error:
            raise K3Error(f"Reading {self.block.name}: {error}") from error

    def cancel(self) -> int:
        """Drop the pieces that have not begun, and return about how many bytes the others read.

        The buffer is still being written until `done`.
        """
        begun = sum(not piece.cancel() for piece in self.pieces)
        self.cancelled.set()
        return self.block.nbytes * begun // len(self.pieces)

    def abandon(self) -> int:
        """Cancel, and wait until the buffer is left alone."""
        wasted = self.cancel()
        futures.wait([piece for piece in self.pieces if not piece.cancelled()])
        return wasted


class Reader:
    def __init__(self) -> None:
        self._lanes: dict[Hashable, _Lane] = {}

    def start(self, block: Block, buffer: Buffer, urgency: Urgency) -> Read:
        read = Read(block, buffer, [])
        for extent in block.extents:
            file, size = extent.file, extent.stop - extent.start
            if file.has(extent.start, extent.stop):
                lane, step = self._lane(file.drive, THREADS), PIECE_BYTES
            else:
                lane, step = self._lane("the hub", file.connections), PAGE + size  # one request
                read.fetched_bytes += size
            for page in range(extent.start - extent.start % PAGE, extent.stop, step):
                start, stop = max(page, extent.start), min(page + step, extent.stop)
                target = buffer[extent.position + page - extent.start :]
                read.pieces.append(lane.submit(urgency, partial(file.read, start, stop, target, read.cancelled)))
        return read

    def close(self) -> None:
        """End the threads. No read may be under way."""
        while self._lanes:
            self._lanes.popitem()[1].pool.shutdown()

    def _lane(self, key: Hashable, threads: int) -> "_Lane":
        if key not in self._lanes:
            self._lanes[key] = _Lane(threads)
        return self._lanes[key]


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
