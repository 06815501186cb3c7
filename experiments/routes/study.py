"""Record which experts each token chooses, and study the record."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import pyarrow as pa
from absl import logging

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.corpus.options import SEQ_LEN, Options
from kimi_k3.experiments.corpus.reading import Corpus
from kimi_k3.experiments.routes.analysis import analyse
from kimi_k3.experiments.routes.masks import CRITERIA, MaskChoice
from kimi_k3.experiments.routes.report import draw, overall
from kimi_k3.experiments.routes.traces import ServerTrace, Trace, open_trace
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.results import Result, publish
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.study import DISK_RATE, PathLike, Study, parse_disk_rate
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.trace import SITES, trace_rows, write_trace
from kimi_k3.router import Policy
from kimi_k3.text.tokenizer import Tokenizer

MASK_SHARE = 0.25


@checked
def routing(
    model: ModelName = NANO,
    corpus: Corpus | None = None,
    *,
    out: PathLike | None = None,
    trace: PathLike | None = None,
    mask_share: float = MASK_SHARE,
    mask_by: str = CRITERIA[0],
    mask_domain: str | None = None,
    disk_rate: str | int = DISK_RATE,
    top_k: int | None = None,
    policy: Policy | str | None = None,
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
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Write `trace.parquet` for a corpus and analyse it; or, given `trace`, analyse that and run no model.

    For the routed experts of vLLM or SGLang, `model` says whose they are. With `layers`, only so many first
    layers are run, and need to exist.
    """
    choice, rate = MaskChoice(mask_share, mask_by, mask_domain), parse_disk_rate(disk_rate)
    if trace is not None:
        if (
            join
            or ignore
            or any(given is not None for given in (corpus, max_tokens, top_k, policy, column, prompt_column))
        ):
            raise K3Error(
                "A trace is analysed as it is: leave out --corpus, --max_tokens, --top_k and --policy, or --trace."
            )
        if machine.get("adapter") is not None:
            raise K3Error("A trace is analysed as it is, and no model runs. Leave out --adapter.")
        if layers is not None:
            raise K3Error("A trace is analysed with all its layers. Leave out --layers.")
        if plan or out is None:
            raise K3Error("A trace is analysed with no model, into --out. Give that, and no --plan.")
        if machine.get("coordinator"):
            raise K3Error("A trace is analysed by one process. Leave out --coordinator.")
        opened = open_trace(user_path(trace), model)
        if model != NANO and not isinstance(opened, ServerTrace):
            logging.warning("--model is not used: only a server's routed experts need it.")
        if isinstance(opened, ServerTrace) and choice != MaskChoice(MASK_SHARE, CRITERIA[0], None):
            raise K3Error(f"{opened.path} has no weights to rank experts by, so it gives no mask. Leave out --mask_*.")
        store = Store(user_path(out))
        with opened.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        with store.claim({"study": "routing", "trace": digest}):
            return _conclude(store, opened, {"trace": {"sha256": digest}, "disk_bytes": 0}, choice, rate, None, {})

    study = Study("routing", model, out, progress, machine, plan, layers)
    if not study.config.moe_layers:
        raise K3Error("This model has no routed experts.")
    if not study.index.moe_layers:
        first = study.config.moe_layers[0]
        raise K3Error(f"The first routed experts are in layer {first}, so layers must be at least {first + 1}.")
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
    choice.require_domain(list(dict.fromkeys(document.domain for document in study.documents)))

    def write() -> Result:
        del study.summary["arms"]
        path, tokenizer = study.store.out / "trace.parquet", study.checkpoint.tokenizer
        write_trace(path, study.store.parts("trace"), study.index, study.runtime.variant(spec))
        study.runtime.terminal.say("Analysing the trace")
        tables = {"documents": study.documents_table()}
        return _conclude(study.store, open_trace(path), study.summary, choice, rate, tokenizer, tables)

    with study.open():
        spec = study.spec(numerics, backbone, top_k, policy)
        arms = [Arm(f"k={spec.top_k}", spec)]
        collectors: list[Collector] = [_TraceCollector(study.documents, None if layers is None else layers - 1)]
        if plan:
            return study.plan(arms, collectors, rate)
        with study.sweep(arms, collectors):
            return study.conclude(write)


@dataclass
class _TraceCollector(Collector):
    documents: list[Document]
    last_layer: int | None
    sites = SITES

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        routed = ((place, values) for place, values in captured.items() if "expert_ids" in values)
        rows = [trace_rows(layer, p.chunk, own, p.document, self.documents[p.document].domain) for p, own in routed]
        return {"trace": rows}


def _conclude(
    store: Store,
    trace: Trace,
    summary: dict[str, Any],
    choice: MaskChoice,
    disk_rate: int,
    tokenizer: Tokenizer | None,
    tables: dict[str, pa.Table],
) -> Result:
    tokens, found = analyse(trace, disk_rate, tokenizer)
    if not found["experts"]["saliency"].null_count:
        _write_mask(store, trace, found, choice)
    summary["trace"] = summary.get("trace", {}) | trace.described() | {"tokens": tokens}
    summary |= asdict(choice) | {"disk_rate": disk_rate, "figures": overall(found)}
    return publish(store, "routing", summary, tables | found, draw)


def _write_mask(store: Store, trace: Trace, found: dict[str, pa.Table], choice: MaskChoice) -> None:
    """A user may edit the file. It is replaced only if it masks what this run's flags do, or the last run's."""
    path = store.out / "mask.json"
    last = {field.name: value for field in fields(choice) if (value := store.earlier_result(field.name)) is not None}
    is_ours = not path.exists()
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        masked = json.loads(path.read_bytes())["masked"]
        earlier = replace(MaskChoice(choice.mask_share, CRITERIA[0], None), **last)
        is_ours = any(masked == json.loads(json.dumps(c.mask(trace, found)["masked"])) for c in (choice, earlier))
    if not is_ours:
        raise K3Error(f"{path} has been edited, and would be replaced. Move it away, and run the same command again.")
    store.write_json(path.name, choice.mask(trace, found))
