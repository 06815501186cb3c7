"""The records of a file or of a Python iterable, each with its place. Only a JSON array is held whole."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import arrow, delimited
from kimi_k3.experiments.corpus.files import DataFile, read_lines
from kimi_k3.offload.disk.sizes import format_size

MAX_VALUE_BYTES = 1_000_000_000  # of a line, or of a JSON array

Records = Iterator[tuple[str, Any]]


def read_records(file: DataFile) -> Records:
    match file.kind:
        case ".jsonl" | ".ndjson":
            return _json_lines(file, read_lines(file, MAX_VALUE_BYTES))
        case ".json":
            return _json(file)
        case ".csv" | ".tsv":
            return ((f"{file.path}, line {line}", row) for line, row in delimited.read_rows(file))
    return _numbered(str(file.path), arrow.read_rows(file))


def python_records(rows: Iterable[Any]) -> Records:
    if isinstance(rows, Mapping):
        raise K3Error(f"The corpus is a dict with the keys {list(rows)!r:.120}. Give one split, or a list of rows.")
    return _numbered("the corpus", arrow.python_rows(rows))


def _numbered(name: str, rows: Iterable[Any]) -> Records:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(file: DataFile, lines: Iterable[str]) -> Records:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield f"{file.path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise K3Error(
                f"{file.path}, line {number}: not valid JSON Lines. Each line must hold one whole object, in UTF-8."
            ) from error


def _json(file: DataFile) -> Records:
    """Data sets give this suffix both to JSON Lines, whose first line is a whole object, and to one value."""
    lines = read_lines(file, MAX_VALUE_BYTES)
    texts: list[str] = []
    size = 0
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
        raise K3Error(f"{file.path} is not valid JSON in UTF-8: {error}.") from error
    yield from _numbered(str(file.path), value if isinstance(value, list) else [value])
