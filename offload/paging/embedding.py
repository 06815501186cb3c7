"""The embedding's rows: read when a pass needs them, unless the plan keeps the whole table in host memory."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.disk.buffers import PAGE, allocate, page_ceil
from kimi_k3.offload.paging.traffic import Traffic

READERS = 8  # a row is a small read, whose time is nearly all waiting
MANY_ROWS = 1024  # of so many, those that lie close are read together with the rows between them
CLOSE_ROWS = 8  # reading these takes about as long as asking for one
BAND_ROWS = 64  # the most in one read


class Embedding:
    def __init__(self, table: Tensor, traffic: Traffic) -> None:
        self._table, self._traffic = table, traffic
        self._pool = ThreadPoolExecutor(READERS, "kimi-k3-read")
        self.resident: NDArray[Any] | None = None

    def keep(self, is_resident: bool) -> None:
        if not is_resident:
            self.resident = None
        elif self.resident is None:
            self.resident = self.read(np.arange(self._table.shape[0]))

    def read(self, tokens: NDArray[np.integer]) -> NDArray[Any]:
        """The rows of distinct tokens, given in ascending order."""
        if self.resident is not None:
            return self.resident[tokens]
        table = self._table
        rows = np.empty((len(tokens), table.shape[1]), table.dtype)
        row_bytes = rows.itemsize * rows.shape[1]

        def read_runs(runs: list[tuple[int, int]]) -> int:
            buffer, size = allocate(page_ceil(PAGE + BAND_ROWS * row_bytes)), 0
            for start, stop in runs:
                places = tokens[start:stop] - tokens[start]
                band = table.rows(int(tokens[start]), int(tokens[stop - 1]) + 1)
                rows[start:stop] = band.read(buffer)[places]
                size += band.nbytes
            return size

        runs = _runs(tokens)
        shares = [runs[reader::READERS] for reader in range(min(READERS, len(runs)))]
        try:
            size = sum((self._pool.map if shares[1:] else map)(read_runs, shares))
        except K3Error as error:
            raise K3Error(f"Reading the embedding: {error}") from error
        self._traffic.embedding_bytes += size
        self._traffic.count_drive(table.file.drive, size)
        return rows

    def close(self) -> None:
        self._pool.shutdown()


def _runs(tokens: NDArray[np.integer]) -> list[tuple[int, int]]:
    """Where each read's tokens start and stop, among them all."""
    is_apart = np.diff(tokens) > (CLOSE_ROWS if len(tokens) >= MANY_ROWS else 1)
    starts = np.flatnonzero(is_apart | (np.diff(tokens // BAND_ROWS) > 0)) + 1
    return list(pairwise([0, *starts.tolist(), len(tokens)])) if len(tokens) else []
