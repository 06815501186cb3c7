"""The report of `verify`."""

from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.drawing import label, legend_below, legend_rows, log_scale
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.report.plots import plot_by_name
from kimi_k3.experiments.sweep.quality import report_domains, report_quality
from kimi_k3.experiments.sweep.results import title_of
from kimi_k3.experiments.verification.drift import BINS, MARGIN_EDGES

REPLAYED = " (replayed)"
MARKERS = "osD^v"  # with ten colours each
ABOUT_KEYS = (
    " Among the tokens for which sparse attention drops a position, Key sets changed is the share that keep another "
    "set, and Keys lost is the share of the reference's keys that they do not keep. Both are blank if no document is "
    "long enough. A replayed arm still chooses its own keys, so its error includes theirs."
)


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    corpus, rows = summary["corpus"], summary["arms"]
    has_keys = any("key_sets_changed" in row for row in rows)
    report = Report(
        f"Numerical verification: {title_of(summary)}",
        f"{corpus['tokens']:,} tokens in {counted(corpus['documents'], 'document')}, teacher-forced. The baseline is "
        "the reference: float32, the original backbone, plain JAX. A replayed arm takes the reference's experts, so "
        "its error is rounding alone; the rest of a free arm's error comes from rerouting. Logit error is the largest "
        "at any position; Rerouted is the share of routes whose set of experts changed." + ABOUT_KEYS * has_keys,
    )
    for failure in summary["failures"]:
        report.paragraph(f"Failed. {failure}.")
    titles = {"logit_error_max": "Logit error", "routes_changed": "Rerouted"}
    titles |= {"key_sets_changed": "Key sets changed", "keys_lost": "Keys lost"} if has_keys else {}
    extra = {title: [row.get(key) for row in rows] for key, title in titles.items()}
    report_quality(report, rows, extra)

    values = [(row["kl_mean"] or None, row["kl_mean_interval"]) for row in rows[1:]]
    caption = "Mean KL from the reference, with 95% intervals. An arm at exactly 0 has no point."
    plot_by_name(report, "kl", caption, [row["name"] for row in rows[1:]], {"nats": values})
    if "layers" in tables:
        names = [name for name in dict.fromkeys(tables["layers"]["arm"].to_pylist()) if not name.endswith(REPLAYED)]
        _plot_drift(report, tables, names)
        if any(row.get("key_sets_changed") is not None for row in rows):
            _plot_keys(report, tables["layers"].to_pylist(), names)
    report_domains(report, rows)
    return report


def _plot_drift(report: Report, tables: dict[str, pa.Table], names: list[str]) -> None:
    rows = {name: tables[name].to_pylist() for name in ("layers", "margins")}

    def values(table: str, arm: str, column: str) -> np.ndarray:
        return np.array([row[column] for row in rows[table] if row["arm"] == arm], float)

    caption = (
        "Left: the relative error of each layer's output; dashed lines replay the reference's routes. Middle and "
        "right: the share of tokens whose set of experts changed, by layer and by the reference's margin between its "
        "last chosen expert and the next."
    )
    height = 3.3 + 0.18 * legend_rows(len(names))
    with report.figure("layers", caption, panels=3, height=height) as (error, by_layer, by_margin):
        for number, name in enumerate(names):
            for suffix, line in (("", "-"), (REPLAYED, "--")):
                errors = values("layers", name + suffix, "hidden_error")
                error.plot(np.where(errors > 0, errors, np.nan), line, color=f"C{number % 10}", linewidth=1)
            by_layer.plot(
                values("layers", name, "routes_changed"),
                marker=MARKERS[number // 10 % 5],
                label=label(name, 40),
                linewidth=1,
            )
            by_margin.plot(values("margins", name, "routes_changed"), marker=MARKERS[number // 10 % 5], linewidth=1)
        error.set(xlabel="layer", ylabel="relative error of the hidden state")
        if any(tables["layers"]["hidden_error"].to_pylist()):
            log_scale(error, "y")
        by_layer.set(xlabel="layer", ylabel="share of routes changed")
        edges = [f"{edge:.0e}".replace("e-0", "e-") for edge in MARGIN_EDGES]
        by_margin.set(xlabel="margin", xticks=np.arange(BINS - 1) + 0.5, xticklabels=edges)
        legend_below(by_layer)


def _plot_keys(report: Report, rows: list[dict[str, Any]], names: list[str]) -> None:
    caption = (
        "In each sparse layer, the share of tokens that keep other keys, and of the reference's keys that are lost."
    )
    panels = {"key_sets_changed": "share of key sets changed", "keys_lost": "share of keys lost"}
    with report.figure("keys", caption, panels=2, height=3.3 + 0.18 * legend_rows(len(names))) as both:
        for axes, (column, title) in zip(both, panels.items(), strict=True):
            for number, name in enumerate(names):
                sparse = [row for row in rows if row["arm"] == name and row[column] is not None]
                layers, shares = [row["layer"] for row in sparse], [row[column] for row in sparse]
                axes.plot(layers, shares, marker=MARKERS[number // 10 % 5], label=label(name, 40), linewidth=1)
            axes.set(xlabel="layer", ylabel=title)
            axes.locator_params("x", integer=True)
        legend_below(both[0])
