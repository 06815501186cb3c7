"""The report of `attribute`."""

from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.attribution.checks import GROUPS
from kimi_k3.experiments.attribution.estimates import MIXES, UPDATES
from kimi_k3.experiments.report.cells import cell, counted
from kimi_k3.experiments.report.drawing import label
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.results import title_of

SHOWN = 12  # rows of a ranking
LABELLED_TOKENS = 24  # of a longer prompt, those that matter most
IF_ZEROED = "change in the objective if zeroed"

Rows = list[dict[str, Any]]


def draw(summary: dict[str, Any], tables: dict[str, pa.Table]) -> Report:
    found, corpus, prompt = (
        {name: table.to_pylist() for name, table in tables.items()},
        summary["corpus"],
        summary["prompt"],
    )
    given = repr(prompt) if prompt else f"{corpus['tokens']:,} tokens in {counted(corpus['documents'], 'document')}"
    report = Report(
        f"Attribution: {title_of(summary)}",
        f"The objective is {summary['objective']}, and its value is {cell(summary['value'])}. The input is {given}. An "
        "estimate is the change in the objective that zeroing a part would make to first order: minus its value "
        "times its gradient, with the choice of experts held fixed. An effect is the change when it is really zeroed. "
        "So a part that raises the objective has negative numbers.",
    )
    _checks(report, summary, found)
    _parts(report, found)
    if prompt:
        _tokens(report, found["tokens"])
    if "patches" in found:
        _patches(report, summary, found)
    _lens(report, found["lens"], bool(prompt))
    if found["depth"]:
        _depth(report, found["depth"])
    return report


def _checks(report: Report, summary: dict[str, Any], found: dict[str, Rows]) -> None:
    claims = found["checks"] or [row for name in GROUPS for row in _largest(found.get(name, []), 3)]
    report.heading("The largest claims")
    caption = f"The change in {summary['objective']} ({cell(summary['value'])}) if a part is zeroed or patched."
    report.table(caption, {"No.": list(range(1, len(claims) + 1))} | _ranking(claims), main=True, titled=True)
    if not found["checks"]:
        return
    caption = "Estimate against effect, numbered as in Table 1. Far from the line, trust the effect."
    with report.figure("checks", caption, height=3.6) as [axes]:
        for name, kinds in GROUPS.items():
            if own := [claim for claim in claims if claim["kind"] in kinds]:
                axes.plot([claim["estimate"] for claim in own], [claim["effect"] for claim in own], "o", label=name)
        for number, claim in enumerate(claims[: 2 * SHOWN], 1):
            axes.annotate(number, (claim["estimate"], claim["effect"]), (3, 3), textcoords="offset points", size=7)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8, label="equal")
        axes.set(xlabel="estimated change in the objective", ylabel="measured change")
        axes.figure.legend(loc="outside right upper")


def _parts(report: Report, found: dict[str, Rows]) -> None:
    report.heading("Layers and heads")
    with report.figure("layers", "The estimate for each layer's two updates, and for each head.", 2, 3.4) as row:
        for shift, site, color in zip((-0.2, 0.2), UPDATES, ("#009e73", "#555555"), strict=True):
            own = [part for part in found["layers"] if part["site"] == site]
            row[0].bar([p["layer"] + shift for p in own], [p["estimate"] for p in own], 0.4, label=site, color=color)
        row[0].set(xlabel="layer", ylabel=IF_ZEROED)
        row[0].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
        _heatmaps(row[1:], {"heads": _grid(found["heads"], "head")}, "head", IF_ZEROED)
    for name in ("heads", "experts", "tokens"):
        if claims := _largest(found[name], SHOWN):
            report.table(f"The {name} with the largest estimates.", _ranking(claims))


def _tokens(report: Report, tokens: Rows) -> None:
    caption = "Each input token's embedding. Zeroing one is a large step, so estimates here can be far from effects."
    with report.figure("tokens", caption, height=3.6) as [axes]:
        estimates, effects = (np.array([token[key] for token in tokens], float) for key in ("estimate", "effect"))
        axes.bar(range(len(tokens)), estimates, label="estimate")
        axes.plot(effects, "o", color="black", label="effect, where checked")
        axes.set(xlabel="position", ylabel=IF_ZEROED)
        axes.figure.legend(loc="outside right upper")
        _label_tokens(axes.xaxis, [[token["text"]] for token in tokens], estimates, rotation=90)


