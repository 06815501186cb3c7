"""Writing the values of sites for every token of a corpus."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.arguments import checked
from kimi_k3.captures import CaptureLike, Positions, check_positions
from kimi_k3.edit_lists import Edits
from kimi_k3.errors import K3Error
from kimi_k3.experiments.activations.shards import ShardStore
from kimi_k3.experiments.corpus.options import SEQ_LEN, Options
from kimi_k3.experiments.corpus.reading import Corpus
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.results import Result, publish, title_of
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload.checkpoint.folder import read_config
from kimi_k3.offload.checkpoint.places import NANO, ModelName, find_folders
from kimi_k3.offload.checkpoint.reach import layers_for, resolve_within
from kimi_k3.offload.checkpoint.shards import as_bytes
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.installer.opening import installed_layers
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.selection import Selection
from kimi_k3.router import Policy
from kimi_k3.symbolic.inputs import Inputs

HOST_COPIES = 4  # of a layer's values, on their way through tables into a shard


@checked
def capture(
    model: ModelName = NANO,
    corpus: Corpus | None = None,
    *,
    out: PathLike | None = None,
    sites: CaptureLike,
    positions: Positions = None,
    top_k: int | None = None,
    policy: Policy | str | None = None,
    edits: Edits = (),
    seq_len: int = SEQ_LEN,
    max_tokens: int | None = None,
    numerics: str = "exact",
    backbone: str = "original",
    column: str | None = None,
    prompt_column: str | None = None,
    ignore: str | Sequence[str] = (),
    join: bool = False,
    layers: int | None = None,
    plan: bool = False,
    disk_rate: str | int = DISK_RATE,
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Write safetensors shards with a tensor for each `NAME@LAYER`, and `tokens.parquet`, which says whose each row is.

    `positions` are those of each document; one that a document lacks is left out. With `layers`, only the first
    layers are opened. Without it, a model of which only those are there is opened as far as the sites need.
    """
    layers = _enough_layers(model, sites) if layers is None else layers
    study = Study("capture", model, out, progress, machine, plan, layers)
    if not (wanted := resolve_within(study.index, sites)):
        raise K3Error("No site is given. Name some, as in mlp_out@3-5,expert_ids.")
    if any(own.capture.positions is not None for own in wanted):
        raise K3Error("All sites share one index of tokens. Give `positions` to the study, and not to a Capture.")
    study.read(
        corpus,
        Options(
            seq_len=seq_len,
            max_tokens=max_tokens,
            column=column,
            prompt_column=prompt_column,
            ignore=ignore,
            join=join,
            score="all",
        ),
    )
    chosen = [_positions(positions, len(document.ids)) for document in study.documents]
    if not (counts := np.array(list(map(len, chosen)))).any():
        raise K3Error("No document has any of those positions.")
    study.store = store = ShardStore(study.store.out)
    with study.open():
        spec, settings = study.spec(numerics, backbone, top_k, policy, edits), study.runtime.settings
        longest = max(len(document.ids) for document in study.documents)
        selection, arms = Selection(study.config, spec, wanted, longest, settings.chunk_rows), [Arm("capture", spec)]
        selection.require_per_token(Inputs([document.ids for document in study.documents], set(counts.tolist())))
        store.lay_out(selection.forms, counts)
        size = (
            f"{counted(len(wanted), 'tensor')} for {counted(int(counts.sum()), 'token')}: {format_size(store.nbytes)}"
        )
        if plan:
            planned = study.plan(arms, [_Values(selection, chosen)], disk_rate)
            return replace(planned, text=f"{planned.text}\nIt would write {size}.")
        study.runtime.terminal.say(f"Capturing {size}, in {counted(len(store.shards), 'shard')}.")
        sweep = Sweep(study.runtime, study.documents, arms, [_Values(selection, chosen)])
        described = {key: {"dtype": dtype.name, "shape": shape} for key, (dtype, shape) in selection.forms.items()}
        digest = hashlib.sha256(np.concatenate([counts, *chosen]).astype("<i8").tobytes()).hexdigest()
        with study.claim(arms, selection, sites=described, positions=digest):
            settings.hosts.on_first(store.begin)
            study.run(sweep)
            return study.conclude(lambda: _conclude(study, store, chosen))


def _enough_layers(model: ModelName, sites: CaptureLike) -> int | None:
    """None for a whole model, and where the study is to refuse one that is not, or to plan for it."""
    try:
        present = installed_layers(model)
    except K3Error:
        return None
    needed = layers_for(read_config(find_folders(model)[0]), sites) if present else None
    return needed if needed and present and needed <= present else None


def _positions(positions: Positions, length: int) -> NDArray[np.intp]:
    if positions is None:
        return np.arange(length)
    given = np.array(check_positions(positions), np.intp)
    if isinstance(positions, slice):
        return np.arange(length)[positions]
    return np.unique(given[(-length <= given) & (given < length)] % length)


class _Values(Collector):
    def __init__(self, selection: Selection, positions: list[NDArray[np.intp]]) -> None:
        self._selection, self._positions = selection, positions
        self.sites, self.last_layer = (
            frozenset(f"{own.site}@{own.layer}" for own in selection.wanted),
            max(selection.by_layer),
        )
        on_host = max(sum(map(selection.token_bytes, own)) for own in selection.by_layer.values())
        self.row_bytes = selection.row_bytes + selection.pattern_bytes + HOST_COPIES * on_host

    def first_logit(self, length: int) -> int:
        return length

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        tables = defaultdict(list)
        for place, values in captured.items():
            chunk, positions = place.chunk, self._positions[place.document]
            rows = positions[(chunk.position <= positions) & (positions < chunk.stop)] - chunk.position
            for own in self._selection.by_layer.get(layer, ()) if len(rows) else ():
                data = pa.py_buffer(as_bytes(self._selection.take(own, chunk, values[own.site], rows).copy()))
                column = pa.Array.from_buffers(pa.binary(self._selection.token_bytes(own)), len(rows), [None, data])
                tables[own.key].append(pa.table({"document": np.full(len(rows), place.document), "value": column}))
        return tables


def _conclude(study: Study, store: ShardStore, chosen: list[NDArray[np.intp]]) -> Result:
    store.finish()
    documents = np.repeat(np.arange(len(chosen), dtype=np.int32), list(map(len, chosen)))
    shards, rows = np.divmod(np.arange(len(documents)), store.shard_rows)
    index = {
        "document": documents,
        "position": np.concatenate(chosen).astype(np.int32),
        "token": np.concatenate([document.ids[own] for document, own in zip(study.documents, chosen, strict=True)]),
        "domain": pa.array([document.domain for document in study.documents]).dictionary_encode().take(documents),
        "shard": pa.array([shard.path.name for shard in store.shards]).dictionary_encode().take(shards),
        "row": rows,
    }
    study.summary |= {"shards": [shard.path.name for shard in store.shards], "bytes": store.nbytes}
    tables = {"tokens": pa.table(index), "documents": study.documents_table()}
    return publish(store, "capture", study.summary, tables, draw)


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    sites = summary["sites"]
    size = f"{counted(len(sites), 'tensor')} for {counted(len(tables['tokens']), 'token')}"
    report = Report(f"Captures: {title_of(summary)}", f"{size}: {format_size(summary['bytes'])}.")
    columns = {"Tensor": list(sites), "Type": [own["dtype"] for own in sites.values()]}
    shapes = [str(list(own["shape"])) for own in sites.values()]
    report.table("What each shard holds.", columns | {"A token's shape": shapes}, main=True)
    return report
