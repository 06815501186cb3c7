"""Task scores with intervals that are paired by document, and their report."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kimi_k3.errors import K3Error
from kimi_k3.experiments.report.cells import Bounded
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.report.plots import plot_by_name
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.sweep.intervals import Floats, Units, estimate
from kimi_k3.experiments.sweep.results import title_of
from kimi_k3.experiments.tasks.sample_report import report_samples
from kimi_k3.experiments.tasks.shares import tango, wilson

PLOTTED = 8  # of the tasks and metrics; a group of tasks has dozens


def paired(documents: pa.Table, arm: str, other: str) -> list[Row]:
    """For each task and metric: the arm's mean, and the mean of its differences from the other's."""
    ours, theirs = (_by_metric(documents.filter(pc.equal(documents["arm"], name))) for name in (arm, other))
    rows = []
    for task, metric in (key for key in ours if key in theirs):
        values, weights = ours[task, metric]
        other_values, _ = theirs[task, metric]
        differences = values - other_values
        row = {"task": task, "metric": metric, "documents": len(values)}
        row["value"] = float(np.average(values, weights=weights))
        row["value_interval"] = _interval(values, weights)
        row["difference"] = float(np.average(differences, weights=weights))
        row["difference_interval"] = [0.0, 0.0] if arm == other else _paired_interval(values, other_values, weights)
        rows.append(row | {"arm": arm, "other": other})
    return rows


def with_intervals(scores: list[Row], documents: pa.Table) -> list[Row]:
    """The first score is the baseline's."""
    arms = list(dict.fromkeys(score["arm"] for score in scores))
    found = {(row["task"], row["metric"], arm): row for arm in arms for row in paired(documents, arm, arms[0])}
    matched = (found.get((score["task"], score["metric"], score["arm"]), {}) for score in scores)
    added = ("value_interval", "difference_interval", "documents")
    return [score | {key: row.get(key) for key in added} for score, row in zip(scores, matched, strict=True)]


def _interval(values: Floats, weights: Floats) -> list[float] | None:
    if _is_binary(values):
        return wilson(float(np.average(values, weights=weights)), _effective_count(weights))
    return _interval_of_mean(values, weights)


def _paired_interval(values: Floats, others: Floats, weights: Floats) -> list[float] | None:
    if _is_binary(values) and _is_binary(others):
        won, lost = np.average([values > others, values < others], axis=1, weights=weights).tolist()
        return tango(won, lost, _effective_count(weights))
    return _interval_of_mean(values - others, weights)


def _interval_of_mean(values: Floats, weights: Floats) -> list[float] | None:
    """None if the documents all agree: that says nothing of how far others may differ."""
    if np.allclose(values, values[0], rtol=1e-12, atol=0):
        return None
    units = Units(np.arange(len(values)), "source", _effective_count(weights))
    return estimate(units, np.stack([values * weights, weights], axis=1), lambda sums: sums[0] / sums[1])[1]


def _is_binary(values: Floats) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _effective_count(weights: Floats) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    """Intervals are computed anew, so an earlier release's are corrected."""
    scores = with_intervals(summary["scores"], tables["documents"])
    form = "in K3's chat format" if summary["apply_chat_template"] else "as plain text"
    form += f", with thinking at {summary['thinking_effort']} effort" if summary.get("thinking") else ""
    lead = f"Prompts are given {form}. The baseline is {summary['arms'][0]['name']}."
    report = Report(f"Task scores: {title_of(summary)}", lead)
    caption = "Brackets hold 95% intervals over documents, for a metric that is a mean of them. Differences are paired."
    if repeats := summary.get("repeats"):
        caption += f" A document's score is the mean over {repeats} samples."
    if cuts := summary.get("cuts"):
        caption += f" {cuts['note']}"
    report.table(caption, _columns(scores), main=True, titled=bool(cuts), name="scores")
    by_metric = itertools.groupby(scores, lambda row: f"{row['task']}: {row['metric']}")
    for number, (title, group) in enumerate(itertools.islice(by_metric, PLOTTED), 1):
        rows = list(group)
        panels = {"score": "value", "less the baseline's": "difference"}
        values = {name: [(row[key], row[f"{key}_interval"]) for row in rows] for name, key in panels.items()}
        plot_by_name(report, f"scores-{number}", f"{title}.", [row["arm"] for row in rows], values)
    if "samples" in summary:
        report_samples(report, summary, tables["samples"], tables["changes"])
    return report


def report_comparison(report: Report, documents: pa.Table, arm: str, other: str) -> list[Row]:
    if not (rows := paired(documents, arm, other)):
        raise K3Error(f"No task has documents' scores for both {arm!r:.60} and {other!r:.60}.")
    report.table(f"{arm} less {other}, paired by document, with 95% intervals.", _columns(rows), main=True, titled=True)
    return rows


def _columns(rows: list[Row]) -> dict[str, list[Any]]:
    names: dict[str, list[Any]] = {
        key.title(): [row[key] for row in rows] for key in ("task", "metric", "arm", "documents")
    }
    return names | {
        key.title(): [Bounded(row[key], row[f"{key}_interval"]) for row in rows] for key in ("value", "difference")
    }


def _by_metric(table: pa.Table) -> dict[tuple[str, str], tuple[Floats, Floats]]:
    """The documents' values and weights."""
    groups = table.group_by(["task", "metric"], use_threads=False).aggregate([("value", "list"), ("weight", "list")])
    return {
        (row["task"], row["metric"]): (np.array(row["value_list"]), np.array(row["weight_list"]))
        for row in groups.to_pylist()
    }
