"""The records of a file or of a Python iterable, each with its place. Only a JSON array is held whole."""

import contextlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.csv

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.files import DataFile
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.disk.tables import open_table
from kimi_k3.text.tokenizer import MAX_SLICE

MAX_VALUE_BYTES = 1_000_000_000  # of a line, or of a JSON array
CSV_BLOCK_BYTES = 1 << 24  # and so the most in one of its rows
BATCH_ROWS = 256

Records = Iterator[tuple[str, Any]]


def read_records(file: DataFile) -> Records:
    if file.kind in (".jsonl", ".ndjson"):
        return _json_lines(file, read_text(file, by_line=True))
    return _json(file) if file.kind == ".json" else _numbered(str(file.path), _table_rows(file))


def python_records(rows: Iterable[Any]) -> Records:
    """A DataFrame would iterate over its columns' names, so it is read as Arrow."""
    if isinstance(rows, Mapping):
        raise K3Error(f"The corpus is a dict with the keys {list(rows)!r:.120}. Give one split, or a list of rows.")
    if hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "columns"):
        rows = _batch_rows(pa.table(rows).to_batches())
    return _numbered("the corpus", rows)


def read_text(file: DataFile, by_line: bool) -> Iterator[str]:
    """Lines, or the slices at which the tokenizer cuts a text anyway. Bytes that are not UTF-8 become surrogates."""
    with _reading(file), io.TextIOWrapper(_open(file), encoding="utf-8-sig", errors="surrogateescape") as stream:
        line = 1
        for text in iter(lambda: stream.readline(MAX_VALUE_BYTES) if by_line else stream.read(MAX_SLICE), ""):
            if bad := not text.isascii() and re.search("[\udc80-\udcff]", text):
                line += text.count("\n", 0, bad.start())
                raise K3Error(f"{file.path}, line {line}: not UTF-8 text. Save the file as UTF-8.")
            if "\0" in text:
                raise K3Error(f"{file.path} has NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
            line += text.count("\n")
            yield text


def _open(file: DataFile) -> Any:
    raw = file.path.open("rb")
    return pa.CompressedInputStream(raw, file.compression) if file.compression else raw


@contextlib.contextmanager
def _reading(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        hint = " It must be UTF-8, with commas or in a .tsv tabs, and its header first." * (
            file.kind in (".csv", ".tsv")
        )
        raise K3Error(f"{file.path} could not be read: {cause.rstrip('.'):.200}.{hint}") from error


def _numbered(name: str, rows: Iterable[Any]) -> Records:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(file: DataFile, lines: Iterable[str]) -> Records:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{file.path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise K3Error(
                f"{file.path}, line {number}: not valid JSON Lines. Each line must hold one whole object."
            ) from error


def _json(file: DataFile) -> Records:
    """Data sets give this suffix both to JSON Lines, whose first line is a whole object, and to one value."""
    lines, texts, size = read_text(file, by_line=True), list[str](), 0
    for line in lines:
        texts.append(line)
        if size == 0 and line.lstrip().startswith("{") and line.rstrip().endswith("}"):
            yield from _json_lines(file, itertools.chain(texts, lines))
            return
        if (size := size + len(line.strip())) >= MAX_VALUE_BYTES - 1:
            raise K3Error(f"{file.path} is past the limit of {format_size(MAX_VALUE_BYTES)} for JSON. Use JSON Lines.")
    try:
        value = json.loads("".join(texts)) if size else []
    except (ValueError, RecursionError) as error:
        raise K3Error(f"{file.path} is not valid JSON: {error}.") from error
    yield from _numbered(str(file.path), value if isinstance(value, list) else [value])


def _table_rows(file: DataFile) -> Iterator[dict[str, Any]]:
    with _reading(file):
        if file.kind in (".csv", ".tsv"):
            for number, row in enumerate(_batch_rows(_csv_batches(file)), 1):
                if file.kind == ".tsv" and any("\t" in value and "\n" in value for value in row.values()):
                    raise K3Error(
                        f"{file.path}, row {number}: a value that begins with a quote runs on into the next rows. "
                        "Quote it as in CSV, or save the table as JSON Lines."
                    )
                yield {name: re.sub(r"\r\n?", "\n", value) or None for name, value in row.items()}
        elif file.compression:
            raise K3Error(f"{file.path} is compressed. Unpack it first.")
        elif file.kind in (".parquet", ".pq"):
            table = open_table(file.path, pre_buffer=False, buffer_size=1 << 20)
            yield from _batch_rows(table.iter_batches(BATCH_ROWS))
        else:
            yield from _batch_rows(_arrow_batches(file))


def _csv_batches(file: DataFile) -> Iterator[pa.RecordBatch]:
    """Every column is text, or one of digits would become numbers."""
    options = {
        "read_options": pa.csv.ReadOptions(block_size=CSV_BLOCK_BYTES, use_threads=False),
        "parse_options": pa.csv.ParseOptions(
            delimiter="\t" if file.kind == ".tsv" else ",",
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
        ),
    }
    names = pa.csv.open_csv(_arrow_input(file), **options).schema.names
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    return pa.csv.open_csv(_arrow_input(file), **options, convert_options=as_text)


def _arrow_batches(file: DataFile) -> Iterator[pa.RecordBatch]:
    """Arrow has two formats under one suffix. `datasets` writes the stream."""
    try:
        table = pa.ipc.open_file(_arrow_input(file))
    except pa.ArrowInvalid:
        return pa.ipc.open_stream(_arrow_input(file))
    return map(table.get_batch, range(table.num_record_batches))


def _arrow_input(file: DataFile) -> Any:
    return pa.input_stream(pa.OSFile(os.fsencode(file.path)), compression=file.compression)


def _batch_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(start, BATCH_ROWS).to_pylist()
