"""The report of `ablate`."""

from typing import Any

import pyarrow as pa

from kimi_k3.experiments.ablation.forks import report_forks
from kimi_k3.experiments.ablation.scan import plot_scans
from kimi_k3.experiments.ablation.schedule import report_schedule
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.drawing import label, legend_below, legend_rows, log_scale
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.sweep.quality import plot_quality, report_domains, report_quality
from kimi_k3.experiments.sweep.results import title_of

NAMED_ARMS = 9  # with more, colours cannot tell them apart


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    corpus, rows, scans = summary["corpus"], summary["arms"], summary.get("scans", {})
    base, masked = rows[0], rows[0]["positions"] < corpus["tokens"]
    report = Report(
        f"Ablation: {title_of(summary)}",
        f"{corpus['tokens']:,} tokens in {counted(corpus['documents'], 'document')}, teacher-forced. "
        + f"{base['positions']:,} are scored: the assistant's, or those that a mask or a window's opening leaves. "
        * masked
        + f"The baseline is {base['name']}, with {base['numerics']} numerics and the {base['backbone']} backbone.",
    )
    unit, scale = size_unit(rows)
    extra = {f"{unit}/token": [row["expert_bytes_per_token"] / scale for row in rows]}
    backbones = {round(r["bytes_per_token"] - r["expert_bytes_per_token"]) for r in rows if "bytes_per_token" in r}
    if len(backbones) > 1:
        extra["With backbone"] = [row.get("bytes_per_token") and row["bytes_per_token"] / scale for row in rows]
    report_quality(report, rows, extra)
    scanned = {step["arm"] for steps in scans.values() for step in steps}
    if (others := [row for row in rows if row["name"] not in scanned])[1:]:
        _plot_against_bytes(report, others)
        plot_quality(report, others)
    if scans:
        plot_scans(report, scans, rows)
    if "schedule" in summary:
        report_schedule(report, summary["schedule"])
    if "generations" in tables:
        report_forks(report, rows, tables["generations"])
    report_domains(report, rows)
    return report


def size_unit(rows: list[Row]) -> tuple[str, float]:
    return ("GB", 1e9) if rows[0]["expert_bytes_per_token"] >= 1e9 else ("MB", 1e6)


def is_top_k_arm(row: Row) -> bool:
    return row["name"] == f"k={row['top_k']}"


def _plot_against_bytes(report: Report, rows: list[Row]) -> None:
    unit, scale = size_unit(rows)
    sizes = [row["expert_bytes_per_token"] / scale for row in rows]
    curve = sorted((n for n, row in enumerate(rows) if is_top_k_arm(row)), key=sizes.__getitem__)
    rest = [n for n in range(len(rows)) if n not in curve]
    colors = {n: f"C{place}" for place, n in enumerate(rest, 1)} if len(rest) <= NAMED_ARMS else {}
    panels = {
        "perplexity": "perplexity",
        "kl_mean": "mean KL from the baseline, nats",
        "top1_agreement": "top-1 agreement",
    }
    caption = "Quality against the expert bytes that a token needs. The line joins top-k arms."
    caption += " Bars are 95% intervals." * (rows[0]["documents"] > 1)
    caption += " The next figure names the others." * (len(rest) > NAMED_ARMS)
    height = 3.1 + 0.2 * legend_rows(len(colors) + bool(colors))
    with report.figure("quality", caption, panels=3, height=height) as row_of_axes:
        for axes, (key, title) in zip(row_of_axes, panels.items(), strict=True):
            axes.plot([sizes[n] for n in curve], [rows[n][key] for n in curve], color="C0", linewidth=1)
            for number, (row, size) in enumerate(zip(rows, sizes, strict=True)):
                if row[key] is not None:
                    color, name = (
                        ("C0", "top-k, with k along the top" if number == curve[0] else None)
                        if number in curve
                        else (colors.get(number, "#999999"), label(row["name"], 40))
                    )
                    axes.vlines(
                        size, *(row[f"{key}_interval"] or [row[key]] * 2), color=color, linewidth=0.8, alpha=0.6
                    )
                    axes.plot(
                        size,
                        row[key],
                        "o" if number in curve else "D",
                        color=color,
                        label=name,
                        zorder=3 + (number in curve),
                    )
            axes.set(xlabel=f"expert {unit} a token", ylabel=title)
            axes.margins(x=0.08, y=0.08)
            if key == "perplexity":
                log_scale(axes, "y")
            _mark_ks(axes, [(sizes[n], rows[n]["top_k"]) for n in curve], max(sizes))
        if colors:
            legend_below(row_of_axes[1])


def _mark_ks(axes: Any, ks: list[tuple[float, int]], most: float) -> None:
    """Along the top, as many as have room."""
    shown: list[tuple[float, int]] = []
    for size, k in ks:
        if not shown or size - shown[-1][0] >= (0.02 + 0.04 * len(str(k))) * most:
            shown.append((size, k))
    if shown:
        top = axes.secondary_xaxis("top", xlabel="k")
        top.set_xticks([size for size, _ in shown], [str(k) for _, k in shown])
