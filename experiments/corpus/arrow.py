"""The rows of Arrow's tables (Parquet, `.arrow`, a DataFrame or a `datasets.Dataset`), as they were written.

A table has one type for a whole column. So each object in it gets the keys of all the others, with nulls, and an
integer beside fractions becomes a float. Both are undone here, or a row's tokens would depend on its neighbours.
"""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.files import DataFile, reading
from kimi_k3.offload.disk.tables import open_table

BATCH_ROWS = 256
EXACT_INTEGERS = 2**53  # that a float64 holds

Record = dict[str, Any]


class FromTable(dict[str, Any]):
    """An object whose keys are in the order of its column, which may not be the order in which they were written."""


def read_rows(file: DataFile) -> Iterator[Record]:
    if file.compression:
        raise K3Error(f"{file.path} is compressed. Unpack it first.")
    with reading(file):
        if file.kind in (".parquet", ".pq"):
            batches = open_table(file.path, pre_buffer=False, buffer_size=1 << 20).iter_batches(BATCH_ROWS)
        else:
            batches = _ipc_batches(pa.OSFile(os.fsencode(file.path)))
        yield from _rows(str(file.path), batches)


def python_rows(rows: Any) -> Iterable[Any]:
    """A DataFrame would iterate over its columns' names. A `Dataset` decodes its own JSON and images."""
    if hasattr(rows, "features") and hasattr(rows, "with_format"):
        schema = rows.features and rows.features.arrow_schema
        kinds = {field.name: field.type for field in schema or ()}
        return ({name: _restored(value, kinds.get(name), True) for name, value in row.items()} for row in rows)
    if hasattr(rows, "__arrow_c_stream__") and hasattr(rows, "columns"):
        try:
            return _rows("The corpus", pa.table(rows).to_batches())
        except pa.ArrowException as error:
            raise K3Error(f"The corpus is not a table that Arrow can hold: {error!s:.200}. Give its rows.") from error
    return rows


def without_nulls(value: Any) -> Any:
    """For a value whose table is not at hand."""
    return _restored(value, None, True)


def _ipc_batches(source: pa.NativeFile) -> Iterable[pa.RecordBatch]:
    """Arrow has two formats under one suffix, and a reader for each. `datasets` writes the stream."""
    is_stream = source.read(6) != b"ARROW1"
    source.seek(0)
    if is_stream:
        return pa.ipc.open_stream(source)
    table = pa.ipc.open_file(source)
    return map(table.get_batch, range(table.num_record_batches))


def _rows(name: str, batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    number = 0
    for batch in batches:
        if len(set(batch.schema.names)) < batch.num_columns:
            raise K3Error(f"{name} has two columns of one name. Rename one.")
        nested = {field.name: field.type for field in batch.schema if _has_objects(field.type)}
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                number += 1
                try:
                    row |= {column: _restored(row[column], kind, False) for column, kind in nested.items()}
                except (ValueError, RecursionError) as error:
                    raise K3Error(f"{name}, row {number}: a column of JSON holds something else.") from error
                yield row


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _has_objects(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) or _is_json(kind):
        return True
    return any(_has_objects(kind.field(place).type) for place in range(kind.num_fields))


def _restored(value: Any, kind: Any, is_decoded: bool) -> Any:
    """A column of JSON holds each value as it was written, nulls and all. With no `kind`, there is no such column."""
    if _is_json(kind):
        return value if is_decoded or value is None else json.loads(value)
    if kind is not None and pa.types.is_map(kind) and value is not None:
        return {key: _restored(item, kind.item_type, is_decoded) for key, item in value}
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in kind} if kind is not None and pa.types.is_struct(kind) else {}
        given = ((key, item) for key, item in value.items() if item is not None)
        return FromTable((key, _restored(item, kinds.get(key), is_decoded)) for key, item in given)
    if isinstance(value, list) and (kind is None or _has_objects(kind) or any(isinstance(v, float) for v in value)):
        return [_restored(item, getattr(kind, "value_type", None), is_decoded) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < EXACT_INTEGERS else value
