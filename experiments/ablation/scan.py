"""A scan: the same terms in each layer, or group of layers, in turn."""

from typing import Any

import numpy as np

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.report.drawing import label, legend_below, legend_rows, log_scale
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.sweep.terms import BY_LAYER, NOT_ROUTING, Named, touches
from kimi_k3.sites import layer_ranges
from kimi_k3.terms import split_terms

Scans = dict[str, list[Row]]  # for each scan's terms, its steps: the `arm`, and its `first` and `last` layer


def scan_arms(config: Config, scans: list[str], group: int, policy: Any) -> tuple[Scans, Named]:
    """Elsewhere an arm has the baseline's `policy`. Layers in which the terms touch nothing get no arm."""
    if not 1 <= group <= config.layers:
        raise K3Error(f"scan_layers must be from 1 to {config.layers}, not {group}.")
    steps: Scans = {text: [] for text in scans}
    arms: Named = {}
    for text in steps:
        terms = split_terms(text)
        if any(term.layers for term in terms):
            raise K3Error(f"A scan gives its terms their layers. In {text!r:.60}, leave out the @.")
        reroutes = policy is not None and any(term.key not in NOT_ROUTING for term in terms)
        if reroutes and not isinstance(policy, str):
            raise K3Error("A scan of routing terms needs a policy of terms, or none.")
        for first in range(0, config.layers, group):
            last = min(first + group, config.layers) - 1
            at = f"@{layer_ranges(list(range(first, last + 1)))}"
            placed = [t.text + at if t.key in BY_LAYER or not t.value else f"{t.key}{at}={t.value}" for t in terms]
            if name := ",".join(own for own in placed if touches(split_terms(own)[0], config)):
                arms[name] = [policy, name] if reroutes else [name]
                steps[text].append({"arm": name, "first": first, "last": last})
        if not steps[text]:
            raise K3Error(f"The scan {text!r:.60} touches no layer.")
    return steps, arms


def plot_scans(report: Report, scans: Scans, arms: list[Row]) -> None:
    by_name = {arm["name"]: arm for arm in arms}
    panels = {"kl_mean": "mean KL from the baseline, nats", "perplexity_ratio": "perplexity over the baseline's"}
    report.heading("Sensitivity by depth")
    caption = "What the terms cost in one layer, or group of layers, alone. Bands are 95% intervals."
    with report.figure("scan", caption, panels=2, height=3.2 + 0.2 * legend_rows(len(scans))) as row:
        for axes, (key, title) in zip(row, panels.items(), strict=True):
            for text, steps in scans.items():
                depths, own = [(s["first"] + s["last"]) / 2 for s in steps], [by_name[s["arm"]] for s in steps]
                [line] = axes.plot(
                    depths, np.array([arm[key] for arm in own], float), "o-", label=label(text), linewidth=1
                )
                ends = np.array([arm[f"{key}_interval"] or [np.nan] * 2 for arm in own])
                axes.fill_between(depths, *ends.T, color=line.get_color(), alpha=0.15, linewidth=0)
            axes.set(xlabel="layer", ylabel=title)
            axes.locator_params("x", integer=True)
        if all(by_name[step["arm"]]["kl_mean"] for steps in scans.values() for step in steps):
            log_scale(row[0], "y")
        legend_below(row[0])
