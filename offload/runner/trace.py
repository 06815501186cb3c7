"""Writing routing traces: a Parquet row for each token in each MoE layer, sorted by layer, document and position."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.tables import write_table
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.spec import Variant

FORMAT, VERSION = "kimi-k3-trace", 1
SCHEMA = pa.schema(
    {
        "document": pa.int32(),
        "domain": pa.string(),
        "position": pa.int32(),
        "token": pa.int32(),
        "layer": pa.int32(),
        "ids": pa.list_(pa.int32()),
        "weights": pa.list_(pa.float32()),
        "margin": pa.float32(),
        "saliency": pa.list_(pa.float32()),
        "guess": pa.list_(pa.int32()),
    }
)


def margins(chunk: Chunk) -> NDArray[np.float32]:
    """The k-th selection score less the next one: how near each token came to another route."""
    assert chunk.routing is not None
    ranked, k = -np.sort(-np.asarray(chunk.routing.scores.selection)[: len(chunk.ids)]), chunk.routing.ids.shape[1]
    return (ranked[:, k - 1] - ranked[:, k] if k < ranked.shape[1] else np.full(len(ranked), np.inf)).astype(np.float32)


def trace_rows(layer: int, chunk: Chunk, document: int, domain: str) -> pa.Table:
    assert chunk.routing is not None
    count = len(chunk.ids)

    def lists(values: Any) -> pa.Array:
        values = np.array(values)[:count]
        return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * values.shape[1], values.ravel())

    columns = [
        np.full(count, document),
        pa.repeat(domain, count),
        chunk.position + np.arange(count),
        chunk.ids,
        np.full(count, layer),
        lists(chunk.routing.ids),
        lists(chunk.routing.weights),
        margins(chunk),
        lists(chunk.saliency),
        pa.nulls(count) if chunk.guess is None else lists(chunk.guess),
    ]
    return pa.table(columns, SCHEMA.names).cast(SCHEMA)


def write_trace(path: Path, tables: Iterable[pa.Table], index: WeightIndex, variant: Variant) -> None:
    config = index.config
    about = {
        "layers": config.moe_layers,
        "experts": config.moe.experts,
        "top_k": variant.top_k,
        "expert_bytes": index.expert(config.moe_layers[0], 0).nbytes if config.moe_layers else 0,
        "variant": asdict(variant),
    }
    write_table(path, tables, SCHEMA, {"format": FORMAT, "version": str(VERSION), "model": json.dumps(about)})


class _Recorder(Observer):
    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine, self._requests = engine, requests
        self.rows: dict[tuple[int, int], list[pa.RecordBatch]] = {}

    def on_layer(self, layer: int, chunk: Chunk) -> None:
        if chunk.routing is not None:
            document = self._requests.index(self._engine.flight_of(chunk).request)
            if chunk.position == 0:  # also when a request starts again
                self.rows[layer, document] = []
            rows = self.rows[layer, document]
            rows += trace_rows(layer, chunk, document, "generated" if chunk.feed.decoding else "prompt").to_batches()
            if len(rows) > 64:  # a batch of one row is mostly overhead
                rows[:] = pa.Table.from_batches(rows).combine_chunks().to_batches()


@contextlib.contextmanager
def recording(engine: Engine, requests: list[Request], path: Path) -> Iterator[None]:
    """Write the routes of a generation when it ends. Each prompt is a document."""
    for request in requests:
        request.traced = True
    engine.scheduler.observers.append(recorder := _Recorder(engine, requests))
    try:
        yield
    finally:
        engine.scheduler.observers.remove(recorder)
    tables = (pa.Table.from_batches(recorder.rows[key]) for key in sorted(recorder.rows))
    write_trace(path, tables, engine.scheduler.index, requests[0].variant)
