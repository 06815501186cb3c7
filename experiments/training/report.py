"""The report of a training run: its curve, and the held-out figures before and after."""

from typing import Any

import pyarrow as pa

from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.quality import plot_quality, report_comparisons, report_domains, report_quality
from kimi_k3.experiments.sweep.results import title_of


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    arms, steps = summary["held_out"]["arms"], tables["steps"].to_pydict()
    objective = f"the KL from {arms[0]['name']}" if summary["distill"] else "the corpus's loss"
    report = Report(
        f"A LoRA on {title_of(summary)}",
        f"Rank {summary['rank']} on {summary['matrices']:,} of the matrices, trained on {objective} under "
        f"{arms[-2]['name']}, for {counted(len(steps['step']), 'step')} and {sum(steps['tokens']):,} tokens.",
    )
    report.heading(f"On {counted(summary['held_out']['documents'], 'held-out document')}")
    report_quality(report, arms, {})
    report_comparisons(report, summary["held_out"]["comparisons"][:1])
    plot_quality(report, arms)
    report.heading("Training")
    panels = {"loss": "KL, nats a token" if summary["distill"] else "loss, nats a token"}
    panels |= {"gradient_norm": "the gradient's norm, before clipping", "learning_rate": "learning rate"}
    caption = "Each step, on its own documents before its update."
    with report.figure("training", caption, panels=len(panels)) as row:
        for axes, (column, title) in zip(row, panels.items(), strict=True):
            axes.plot(steps["step"], steps[column], marker="o" if len(steps["step"]) < 10 else None)
            axes.set(xlabel="step", ylabel=title)
    report_domains(report, arms)
    return report
