"""From scans of k to the k for each layer that costs least within a budget of bytes.

The layers' costs are taken to add. That is only roughly so, which is why the schedule is then measured on the half of
the corpus that it was not fitted on.
"""

import itertools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.ablation.scan import Scans
from kimi_k3.experiments.report.cells import Bounded
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.figures import Figures, Row
from kimi_k3.experiments.sweep.quality import TITLES, about_intervals, report_comparisons
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.sites import layer_ranges


class Budget:
    """Making one refuses a budget that the scans cannot meet."""

    def __init__(self, index: WeightIndex, scans: Scans, top_k: int, budget_bytes: int) -> None:
        found = {text: re.fullmatch(r"k\s*=\s*(\d+)", text.strip().lower()) for text in scans}
        self._scans = dict(sorted((int(k[1]), scans[text]) for text, k in found.items() if k and int(k[1]) < top_k))
        if not self._scans:
            raise K3Error(f"A budget needs a scan of a k below {top_k}, such as --scan k={max(1, top_k // 4)}.")
        self._top_k, self.nbytes, self._expert_bytes = top_k, budget_bytes, index.expert_bytes
        self._groups, routed = next(iter(self._scans.values())), index.config.moe_layers
        self._sizes = [sum(step["first"] <= layer <= step["last"] for layer in routed) for step in self._groups]
        self._experts, least = budget_bytes // index.expert_bytes, min(self._scans)
        if not least * len(routed) <= self._experts < top_k * len(routed):
            low, high = (format_size(k * len(routed) * index.expert_bytes) for k in (least, top_k))
            raise K3Error(
                f"The budget must be from {low} of experts a token (k={least}, the least that is scanned) to below "
                f"{high} (k={top_k}), not {format_size(budget_bytes)}."
            )

    @property
    def uniform(self) -> list[str]:
        """The arms with one k for all layers, on either side of the budget."""
        mean = self._experts / sum(self._sizes)
        return [f"k={k}" for k in dict.fromkeys((int(mean), int(np.ceil(mean)))) if k < self._top_k]

    def propose(self, figures: Figures) -> tuple[Row, list[int]]:
        """The schedule, and the documents that are held out."""
        is_held = figures.units[None].of_document % 2 == 1

        def root_kl(arm: str) -> float:
            positions, kl = figures.sums[arm][~is_held, :2].sum(axis=0)
            return float(np.sqrt(kl / positions))

        ks = np.arange(min(self._scans), self._top_k + 1)
        measured = ([*(root_kl(s["arm"]) for s in steps), 0] for steps in zip(*self._scans.values(), strict=True))
        # KL goes as the square of a small change, so its root is what is interpolated between the scanned k.
        costs = [np.interp(ks, [*self._scans, self._top_k], roots) ** 2 for roots in measured]
        chosen, kl = cheapest(costs, ks, self._sizes, self._experts)
        layers = [{"first": s["first"], "last": s["last"], "k": k} for s, k in zip(self._groups, chosen, strict=True)]
        used = int(np.dot(chosen, self._sizes))
        schedule: Row = {
            "budget_bytes": self.nbytes,
            "expert_bytes_per_token": used * self._expert_bytes,
            "predicted_kl": kl,
        }
        schedule |= {"terms": _terms(layers), "layers": layers, "uniform": self.uniform}
        return schedule, np.flatnonzero(is_held).tolist()


def cheapest(costs: list[Any], ks: NDArray[np.intp], sizes: list[int], experts: int) -> tuple[list[int], float]:
    """A k for each group of so many layers, with the least sum of costs that so many experts allow."""
    best, choices = np.zeros(experts + 1), []  # by the experts that the groups so far may use
    for own, size in zip(costs, sizes, strict=True):
        left = np.arange(experts + 1) - size * ks[:, None]
        totals = np.where(left >= 0, best[left.clip(0)] + own[:, None], np.inf)
        best = totals.min(axis=0)
        choices.append(ks[totals.argmin(axis=0)])
    chosen, left_over = [], experts
    for own, size in zip(choices[::-1], sizes[::-1], strict=True):
        chosen.append(int(own[left_over]))
        left_over -= size * chosen[-1]
    return chosen[::-1], float(best[experts])


def _terms(layers: list[Row]) -> str:
    runs = [(k, list(run)) for k, run in itertools.groupby(layers, lambda step: step["k"])]
    spans = ((k, layer_ranges(list(range(run[0]["first"], run[-1]["last"] + 1)))) for k, run in runs)
    most = max(k for k, _ in runs)
    return ",".join([f"k={most}", *(f"k@{span}={k}" for k, span in spans if k != most)])


def report_schedule(report: Report, schedule: Row) -> None:
    arms, layers = schedule["arms"], schedule["layers"]
    report.heading("The schedule")
    columns: dict[str, list[Any]] = {"Arm": [arm["name"] for arm in arms]}
    columns["Experts a token"] = [format_size(arm["expert_bytes_per_token"]) for arm in arms]
    for key, title in TITLES.items():
        columns[title] = [Bounded(arm[key], arm[f"{key}_interval"]) for arm in arms]
    caption = (
        f"For {format_size(schedule['budget_bytes'])} of experts a token, the schedule is {schedule['terms']!r}. "
        f"It was fitted on half of the corpus, where its layers' KL add up to {schedule['predicted_kl']:.3g}, and is "
        f"measured here on the other half. {about_intervals(arms[0])}"
    )
    report.table(caption, columns, main=True, name="schedule")
    report_comparisons(report, [row for row in schedule["comparisons"] if row["domain"] is None])
    with report.figure("schedule", "The proposed k of each layer.", height=2.2) as [axes]:
        widths = [step["last"] - step["first"] + 0.8 for step in layers]
        axes.bar([step["first"] - 0.4 for step in layers], [step["k"] for step in layers], widths, align="edge")
        axes.set(xlabel="layer", ylabel="k")
        axes.locator_params(integer=True)
