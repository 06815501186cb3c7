"""Writing Parquet files."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kimi_k3.offload.disk.files import write_atomically

ROW_GROUP = 1 << 15  # rows; a reader holds one group in memory


def write_table(path: Path, pieces: Iterable[pa.Table], schema: pa.Schema, metadata: Mapping[str, str]) -> None:
    """Write tables one after another, holding only one at a time."""
    with write_atomically(path) as file, pq.ParquetWriter(file, schema.with_metadata(metadata)) as writer:
        for piece in pieces:
            writer.write_table(piece, ROW_GROUP)
