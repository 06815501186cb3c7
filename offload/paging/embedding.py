"""The embedding's rows: read when a pass needs them, unless the plan keeps the whole table in host memory."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.paging.traffic import Traffic

READERS = 8  # a row is a small read, whose time is nearly all waiting
MANY_ROWS, BAND_ROWS = 1024, 64  # of so many, those in one band are read together with the rows between them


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
        table, rows = self._table, np.empty((len(tokens), self._table.shape[1]), self._table.dtype)
        bands = tokens // BAND_ROWS if len(tokens) >= MANY_ROWS else tokens
        firsts = np.unique(bands, return_index=True)[1].tolist()

        def read_band(start: int, stop: int) -> int:
            band = table.rows(first := int(tokens[start]), int(tokens[stop - 1]) + 1)
            rows[start:stop] = band.read()[tokens[start:stop] - first]
            return band.nbytes

        try:
            size = sum((self._pool.map if firsts[1:] else map)(read_band, firsts, [*firsts[1:], len(tokens)]))
        except K3Error as error:
            raise K3Error(f"Reading the embedding: {error}") from error
        self._traffic.embedding_bytes += size
        self._traffic.count_drive(table.file.drive, size)
        return rows

    def close(self) -> None:
        self._pool.shutdown()
