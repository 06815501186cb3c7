"""What each change to the routing costs in quality, and what it saves in bytes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.experiments.ablation.forks import continue_prompts, report_forks
from kimi_k3.experiments.report.page import Report, counted, label, log_scale
from kimi_k3.experiments.sweep.arms import Arm, parse_policy
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.quality import Row, assess, report_domains, report_quality
from kimi_k3.experiments.sweep.study import SEQ_LEN, PathLike, Result, Study, publish
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.router import Policy, TopK

MAX_ARMS = 64


@checked
def ablate(
    model: ModelName = NANO,
    corpus: PathLike | None = None,
    *,
    out: PathLike,
    top_k: int | Sequence[int] = (),
    arms: Sequence[str] | Mapping[str, str | Policy] = (),
    generate: int = 0,
    seq_len: int = SEQ_LEN,
    max_tokens: int | None = None,
    numerics: str = "exact",
    backbone: str = "original",
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Compare routing policies with the model's own, on one corpus. With none given, k is halved down to 1.

    `arms` holds descriptions such as `"k=8,renormalize=off"`, or maps names to those or to policies.
    `machine` takes `memory`, `device` and the other options of `load` for the machine.
    """
    if generate < 0:
        raise K3Error(f"generate must be 0 or more, not {generate}.")
    study = Study("ablate", model, out, progress, machine)
    policies = _policies(study.config.moe.top_k, np.ravel(top_k).tolist(), [arms] if isinstance(arms, str) else arms)
    study.read(corpus, seq_len, max_tokens)
    with study.open():
        base = study.runtime.spec.changed(study.config, numerics, backbone)
        specs = {name: base.with_policy(study.config, p, f"The policy of {name!r}") for name, p in policies.items()}
        chosen = [Arm(name, spec) for name, spec in specs.items()]
        with study.sweep(chosen, [Divergence(len(chosen)), _Usage()]):
            study.summary["generate"] = generate
            try:
                generations = continue_prompts(study, chosen, generate) if generate else None
            except (Exception, KeyboardInterrupt) as error:
                if study.runtime.settings.hosts.index == 0:
                    study.summary["generate"] = 0
                    _conclude(study, None)
                kept = f"The sweep's results are in {study.store.out}, and are used again with any --generate."
                if isinstance(error, K3Error):
                    raise K3Error(f"{error} {kept}") from error
                error.add_note(kept)
                raise
            return study.conclude(partial(_conclude, study, generations))


def _conclude(study: Study, generations: pa.Table | None) -> Result:
    rows = study.summary["arms"]
    tables = {"arms": assess(study, rows), "documents": study.documents_table()}
    _add_usage(study, rows)
    if generations is not None:
        tables["generations"] = generations

    def draw() -> Report:
        report = _report(study, rows)
        if generations is not None:
            report_forks(report, rows, generations)
        report_domains(report, rows)
        return report

    return publish(study.store, "ablate", study.summary, tables, draw)


def _policies(own_k: int, top_k: Sequence[int], arms: Sequence[str] | Mapping[str, str | Policy]) -> dict[str, Policy]:
    """The policy of each arm by its name, with the baseline first."""
    if not all(type(k) is int for k in top_k):
        raise K3Error(f"top_k must be an integer or a list of them, not {top_k!r:.60}.")
    if not len(top_k) and not arms:
        top_k = [own_k >> halvings for halvings in range(own_k.bit_length())]
    policies: dict[str, Policy] = {f"k={k}": TopK(k) for k in (own_k, *sorted(top_k, reverse=True))}
    for name, arm in arms.items() if isinstance(arms, Mapping) else ((text, text) for text in arms):
        policy = parse_policy(arm) if isinstance(arm, str) else arm
        if not isinstance(name, str) or not callable(policy):
            raise K3Error("Give policies by name, as in arms={'mine': my_policy}.")
        if policies.setdefault(name, policy) != policy:
            raise K3Error(f"Two different arms are named {name!r}.")
    if len(policies) > MAX_ARMS:
        raise K3Error(f"There are {len(policies)} arms; the limit is {MAX_ARMS}.")
    return policies


