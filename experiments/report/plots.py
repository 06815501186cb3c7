"""A plot that stays legible with any number of arms."""

from typing import Any

from kimi_k3.experiments.report.drawing import label, log_scale
from kimi_k3.experiments.report.page import Report

NAME_WIDTH = 44


def plot_by_name(report: Report, name: str, caption: str, names: list[str], panels: dict[str, list[Any]]) -> None:
    """A row for each name, and in each panel its value and interval. Values far apart get a log scale."""
    if not names:
        return
    labels = [label(own, NAME_WIDTH, lines=3) for own in names]
    pitch = 0.2 + 0.14 * max(own.count("\n") for own in labels)
    with report.figure(name, caption, len(panels), height=0.9 + pitch * len(names)) as row:
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            known = [value for value, _ in values if value is not None]
            if known and 0 < 30 * min(known) < max(known):
                axes.set_xscale("log")
            for place, (value, ends) in enumerate(values):
                if value is not None:
                    axes.hlines(place, *(ends or [value] * 2), color="C0", linewidth=1)
                    axes.plot(value, place, "o", color="C0")
            if axes.get_xscale() == "log":
                log_scale(axes, "x")
            axes.set(xlabel=title, ylim=(len(names) - 0.4, -0.6), yticks=range(len(names)), yticklabels=[])
        row[0].set_yticklabels(labels)
