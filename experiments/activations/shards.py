"""The shards of a corpus's captures. Their layout is fixed at the start, however the waves then fall."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.store import VERSION, Store
from kimi_k3.offload.checkpoint.shards import Form, Shard
from kimi_k3.offload.disk.writing import require_space, sync, sync_path, write_atomically

FORMAT = "kimi-k3-captures"
SHARD_BYTES = 4_000_000_000


class ShardStore(Store):
    """A wave's rows are written in place, into shards that stay in `progress/` until all are whole."""

    def lay_out(self, forms: Mapping[str, Form], counts: NDArray[np.intp]) -> None:
        """`forms` are those of one token, and `counts` the captured tokens of each document."""
        self._starts, total = np.cumsum(counts) - counts, int(counts.sum())
        token_bytes = sum(dtype.itemsize * int(np.prod(shape)) for dtype, shape in forms.values())
        self.nbytes, self.shard_rows = total * token_bytes, max(1, SHARD_BYTES // max(1, token_bytes))
        self.shards = []
        for number, first in enumerate(range(0, total, self.shard_rows)):
            own = {key: (dtype, (min(self.shard_rows, total - first), *shape)) for key, (dtype, shape) in forms.items()}
            metadata = {"format": FORMAT, "version": str(VERSION), "first_row": str(first)}
            self.shards.append(Shard(self._work / f"shard-{number:05}.safetensors", own, metadata))

    def begin(self) -> None:
        """Make the shards, or find those of the run that is resumed."""
        if self.saves.latest():
            if lost := [own for own in self.shards if not (own.is_written() or self._final(own).exists())]:
                raise K3Error(f"{self._final(lost[0])} is lost. Delete {self._work} to capture again.")
            return
        require_space(self.out, self.nbytes, "the captures", "Give fewer sites or --max_tokens, or another --out.")
        for shard in self.shards:
            with write_atomically(shard.path) as file:
                file.write(shard.header)
                file.truncate(shard.size)

    def add_part(self, name: str, layer: int, first_document: int, table: pa.Table) -> None:
        """The table has every captured token of a wave, in order, with its value's bytes."""
        row, values = int(self._starts[first_document]), table["value"].combine_chunks()
        size = values.type.byte_width
        data = memoryview(values.buffers()[1])[values.offset * size :][: len(values) * size]
        while data:
            shard, place = self.shards[row // self.shard_rows], row % self.shard_rows
            count = min(self.shard_rows - place, len(data) // size)
            try:
                with shard.path.open("r+b") as file:
                    file.seek(shard.tensors[name].offset + place * size)
                    file.write(data[: count * size])
                    file.flush()
                    sync(file.fileno())
            except OSError as error:
                raise K3Error(f"Cannot write {shard.path}: {error.strerror}. The same command resumes.") from error
            row, data = row + count, data[count * size :]

    def finish(self) -> None:
        for shard in self.shards:
            if os.path.lexists(shard.path):
                shard.path.replace(self._final(shard))
        sync_path(self.out)

    def _final(self, shard: Shard) -> Path:
        return self.out / shard.path.name