class _Usage(Collector):
    """Stores how many experts each document used under each arm."""

    sites = frozenset({"expert_weights"})

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        counts: Counter[tuple[int, int]] = Counter()
        for place, values in captured.items():
            if "expert_weights" in values:
                weights = place.chunk.unpadded(values["expert_weights"])
                counts[place.arm, place.document] += int(np.count_nonzero(weights))
        rows = [{"arm": arm, "document": document, "experts": count} for (arm, document), count in counts.items()]
        return {"usage": [pa.Table.from_pylist(rows)]} if rows else {}


def _add_usage(study: Study, rows: list[Row]) -> None:
    size, used = study.index.expert_bytes, np.zeros((len(rows), len(study.documents)), np.int64)
    for part in study.store.parts("usage"):
        used[part["arm"].to_numpy(), part["document"].to_numpy()] += part["experts"].to_numpy()
    domains = np.array([document.domain for document in study.documents], object)
    for row, counts in zip(rows, used, strict=True):
        for figures, count in [(row, counts), *((f, counts[domains == d]) for d, f in row["domains"].items())]:
            figures["expert_bytes_per_token"] = int(count.sum()) * size / figures["positions"]


def _report(study: Study, rows: list[Row]) -> Report:
    corpus, base = study.summary["corpus"], rows[0]
    report = Report(
        f"Routing ablation: {study.checkpoint.folder.resolve().name}",
        f"{corpus['tokens']:,} tokens in {counted(corpus['documents'], 'document')}, teacher-forced, with "
        f"{base['numerics']} numerics and the {base['backbone']} backbone. "
        f"The baseline is the model's own routing, {base['name']}.",
    )
    unit, scale = ("GB", 1e9) if base["expert_bytes_per_token"] >= 1e9 else ("MB", 1e6)
    sizes = [row["expert_bytes_per_token"] / scale for row in rows]
    report_quality(report, rows, {f"{unit}/token": sizes})
    curve = sorted((n for n, row in enumerate(rows) if row["name"] == f"k={row['top_k']}"), key=sizes.__getitem__)
    panels = {"perplexity": "perplexity", "kl_mean": "mean KL from the baseline, nats"}
    panels["top1_agreement"] = "top-1 agreement"
    caption = "Quality against the expert bytes that a token needs. The line joins top-k arms."
    caption += " Bars are 95% intervals." * (corpus["documents"] > 1)
    with report.figure("quality", caption, panels=3, height=3.1) as row_of_axes:
        for axes, (key, title) in zip(row_of_axes, panels.items(), strict=True):
            axes.plot([sizes[n] for n in curve], [rows[n][key] for n in curve], color="C0", linewidth=1)
            for number, (row, size) in enumerate(zip(rows, sizes, strict=True)):
                if row[key] is None:
                    continue
                own_style = {"color": f"C{1 + number % 9}", "label": label(row["name"])}
                style = {"color": "C0"} if number in curve else own_style
                axes.vlines(size, *(row[f"{key}_interval"] or [row[key]] * 2), color=style["color"], linewidth=1)
                axes.plot(size, row[key], "o" if number in curve else "D", **style)
                if number in curve:
                    offset = (5, -10) if key == "top1_agreement" else (5, 4)
                    axes.annotate(row["name"], (size, row[key]), offset, textcoords="offset points", fontsize=8)
            axes.set(xlabel=f"expert {unit} a token", ylabel=title)
            axes.margins(x=0.15, y=0.1)
            if key == "perplexity":
                log_scale(axes, "y")
        if len(curve) < len(rows):
            handles, labels = row_of_axes[0].get_legend_handles_labels()
            row_of_axes[0].figure.legend(handles, labels, loc="outside lower center", ncols=4)
    return report
