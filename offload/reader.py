"""Reads in the background, the most urgent first."""

import heapq
import itertools
import threading
from concurrent import futures
from dataclasses import dataclass
from enum import IntEnum

from kimi_k3.errors import K3Error
from kimi_k3.offload.blocks import Block
from kimi_k3.offload.buffers import Buffer
from kimi_k3.offload.files import File

THREADS = 4
PIECE_BYTES = 32 << 20  # more than an expert, and little enough that an urgent read soon gets its turn


class Urgency(IntEnum):
    DEMAND = 0  # an expert that the layer is waiting for
    BACKBONE = 1  # certain to be needed, and what keeps the disk busy between demands
    GUESS = 2


@dataclass(eq=False)
class Read:
    """A block on its way into a buffer."""

    block: Block
    buffer: Buffer
    pieces: list[futures.Future[None]]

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
        return self.block.nbytes * sum(not piece.cancel() for piece in self.pieces) // len(self.pieces)

    def abandon(self) -> int:
        """Cancel, and wait until the buffer is left alone."""
        wasted = self.cancel()
        futures.wait([piece for piece in self.pieces if not piece.cancelled()])
        return wasted


class Reader:
    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(THREADS, "kimi-k3-read")
        self._queue: list[tuple[Urgency, int, futures.Future[None], File, int, int, Buffer]] = []
        self._arrival = itertools.count()
        self._lock = threading.Lock()

    def start(self, block: Block, buffer: Buffer, urgency: Urgency) -> Read:
        read = Read(block, buffer, [])
        for extent in block.extents:
            for start in range(extent.start, extent.stop, PIECE_BYTES):
                stop, target = min(start + PIECE_BYTES, extent.stop), buffer[extent.position + start - extent.start :]
                piece: futures.Future[None] = futures.Future()
                read.pieces.append(piece)
                with self._lock:
                    heapq.heappush(self._queue, (urgency, next(self._arrival), piece, extent.file, start, stop, target))
                self._pool.submit(self._read_most_urgent)
        return read

    def _read_most_urgent(self) -> None:
        with self._lock:
            _, _, piece, file, start, stop, target = heapq.heappop(self._queue)
        if piece.set_running_or_notify_cancel():
            try:
                file.read(start, stop, target)
            except Exception as error:
                piece.set_exception(error)
            else:
                piece.set_result(None)
