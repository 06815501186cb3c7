"""How far each fast path is from the reference, and how much of that is rounding and how much rerouting."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.report.page import Report, counted, label, log_scale
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.quality import Row, assess, report_domains, report_quality
from kimi_k3.experiments.sweep.study import SEQ_LEN, PathLike, Result, Study, publish
from kimi_k3.experiments.verification.drift import BINS, MARGIN_EDGES, Drift, drift_tables
from kimi_k3.experiments.verification.outside import OutsideLogits
from kimi_k3.kernels import PLAIN
from kimi_k3.kernels.backend import FULL
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.paging.forms import TENSOR_CLASSES
from kimi_k3.offload.runner.spec import BACKBONES

ARMS = ("kernels", "approx", "int8", "approx+int8", "float64", "decoding")
SAMPLE_TOKENS = 1000  # of the bundled sample, since the `decoding` arm goes a token at a time
REPLAYED = " (replayed)"


@checked
def verify(
    model: ModelName = NANO,
    corpus: PathLike | None = None,
    *,
    out: PathLike,
    arms: Sequence[str] | None = None,
    against: PathLike | None = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    top_k: int | None = None,
    seq_len: int = SEQ_LEN,
    max_tokens: int | None = None,
    progress: bool = True,
    **machine: Any,
) -> Result:
    """Compare arms with the reference: exact numerics, the original backbone, plain JAX.

    `summary["failures"]` lists the arms that miss `max_kl` (on the mean) or `min_top1`.
    """
    if not (max_kl is None or 0 <= max_kl < math.inf) or not (min_top1 is None or 0 <= min_top1 <= 1):
        raise K3Error("max_kl must be 0 or more, and min_top1 from 0 to 1.")
    study = Study("verify", model, out, progress, machine)
    outside = None if against is None else OutsideLogits(user_path(against), study.checkpoint)
    if outside and corpus is None:
        study.documents = outside.as_corpus()
    else:
        study.read(corpus, seq_len, SAMPLE_TOKENS if corpus is None and max_tokens is None else max_tokens)
    digest = outside and outside.match(study.documents)
    with study.open():
        reference = Arm("reference", replace(study.runtime.spec, kernels=PLAIN).changed(study.config, top_k=top_k))
        free = _choose_arms(arms if arms is not None or not outside else [], reference, study.runtime.settings)
        chosen = [reference, *(a for arm in free for a in (arm, replace(arm, name=arm.name + REPLAYED, replays=True)))]
        with study.sweep(chosen, [Divergence(len(chosen), outside), Drift()], against=digest):
            return study.conclude(partial(_conclude, study, [arm.name for arm in free], outside, max_kl, min_top1))


def _conclude(
    study: Study, names: list[str], outside: OutsideLogits | None, max_kl: float | None, min_top1: float | None
) -> Result:
    rows, failures = study.summary["arms"], list[str]()
    layers, margins = drift_tables(study.store, rows, study.config.layers)
    if outside:
        unknown = dict.fromkeys(("top_k", "numerics", "backbone", "kernels", "as_released"))
        rows.append({"name": "against", "file": str(outside.path), **unknown})
    tables = {"arms": assess(study, rows), "documents": study.documents_table()}
    tables |= {"layers": layers, "margins": margins} if names else {}
    for row in (row for row in rows if max_kl is not None and row["kl_mean"] > max_kl):
        failures.append(f"{row['name']}: mean KL {row['kl_mean']:.3g} is above {max_kl:g}")
    for row in (row for row in rows if row["top1_agreement"] < (min_top1 or 0)):
        failures.append(f"{row['name']}: top-1 agreement {row['top1_agreement']:.4g} is below {min_top1:g}")
    study.summary |= {"thresholds": {"max_kl": max_kl, "min_top1": min_top1}, "failures": failures}
    return publish(study.store, "verify", study.summary, tables, partial(_report, study, rows, tables, names))


def _choose_arms(given: Sequence[str] | None, reference: Arm, settings: Settings) -> list[Arm]:
    """The fast paths use the kernels that users run. The two noise floors differ from the reference in one thing."""
    tuned, int8 = replace(reference.spec, kernels=settings.kernels), BACKBONES["int8"]
    specs = {
        "kernels": tuned,
        "approx": replace(tuned, numerics="approx"),
        "int8": replace(tuned, int8=int8),
        "approx+int8": replace(tuned, numerics="approx", int8=int8),
        "float64": replace(reference.spec, numerics="float64"),
        "decoding": reference.spec,
        **(each := {f"int8:{kind}": replace(tuned, int8=frozenset([kind])) for kind in TENSOR_CLASSES}),
    }
    if given is None:
        given = [name for name in ARMS if name != "float64" or settings.device.platform == "cpu"]
    cleaned = (str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given))
    names = dict.fromkeys(one for name in cleaned for one in (each if name == "int8:each" else [name]))
    if unknown := [name for name in names if name not in specs]:
        raise K3Error(f"{unknown[0]!r:.40} is not an arm of verify. Choose from {', '.join(specs)} and int8:each.")
    if "float64" in names and settings.device.platform not in FULL:
        raise K3Error("This GPU has no float64. Run that arm with --device cpu.")
    return [Arm(name, specs[name], decoding=name == "decoding") for name in names]


def _report(study: Study, rows: list[Row], tables: dict[str, pa.Table], names: list[str]) -> Report:
    corpus = study.summary["corpus"]
    report = Report(
        f"Numerical verification: {study.checkpoint.folder.resolve().name}",
        f"{corpus['tokens']:,} tokens in {counted(corpus['documents'], 'document')}, teacher-forced. The baseline is "
        "the reference: float32, the original backbone, plain JAX. A replayed arm takes the reference's experts, so "
        "its error is rounding alone; the rest of a free arm's error comes from rerouting. Logit error is the largest "
        "at any position; Rerouted is the share of routes whose set of experts changed.",
    )
    for failure in study.summary["failures"]:
        report.paragraph(f"Failed. {failure}.")
    titles = {"logit_error_max": "Logit error", "routes_changed": "Rerouted"}
    extra = {title: [row.get(key) for row in rows] for key, title in titles.items()}
    report_quality(report, rows, extra)

    with report.figure(
        "kl", "Mean KL from the reference. An arm at exactly 0 has no point.", height=1 + 0.2 * len(rows)
    ) as [axes]:
        axes.plot([row["kl_mean"] or np.nan for row in rows[1:]], range(len(rows) - 1), "o")
        axes.set(xlabel="nats", yticks=range(len(rows) - 1), yticklabels=[label(row["name"]) for row in rows[1:]])
        axes.set_ylim(len(rows) - 1, -1)
        if any(row["kl_mean"] for row in rows):
            log_scale(axes, "x")
    if names:
        _plot_drift(report, tables, names)
    report_domains(report, rows)
    return report


def _plot_drift(report: Report, tables: dict[str, pa.Table], names: list[str]) -> None:
    def values(table: str, arm: str, column: str) -> np.ndarray:
        return np.array([row[column] for row in tables[table].to_pylist() if row["arm"] == arm], float)

    caption = (
        "Left: the relative error of each layer's output; dashed lines replay the reference's routes. Middle and "
        "right: the share of tokens whose set of experts changed, by layer and by the reference's margin between its "
        "last chosen expert and the next."
    )
    with report.figure("layers", caption, panels=3, height=3.5) as (error, by_layer, by_margin):
        for number, name in enumerate(names):
            for suffix, line in (("", "-"), (REPLAYED, "--")):
                errors = values("layers", name + suffix, "hidden_error")
                error.plot(np.where(errors > 0, errors, np.nan), line, color=f"C{number % 10}", linewidth=1)
            by_layer.plot(values("layers", name, "routes_changed"), ".-", label=label(name), linewidth=1)
            by_margin.plot(values("margins", name, "routes_changed"), "o-", linewidth=1)
        error.set(xlabel="layer", ylabel="relative error of the hidden state")
        if any(tables["layers"]["hidden_error"].to_pylist()):
            log_scale(error, "y")
        by_layer.set(xlabel="layer", ylabel="share of routes changed")
        edges = [f"{edge:.0e}".replace("e-0", "e-") for edge in MARGIN_EDGES]
        by_margin.set(xlabel="margin", xticks=np.arange(BINS - 1) + 0.5, xticklabels=edges)
        error.figure.legend(loc="outside lower center", ncols=6)
