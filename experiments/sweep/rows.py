"""A corpus as people have it (text files, JSON Lines, Parquet, images), as rows of text or token ids."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from absl import logging
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.images import Image
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.disk.tables import open_table
from kimi_k3.offload.generation.prompts import is_url, open_images
from kimi_k3.text.tokenizer import MAX_SLICE

DEFAULT_DOMAIN = "default"
MAX_BYTES = 1_000_000_000
JSON_LINES, PARQUET, TABLES = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq"), (".csv", ".tsv", ".xlsx")
IMAGES = (".png", ".jpg", ".jpeg", ".webp")
COLUMNS = ("text", "ids", "image", "images")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


@dataclass(frozen=True)
class Row:
    content: str | NDArray[np.int32] | Path  # a text file is left on the disk until it is encoded
    domain: str
    source: str
    images: tuple[Image, ...] = ()


def all_rows(path: Path, model: Checkpoint) -> Iterator[Row]:
    """An image's file is a row by itself, unless another row shows that image."""
    shown, size = set[str](), 0
    for file, domain in sorted(_files(path), key=lambda found: found[0].suffix.lower() in IMAGES):
        for row in _rows(file, domain, model):
            if file.suffix.lower() not in IMAGES or row.images[0].digest not in shown:
                yield row
                shown.update(image.digest for image in row.images)
                _require_small(path, size := size + sum(len(image.data) for image in row.images))


def _files(path: Path) -> list[tuple[Path, str]]:
    """Each file with the domain that its subfolder gives it. Hidden files and studies' results are left out."""
    if not path.exists():
        raise K3Error(f"There is no corpus {path}.")
    files = [(path, DEFAULT_DOMAIN)]
    if path.is_dir():
        found = sorted(file.relative_to(path) for file in _walk(path, frozenset()))
        shown = [file for file in found if not any(part.startswith(".") for part in file.parts)]
        studies = {file.parent for file in found if file.name == ".lock" and file.with_name("settings.json") in found}
        shown = [file for file in shown if studies.isdisjoint(file.parents)]
        files = [(path / file, file.parts[0] if file.parts[1:] else DEFAULT_DOMAIN) for file in shown]
    _require_small(path, sum(file.stat().st_size for file, _ in files if file.exists()))
    return files


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back to a folder that is being read, or to one that holds it."""
    above |= {folder.resolve()}
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise K3Error(f"{folder} could not be read: {error.strerror}.") from error
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif any(inner.is_relative_to(entry.resolve()) for inner in above):
            logging.warning("%s is a loop of symbolic links, and is left out.", entry)
        elif not entry.name.startswith("."):
            yield from _walk(entry, above)


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise K3Error(
            f"{path} holds {format_size(size)}; a corpus's limit is {format_size(MAX_BYTES)}. Give a part of it."
        )


def _rows(file: Path, domain: str, model: Checkpoint) -> Iterator[Row]:
    suffix = file.suffix.lower()
    if suffix in TABLES:
        raise K3Error(f"{file} is a spreadsheet. Save it as JSON Lines or Parquet, with a column named text.")
    if suffix in COMPRESSED:
        raise K3Error(f"{file} is compressed. Unpack it first.")
    if suffix in IMAGES:
        yield from _row({"image": file.name}, domain, str(file), file, model)
        return
    if suffix in PARQUET:
        try:
            yield from _parquet_rows(file, domain, model)
        except (OSError, pa.ArrowException) as error:
            raise K3Error(f"{file} could not be read: {error}") from error
        return
    if suffix not in JSON_LINES:
        if sum(not text.isspace() for text in read_text(file, by_line=False)):
            yield Row(file, printable(domain), printable(str(file)))
        return
    for number, line in enumerate(read_text(file, by_line=True), 1):
        try:
            fields = json.loads(line) if line.strip() else {"text": ""}
        except (ValueError, RecursionError) as error:
            raise K3Error(
                f"{file}, line {number}: not valid JSON Lines. Each line must hold one whole object."
            ) from error
        yield from _row(fields, domain, f"{file}, line {number}", file, model)


def read_text(file: Path, by_line: bool) -> Iterator[str]:
    """Lines, or the slices at which the tokenizer cuts a text anyway. Bytes that are not UTF-8 become surrogates."""
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            line = 1
            for text in stream if by_line else iter(lambda: stream.read(MAX_SLICE), ""):
                if bad := re.search("[\udc80-\udcff]", text):
                    line += text.count("\n", 0, bad.start())
                    raise K3Error(f"{file}, line {line}: not UTF-8 text. Save the file as UTF-8.")
                if "\0" in text:
                    raise K3Error(f"{file} has NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
                line += text.count("\n")
                yield text
    except OSError as error:
        raise K3Error(f"{file} could not be read: {error.strerror}.") from error


def _parquet_rows(file: Path, domain: str, model: Checkpoint) -> Iterator[Row]:
    table = open_table(file)
    _require_small(file, sum(table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)))
    columns = [name for name in table.schema_arrow.names if name.strip().lower() in (*COLUMNS, "domain")]
    if not set(COLUMNS) & {name.strip().lower() for name in columns}:
        raise K3Error(f"{file} needs a column `text` or `ids`, or `image`, and has {table.schema_arrow.names!r:.200}.")
    rows = (row for batch in table.iter_batches(1024, columns=columns) for row in batch.to_pylist())
    for number, fields in enumerate(rows, 1):
        yield from _row(fields, domain, f"{file}, row {number}", file, model)


def _row(fields: Any, domain: str, source: str, file: Path, model: Checkpoint) -> Iterator[Row]:
    """The checked row, or nothing if it is empty."""
    fields = {key.strip().lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}
    if fields.keys().isdisjoint(COLUMNS):
        raise K3Error(f"{source}: a row must be an object with `text` or `ids`, or `image`.")
    text, ids, named = fields.get("text"), fields.get("ids"), fields.get("domain")
    if isinstance(named, list | dict):
        raise K3Error(f"{source}: `domain` must be a name.")
    domain = printable(str("" if named is None else named).strip() or domain)
    try:
        images = tuple(open_images(model, _image_sources(fields.get("images") or fields.get("image"), file)))
    except K3Error as error:
        raise K3Error(f"{source}: {error}") from error
    if ids is not None:
        if not isinstance(ids, list) or not all(type(token) is int for token in ids):
            raise K3Error(f"{source}: `ids` must be a list of integers.")
        if not all(0 <= token < model.config.vocabulary for token in ids):
            raise K3Error(f"{source}: an id is out of range; this model has ids 0 to {model.config.vocabulary - 1}.")
        yield from [Row(np.array(ids, np.int32), domain, printable(source), images)] if ids else []
    elif text is not None and not isinstance(text, str):
        raise K3Error(f"{source}: `text` must be a string.")
    elif images or (text and text.strip()):
        yield Row(text or "", domain, printable(source), images)


def _image_sources(given: Any, file: Path) -> Iterator[Any]:
    """A path is from the file's folder. `datasets` stores an image as a record of its bytes and its path."""
    for source in given if isinstance(given, list) else [given] * bool(given):
        source = source.get("bytes") or source.get("path") if isinstance(source, dict) else source
        yield file.parent / source if isinstance(source, str) and not is_url(source) else source


def printable(name: str) -> str:
    """Without the lone surrogates that JSON and file names can hold, and Parquet cannot."""
    return name.encode(errors="replace").decode()