def _patches(report: Report, summary: dict[str, Any], found: dict[str, Rows]) -> None:
    report.heading("Patching")
    report.paragraph(
        f"An update at one layer and position is replaced by the one for {summary['other_prompt']!r}. All "
        "are estimated, as the difference of the values times the gradient, and the largest are really patched."
    )
    grids = {site: _grid(found["patches"], "position", site) for site in UPDATES}
    texts = [[ours["text"], theirs] for ours, theirs in zip(found["tokens"], summary["other_tokens"], strict=True)]
    with report.figure("patches", "The estimate for each patch.", panels=2, height=4.2) as row:
        _heatmaps(row, grids, "position", "change in the objective if patched")
        _label_tokens(row[0].yaxis, texts, abs(np.concatenate(list(grids.values()))).max(axis=0))
        row[1].set(yticks=[], ylabel="")


def _lens(report: Report, rows: Rows, is_prompt: bool) -> None:
    lens = {key: [row[key] for row in rows] for key in ("layer", "value", "best_text", "best_probability")}
    report.heading("The lens")
    caption = "The objective if the stack ended after each layer" + ", on a sample of positions" * (not is_prompt)
    with report.figure("lens", f"{caption}.", height=2.6) as [axes]:
        axes.plot(lens["layer"], lens["value"], "o-")
        axes.set(xlabel="layer", ylabel="objective")
    if is_prompt:
        columns = {"Layer": lens["layer"], "Objective": lens["value"], "Best token": list(map(repr, lens["best_text"]))}
        report.table("What each layer would predict.", columns | {"Its probability": lens["best_probability"]})


def _depth(report: Report, rows: Rows) -> None:
    report.heading("AttnRes")
    grids = {site: _grid(rows, "entry", site, "weight") for site in MIXES}
    names = ["embedding", *(f"block {n}" for n in range(grids[MIXES[0]].shape[1] - 2)), "running sum"]
    with report.figure("depth", "How each half-layer weighs what came before it.", panels=2) as row:
        _heatmaps(row, grids, "", "mean weight", signed=False)
        row[0].set_yticks(range(len(names)), names)
        row[1].set_yticks([])


def _largest(rows: Rows, count: int) -> Rows:
    return sorted((row for row in rows if row["estimate"]), key=lambda row: -abs(row["estimate"]))[:count]


def _ranking(claims: Rows) -> dict[str, list[Any]]:
    return {key.title(): [claim[key] for claim in claims] for key in ("part", "estimate", "effect")}


def _grid(rows: Rows, index: str, site: str | None = None, value: str = "estimate") -> Any:
    """By layer and index."""
    own = {(row["layer"], row[index]): row[value] for row in rows if row.get("site") == site}
    grid = np.zeros(np.max(list(own), axis=0) + 1)
    grid[tuple(np.transpose(list(own)))] = list(own.values())
    return grid


def _label_tokens(axis: Any, texts: list[list[str]], sizes: Any, rotation: int = 0) -> None:
    shown = list[int]()
    for position in np.argsort(-abs(sizes), kind="stable").tolist():
        if all(abs(position - taken) >= len(texts) / LABELLED_TOKENS for taken in shown):
            shown.append(position)
    names = [f"{n} " + " → ".join(label(repr(text), 16) for text in dict.fromkeys(texts[n])) for n in shown]
    axis.set_ticks(shown, names, rotation=rotation)


def _heatmaps(row: Any, grids: dict[str, Any], rows: str, meaning: str, signed: bool = True) -> None:
    """On one scale."""
    from matplotlib.ticker import MaxNLocator

    most = max(float(abs(grid).max()) for grid in grids.values()) or 1.0
    colors = {"cmap": "RdBu_r", "vmin": -most} if signed else {"cmap": "Blues", "vmin": 0}
    for axes, (title, grid) in zip(row, grids.items(), strict=True):
        image = axes.imshow(grid.T, aspect="auto", interpolation="nearest", vmax=most, **colors)
        axes.set(title=title, xlabel="layer", ylabel=rows)
        axes.grid(False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    row[-1].figure.colorbar(image, ax=list(row), label=meaning)
