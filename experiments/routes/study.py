"""Record which experts each token chooses, and study the record."""

import hashlib
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.routes.analysis import analyse
from kimi_k3.experiments.routes.report import overall, routing_report
from kimi_k3.experiments.routes.traces import Trace, open_trace
from kimi_k3.experiments.sweep.arms import MASK_FORMAT, MASK_VERSION, Arm
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.corpus import Document
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.study import SEQ_LEN, PathLike, Result, Study, publish
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.trace import SITES, trace_rows, write_trace
from kimi_k3.text.tokenizer import Tokenizer

MASK_SHARE = 0.25
DISK_RATE = "3GB"


@checked
def routing(
    model: ModelName = NANO,
    corpus: PathLike | None = None,
    *,
    out: PathLike,
    trace: PathLike | None = None,
    mask_share: float = MASK_SHARE,
    disk_rate: str | int = DISK_RATE,
    top_k: int | None = None,
    seq_len: int = SEQ_LEN,
    max_tokens: int | None = None,
    numerics: str = "exact",
    backbone: str = "original",
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Write `trace.parquet` for a corpus and analyse it; or, given `trace`, analyse that without any model."""
    if not 0 <= mask_share < 1 or not (rate := parse_size(disk_rate)):
        raise K3Error("mask_share must be from 0 to below 1, and disk_rate above 0.")
    if trace is not None:
        if (corpus, max_tokens, top_k) != (None, None, None):
            raise K3Error("A trace is analysed as it is: leave out --corpus, --max_tokens and --top_k, or --trace.")
        if machine.get("coordinator"):
            raise K3Error("A trace is analysed by one process. Leave out --coordinator.")
        opened, store = open_trace(user_path(trace)), Store(user_path(out))
        with opened.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        with store.claim({"study": "routing", "trace": digest}):
            return _conclude(store, opened, {"trace": {"sha256": digest}, "disk_bytes": 0}, mask_share, rate, None, {})

    study = Study("routing", model, out, progress, machine)
    if not study.config.moe_layers:
        raise K3Error("This model has no routed experts.")
    study.read(corpus, seq_len, max_tokens)

    def write() -> Result:
        del study.summary["arms"]
        path, tokenizer = study.store.out / "trace.parquet", study.checkpoint.tokenizer
        write_trace(path, study.store.parts("trace"), study.index, study.runtime.variant(spec))
        study.runtime.terminal.say("Analysing the trace")
        tables = {"documents": study.documents_table()}
        return _conclude(study.store, open_trace(path), study.summary, mask_share, rate, tokenizer, tables)

    with study.open():
        spec = study.runtime.spec.changed(study.config, numerics, backbone, top_k)
        with study.sweep([Arm(f"k={spec.top_k}", spec)], [_TraceCollector(study.documents)]):
            return study.conclude(write)


@dataclass
class _TraceCollector(Collector):
    documents: list[Document]
    sites = SITES

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        routed = ((place, values) for place, values in captured.items() if "expert_ids" in values)
        rows = [trace_rows(layer, p.chunk, own, p.document, self.documents[p.document].domain) for p, own in routed]
        return {"trace": rows}


def _conclude(
    store: Store,
    trace: Trace,
    summary: dict[str, Any],
    mask_share: float,
    disk_rate: int,
    tokenizer: Tokenizer | None,
    tables: dict[str, pa.Table],
) -> Result:
    tokens, found = analyse(trace, disk_rate)
    if not found["experts"]["saliency"].null_count:
        saliency = found["experts"]["saliency"].to_numpy().reshape(-1, trace.experts)
        count = min(math.floor(mask_share * trace.experts), trace.experts - trace.top_k)
        masked = dict(zip(trace.layers, np.sort(np.argsort(saliency, kind="stable")[:, :count]).tolist(), strict=True))
        store.write_json("mask.json", {"format": MASK_FORMAT, "version": MASK_VERSION, "masked": masked})
    about = {"path": str(trace.path), "tokens": tokens, "experts": trace.experts, "top_k": trace.top_k}
    summary["trace"] = summary.get("trace", {}) | about | {"variant": trace.variant}
    summary |= {"mask_share": mask_share, "disk_rate": disk_rate, "figures": overall(found)}
    draw = partial(routing_report, trace, tokens, found, disk_rate, tokenizer)
    return publish(store, "routing", summary, tables | found, draw)
