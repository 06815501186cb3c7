"""The report's sections on generated answers: their lengths and ends, and the questions that an arm lost or won."""

import itertools
import json
from collections import Counter, defaultdict
from html import escape
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.report.cells import cell, counted
from kimi_k3.experiments.report.drawing import label, legend_below, legend_rows
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.tasks.samples import by_task_and_arm, metrics_of
from kimi_k3.text.escapes import escaped

PLOTTED_TASKS = 4
SHOWN_QUESTIONS = 25  # that an arm lost, and as many that it won
SHOWN_CHARACTERS = 3000  # of a text: its beginning and its end
LENGTHS = {
    "Thought, median": "reasoning_tokens_median",
    "Mean": "reasoning_tokens_mean",
    "90th percentile": "reasoning_tokens_p90",
}


def report_samples(report: Report, summary: dict[str, Any], samples: pa.Table, changes: pa.Table) -> None:
    if summary["samples"]:
        report.heading("The samples")
        _lengths_and_ends(report, summary["samples"], bool(summary.get("thinking")))
    if summary.get("thinking"):
        _plot_thoughts(report, samples)
    arms = [arm["name"] for arm in summary["arms"]]
    if arms[1:] and metrics_of(samples):
        report.heading("Questions lost and won")
        _count_changes(report, samples, changes, arms)
        _show_changes(report, samples, changes, arms)


def _lengths_and_ends(report: Report, rows: list[Row], thinks: bool) -> None:
    titles = {"Task": "task", "Arm": "arm", "Samples": "samples"} | (LENGTHS if thinks else {})
    titles |= {"Response, mean": "response_tokens_mean", "In all": "generated_tokens_mean"}
    titles |= {"Out of tokens": "out_of_tokens", "In a loop": "looped"} | ({"Malformed": "malformed"} if thinks else {})
    columns = {title: [row[key] for row in rows] for title, key in (titles | {"Failed": "errors"}).items()}
    caption = (
        "Lengths in tokens, and the shares that ran out of tokens, ended in a loop or broke the chat format. "
        "The last column counts the samples that met a NaN, which are scored as empty responses."
    )
    report.table(caption, columns, main=True, name="samples")


def _plot_thoughts(report: Report, samples: pa.Table) -> None:
    by_task = itertools.groupby(
        by_task_and_arm(samples.select(["task", "arm", "reasoning_tokens"])), lambda row: row[0]
    )
    for number, (task, group) in enumerate(itertools.islice(by_task, PLOTTED_TASKS), 1):
        arms = list(group)
        caption = f"{task}: the share of thoughts that are over within so many tokens, or were cut off there."
        with report.figure(f"thoughts-{number}", caption, height=3 + 0.2 * legend_rows(len(arms))) as [axes]:
            for _, arm, table in arms:
                lengths = np.sort(table["reasoning_tokens"].to_numpy())
                axes.step([0, *lengths], np.linspace(0, 1, len(lengths) + 1), where="post", label=label(arm))
            axes.set(xlabel="tokens", ylabel="share of samples", ylim=(0, 1.02))
            legend_below(axes)


def _count_changes(report: Report, samples: pa.Table, changes: pa.Table, arms: list[str]) -> None:
    counts = Counter((row["task"], row["metric"], row["arm"], row["change"]) for row in changes.to_pylist())
    rows = [
        (task, metric, arm)
        for metric in metrics_of(samples)
        for task in samples.select(["task", metric]).drop_null()["task"].unique().to_pylist()
        for arm in arms[1:]
    ]
    rows.sort(key=lambda row: row[0])
    columns: dict[str, list[Any]] = {
        title: [row[n] for row in rows] for n, title in enumerate(("Task", "Metric", "Arm"))
    }
    columns |= {change.title(): [counts[*row, change] for row in rows] for change in ("lost", "won")}
    caption = f"Questions on which an arm scores worse or better than {arms[0]}. changes.parquet lists them."
    report.table(caption, columns, main=True, name="changes")


def _show_changes(report: Report, samples: pa.Table, changes: pa.Table, arms: list[str]) -> None:
    keys = zip(*(samples[name].to_pylist() for name in ("arm", "task", "document", "repeat")), strict=True)
    places = {key: place for place, key in enumerate(keys)}
    texts = samples.drop_columns("token_ids")
    found: dict[tuple[str, str], dict[tuple[str, int], Row]] = defaultdict(dict)
    for row in changes.to_pylist():
        found[row["arm"], row["change"]].setdefault((row["task"], row["document"]), row)
    for arm, change in itertools.product(arms[1:], ("lost", "won")):
        if questions := list(found[arm, change].values()):
            some = f" The first {SHOWN_QUESTIONS} follow." * (len(questions) > SHOWN_QUESTIONS)
            report.paragraph(f"{arm} {change} {counted(len(questions), 'question')}.{some}")
        for row in questions[:SHOWN_QUESTIONS]:
            both = [places[name, row["task"], row["document"], row["repeat"]] for name in (arms[0], arm)]
            report.body.append(_side_by_side(row, *texts.take(both).to_pylist()))


def _side_by_side(change: Row, baseline: Row, sample: Row) -> str:
    title = f"{change['task']}, document {change['document']}: {change['metric']} "
    title += f"from {cell(change['baseline'])} to {cell(change['value'])}"
    asked = [turn["content"] for turn in json.loads(sample["messages"] or "[]") if turn["role"] == "user"]
    question = _text(str(asked[-1]) if asked else sample["prompt"])
    target = f"<p>Expected:</p>{_text(sample['target'] or '')}"
    answers = "".join(f"<div>{_answer(side)}</div>" for side in (baseline, sample))
    return f"<details><summary>{_safe(title)}</summary>{question}{target}<div class=sides>{answers}</div></details>"


def _answer(sample: Row) -> str:
    ends = {"length": "; it ran out of tokens", "error": f"; it failed. {sample['error']}"}
    heading = f"{sample['arm']}{ends.get(sample['finish_reason'], '')}{'; in a loop' * bool(sample['looped'])}"
    thought = ""
    if sample["reasoning"]:
        length = counted(sample["reasoning_tokens"], "token")
        thought = f"<details><summary>Its thought, {length}</summary>{_text(sample['reasoning'])}</details>"
    whole = f"<p>It broke the chat format. It wrote:</p>{_text(sample['malformed'])}" if sample["malformed"] else ""
    return f"<p><b>{_safe(heading)}</b></p>{thought}{_text(sample['response'])}{whole}"


def _text(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[:half]}\n\n[{len(text) - 2 * half:,} more characters are in samples.parquet]\n\n{text[-half:]}"
    return f"<pre>\n{_safe(text)}</pre>"


def _safe(text: str) -> str:
    return escape(escaped(text))
