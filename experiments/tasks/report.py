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
from kimi_k3.experiments.sweep.intervals import Units, estimate
from kimi_k3.experiments.sweep.results import title_of

PLOTTED = 8  # of the tasks and metrics; a group of tasks has dozens


def paired(documents: pa.Table, arm: str, other: str) -> list[Row]:
    """For each task and metric: the arm's mean, and the mean of its differences from the other's."""
    ours, theirs = (_by_metric(documents.filter(pc.equal(documents["arm"], name))) for name in (arm, other))
    rows = []
    for task, metric in (key for key in ours if key in theirs):
        values, count = ours[task, metric], len(ours[task, metric])
        units, row = Units(np.arange(count), "source", count), {"task": task, "metric": metric, "documents": count}
        for name, each in {"value": values, "difference": values - theirs[task, metric]}.items():
            scale = "share" if name == "value" and np.isin(each, (0, 1)).all() else "linear"
            sums = np.stack([each, np.ones(count)], axis=1)
            row[name], row[f"{name}_interval"] = estimate(units, sums, lambda own: own[0] / own[1], scale)
        rows.append(row | {"arm": arm, "other": other})
    return rows


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    scores, baseline = summary["scores"], summary["arms"][0]["name"]
    form = "in K3's chat format" if summary["apply_chat_template"] else "as plain text"
    report = Report(f"Task scores: {title_of(summary)}", f"Prompts are given {form}. The baseline is {baseline}.")
    caption = "Brackets hold 95% intervals over documents, for a metric that is a mean of them. Differences are paired."
    report.table(caption, _columns(scores), main=True, name="scores")
    by_metric = itertools.groupby(scores, lambda row: f"{row['task']}: {row['metric']}")
    for number, (title, group) in enumerate(itertools.islice(by_metric, PLOTTED), 1):
        rows = list(group)
        panels = {"score": "value", "less the baseline's": "difference"}
        values = {name: [(row[key], row[f"{key}_interval"]) for row in rows] for name, key in panels.items()}
        plot_by_name(report, f"scores-{number}", f"{title}.", [row["arm"] for row in rows], values)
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


def _by_metric(table: pa.Table) -> dict[tuple[str, str], Any]:
    groups = table.group_by(["task", "metric"], use_threads=False).aggregate([("value", "list")])
    return {(row["task"], row["metric"]): np.array(row["value_list"]) for row in groups.to_pylist()}
