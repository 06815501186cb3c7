"""Parquet files."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kimi_k3.offload.disk import seals
from kimi_k3.offload.disk.writing import write_atomically

ROW_GROUP = 1 << 15  # rows; a reader holds one group in memory


def write_table(path: Path, pieces: Iterable[pa.Table], schema: pa.Schema, metadata: Mapping[str, str]) -> None:
    """Write tables one after another, holding only one at a time."""
    with write_atomically(path) as file:
        with pq.ParquetWriter(file, schema.with_metadata(metadata)) as writer:
            for piece in pieces:
                writer.write_table(piece, ROW_GROUP)
            writer.add_key_value_metadata({seals.KEY: seals.BLANK})
        seals.seal(file)


def open_table(path: Path, **options: Any) -> pq.ParquetFile:
    """Given the path as text, pyarrow would take some names for addresses, and could not spell others."""
    return pq.ParquetFile(pa.OSFile(os.fsencode(path)), **options)
