"""A long trace of the shape that K3 gives, on which to measure the analysis."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.bench.synthetic import K3, Pool
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.tables import ROW_GROUP
from kimi_k3.offload.runner.spec import Variant
from kimi_k3.offload.runner.trace import SCHEMA, write_trace

DOCUMENT_TOKENS = 2048


def write_random_trace(path: str | os.PathLike[str], tokens: int) -> None:
    """Random routes, the same in every layer. A million tokens take about 7 GB."""
    rng, k, stride = np.random.default_rng(0), K3.moe.top_k, K3.moe.experts // K3.moe.top_k

    def piece(rows: np.ndarray) -> pa.Table:
        def lists(values: np.ndarray) -> pa.Array:
            return pa.ListArray.from_arrays(np.arange(len(rows) + 1) * k, values.ravel())

        ids = lists(stride * np.arange(k) + rng.integers(stride, size=(len(rows), k)))
        weights, (document, position) = lists(rng.integers(1, 9, (len(rows), k)) / 72), np.divmod(rows, DOCUMENT_TOKENS)
        columns = [document, (document % 4).astype(str), position, rng.zipf(1.2, len(rows)) % K3.vocabulary, 0 * rows]
        return pa.table([*columns, ids, weights, rng.random(len(rows)), weights, ids], SCHEMA.names).cast(SCHEMA)

    def layers() -> Iterator[pa.Table]:
        pieces = [piece(np.arange(start, min(start + ROW_GROUP, tokens))) for start in range(0, tokens, ROW_GROUP)]
        for layer in K3.moe_layers:
            for table in pieces:
                yield table.set_column(SCHEMA.names.index("layer"), "layer", [np.full(len(table), layer, np.int32)])

    variant = Variant("exact", "original", k, "synthetic", "none", as_released=False)
    write_trace(Path(path), layers(), WeightIndex(K3, Pool(K3, "original").source), variant, has_weights=False)
