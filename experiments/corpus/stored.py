"""The documents that a study drew, as its `corpus.parquet`, with what they were drawn from."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kimi_k3.arguments import user_path
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.images import Image, PlacedImage
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.tables import open_table, write_table

FILE, FORMAT, VERSION = "corpus.parquet", "kimi-k3-corpus", 1
BATCH_DOCUMENTS = 256
IMAGE = pa.struct({"bytes": pa.large_binary(), "start": pa.int64(), "stop": pa.int64()})
SCHEMA = pa.schema(
    {
        "domain": pa.string(),
        "source": pa.string(),
        "group": pa.string(),
        "ids": pa.list_(pa.int32()),
        "scored": pa.list_(pa.bool_()),
        "images": pa.list_(IMAGE),
    }
)


class Origin(NamedTuple):
    """What documents were drawn from. No change to a reader or to the sampler changes it."""

    paths: list[str]
    options: dict[str, Any]
    sha256: str | None  # of the files' bytes, or of the rows
    image_files: dict[str, str]  # those that the drawn rows name, by their SHA-256

    @classmethod
    def of(cls, reading: Reading, documents: list[Document]) -> "Origin":
        named = reading.account.image_files
        shown = {placed.image.digest for document in documents for placed in document.images}
        images = {digest: os.fspath(named[digest]) for digest in sorted(shown & named.keys())}
        return cls(reading.paths, reading.options.described(), reading.digest(), images)

    def is_given_again(self, reading: Reading) -> bool:
        """Whether the same flags name the same data, or the same paths, whose files are all gone."""
        if not self.options.items() <= reading.options.described().items():
            return False
        if self.paths and self.paths == reading.paths and not any(user_path(p).exists() for p in self.paths):
            return True
        images = {digest: Path(path) for digest, path in self.image_files.items() if Path(path).is_file()}
        are_same = all(hashlib.sha256(path.read_bytes()).hexdigest() == digest for digest, path in images.items())
        return are_same and self.sha256 is not None and self.sha256 == reading.digest()


def write_documents(folder: Path, documents: list[Document], origin: Origin | None) -> None:
    def batches() -> Iterator[pa.Table]:
        rows = map(_row, documents)
        while batch := list(itertools.islice(rows, BATCH_DOCUMENTS)):
            yield pa.Table.from_pylist(batch, SCHEMA)

    metadata = {"format": FORMAT, "version": str(VERSION), "origin": json.dumps(origin and origin._asdict())}
    write_table(folder / FILE, batches(), SCHEMA, metadata)


def read_origin(folder: Path) -> Origin | None:
    found = json.loads(open_table(folder / FILE).schema_arrow.metadata[b"origin"])
    return found and Origin(**found)


def read_documents(contents: bytes, model: Checkpoint) -> list[Document]:
    batches = pq.ParquetFile(pa.BufferReader(contents)).iter_batches(BATCH_DOCUMENTS)
    return [_document(row, model) for batch in batches for row in batch.to_pylist()]


def _row(document: Document) -> dict[str, Any]:
    images = [{"bytes": p.image.data, "start": p.start, "stop": p.stop} for p in document.images]
    return {name: getattr(document, name) for name in SCHEMA.names} | {"images": images}


def _document(row: dict[str, Any], model: Checkpoint) -> Document:
    images = (PlacedImage(Image.from_bytes(p["bytes"]), model.vision, p["start"], p["stop"]) for p in row["images"])
    scored = None if row["scored"] is None else np.array(row["scored"], bool)
    return Document(np.array(row["ids"], np.int32), row["domain"], row["source"], tuple(images), scored, row["group"])
