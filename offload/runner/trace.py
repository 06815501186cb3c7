"""Writing routing traces: a Parquet row for each token in each MoE layer, sorted by layer, document and position."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.offload.checkpoint.identity import origin_of
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.replacing import require_replaceable
from kimi_k3.offload.disk.tables import open_table, write_table
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures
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
SITES = frozenset({"expert_ids", "expert_weights", "router_selection", "expert_norms", "lookahead_ids"})


def margins(chunk: Chunk, captured: Captures) -> NDArray[np.float32]:
    """The k-th selection score less the next one: how near each token came to another route."""
    ranked, k = -np.sort(-chunk.unpadded(captured["router_selection"])), captured["expert_ids"].shape[1]
    return (ranked[:, k - 1] - ranked[:, k] if k < ranked.shape[1] else np.full(len(ranked), np.inf)).astype(np.float32)


def trace_rows(layer: int, chunk: Chunk, captured: Captures, document: int, domain: str) -> pa.Table:
    count = len(chunk.ids)

    def lists(site: str) -> pa.Array:
        values = chunk.unpadded(captured[site])
        return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * values.shape[1], values.ravel())

    columns = {
        "document": np.full(count, document),
        "domain": pa.repeat(domain, count),
        "position": chunk.position + np.arange(count),
        "token": chunk.ids,
        "layer": np.full(count, layer),
        "ids": lists("expert_ids"),
        "weights": lists("expert_weights"),
        "margin": margins(chunk, captured),
        "saliency": lists("expert_norms"),
        "guess": lists("lookahead_ids") if "lookahead_ids" in captured else pa.nulls(count),
    }
    return pa.table(columns).cast(SCHEMA)


def require_place_for_trace(path: Path) -> None:
    require_replaceable(path, FORMAT, lambda: open_table(path).schema_arrow.metadata[b"format"].decode())


def write_trace(
    path: Path, tables: Iterable[pa.Table], index: WeightIndex, variant: Variant, has_weights: bool = True
) -> None:
    config = index.config
    about: dict[str, Any] = {"layers": config.moe_layers, "experts": config.moe.experts, "top_k": variant.top_k}
    about |= {"expert_bytes": index.expert_bytes, "variant": asdict(variant)}
    about |= {"first_layers": index.first_layers} if index.first_layers else {}
    about |= {"experts_by_layer": config.moe.experts_by_layer} if config.moe.experts_by_layer else {}
    about["origin"] = origin_of(index)._asdict() if has_weights else None
    write_table(path, tables, SCHEMA, {"format": FORMAT, "version": str(VERSION), "model": json.dumps(about)})
