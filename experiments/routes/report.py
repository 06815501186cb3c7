"""The report of a routing study."""

from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.report.drawing import label, log_scale
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.routes.explorer import add_explorer
from kimi_k3.experiments.routes.replay import CACHE_REQUESTS
from kimi_k3.offload.checkpoint.first_layers import the_first
from kimi_k3.offload.disk.sizes import format_size

FIGURES = {
    "entropy_bits": "Entropy of the load, bits",
    "gini": "Gini of the load",
    "max_load": "Largest load over the mean",
    "unused": "Share of experts unused",
    "domain_bits": "Domain information, bits",
    "token_bits": "Token information, bits",
    "coactivation": "Co-activation",
    "lookahead_recall": "Recall of the lookahead",
}
CHANCE = {"color": "#777777", "linestyle": "--", "linewidth": 1}
Tables = dict[str, pa.Table]


def mean(values: Any) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def overall(tables: Tables) -> dict[str, dict[str, float | None]]:
    """Each figure's mean over the layers, and that of its chance level."""
    layers, overlap = tables["layers"].to_pydict(), [row for row in tables["overlap"].to_pylist() if row["lag"] == 1]
    figures = {key: {"value": mean(layers[key]), "chance": mean(layers[f"{key}_chance"])} for key in FIGURES}
    chance = mean(row["chance"] for row in overlap)
    return figures | {"overlap": {"value": mean(row["overlap"] for row in overlap), "chance": chance}}


def draw(summary: dict[str, Any], tables: Tables) -> Report:
    trace = summary["trace"]
    experts = f"{trace['fewest_experts']} to {trace['experts']}" if "fewest_experts" in trace else trace["experts"]
    report = Report(
        "Routing study",
        f"{trace['tokens']:,} tokens through {counted(len(tables['layers']), 'MoE layer')}, each token choosing "
        f"{trace['top_k']} of {experts} experts. Chance, dashed in the figures, is what "
        "uniformly random choices would give.",
    )
    titles, figures = FIGURES | {"overlap": "Overlap with the token before"}, overall(tables)
    columns = {key.title(): [figure[key] for figure in figures.values()] for key in ("value", "chance")}
    limits = _limits(trace, tables)
    caption = " ".join(["Means over the layers.", *limits])
    report.table(caption, {"Figure": [titles[key] for key in figures], **columns}, main=True, titled=bool(limits))

    add_explorer(report, tables)
    report.heading("Load")
    keys = ["entropy_bits", "gini", "max_load", "unused"]
    _by_layer(report, tables, "load", "How evenly each layer uses its experts.", keys)
    _sorted_experts(report, tables["experts"])
    report.heading("Weights and locality" if "ranks" in tables else "Locality")
    _locality(report, tables)
    report.heading("Specialisation and prediction")
    caption = (
        "Information is mutual, between a chosen expert and the token's domain (if there are several) or a frequent "
        "token. Co-activation is the pairs' mean squared z-score, which grows with the corpus. Recall is the share of "
        "a layer's experts that its router finds from the previous layer's input."
    )
    keys = ["domain_bits", "token_bits", "coactivation", "lookahead_recall"]
    _by_layer(report, tables, "specialisation", caption, keys)
    _examples(report, tables)
    report.heading("Caches")
    _caches(report, tables, summary["disk_rate"])
    _warming(report, tables["warming"])
    return report


def _limits(trace: dict[str, Any], tables: Tables) -> list[str]:
    """What the trace does not say, and so the report cannot."""
    limits = []
    if "first_layers" in trace:
        limits.append(
            f"The study covers only {the_first(trace['first_layers'])}: {len(tables['layers'])} of the model's "
            f"{trace['model_moe_layers']} MoE layers. So do its cache sizes, its times and its mask."
        )
    if "ranks" not in tables:
        limits.append(
            "The trace has ids alone, so there are no weights by rank, saliency, REAP, figures of tokens or domains, "
            "lookahead or mask.json."
        )
    if "taken_for" in trace:
        limits.append(
            f"It does not name its model, and is taken for that of {trace['taken_for']}, with {trace['experts']} "
            "experts; --model gives another."
        )
    if trace.get("without_routes"):
        limits.append(f"Left out: {counted(trace['without_routes'], 'token')} without routes.")
    return limits


def _by_layer(report: Report, tables: Tables, name: str, caption: str, keys: list[str]) -> None:
    columns = {key: np.array(values, float) for key, values in tables["layers"].to_pydict().items()}
    if keys := [key for key in keys if np.isfinite(columns[key]).any()]:
        with report.figure(name, caption, panels=len(keys), height=2.4) as row:
            for axes, key in zip(row, keys, strict=True):
                axes.plot(columns["layer"], columns[key], ".-", linewidth=1)
                axes.plot(columns["layer"], columns[f"{key}_chance"], **CHANCE)
                axes.set(xlabel="layer", ylabel=FIGURES[key])
                if key != "entropy_bits":
                    axes.set_ylim(bottom=0)


def _sorted_experts(report: Report, experts: pa.Table) -> None:
    keys = [key for key in ("load", "saliency", "reap") if key in experts.column_names and not experts[key].null_count]
    caption = "Each layer's experts in falling order, over the layer's mean. A line is a layer; later ones are lighter."
    if "saliency" in keys:
        caption += (
            " Saliency is an expert's weight times the norm of its output, summed over tokens; REAP's criterion is "
            "its mean over the tokens that chose the expert."
        )
    starts = np.flatnonzero(experts["expert"].to_numpy() == 0)[1:]  # of the layers after the first
    with report.figure("experts", caption, panels=len(keys), height=2.6) as row:
        for axes, key in zip(row, keys, strict=True):
            values = [-np.sort(-layer) for layer in np.split(experts[key].to_numpy().astype(float), starts)]
            for depth, layer in zip(np.linspace(0, 0.75, len(values)), values, strict=True):
                color = depth, 0.25 + 0.8 * depth, 0.6 + 0.5 * depth
                axes.plot(layer / max(layer.mean(), 1e-300), color=color, linewidth=0.8)
            axes.axhline(1, **CHANCE)
            axes.set(xlabel="expert, by rank", ylabel=f"{key.replace('reap', 'REAP')} over the mean")


def _locality(report: Report, tables: Tables) -> None:
    panels = {
        "ranks": ("rank", "weight", "rank by weight", "share of the weight"),
        "overlap": ("lag", "overlap", "tokens earlier", "share of experts in common"),
        "union": ("window", "union", "consecutive tokens", "distinct experts"),
    }
    panels = {name: panel for name, panel in panels.items() if name in tables}
    with report.figure("locality", "Means over layers and tokens.", panels=len(panels), height=2.6) as row:
        for axes, (name, (x, y, xlabel, ylabel)) in zip(row, panels.items(), strict=True):
            rows = tables[name].to_pylist()
            xs = sorted({found[x] for found in rows})
            for column, style in ((y, {"marker": "o", "linewidth": 1}), ("chance", CHANCE)):
                axes.plot(xs, np.array([mean(r[column] for r in rows if r[x] == at) for at in xs], float), **style)
            axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, None))
            if name != "ranks":
                log_scale(axes, "x", base=2)


def _examples(report: Report, tables: Tables) -> None:
    if "tokens" in tables:
        means = tables["tokens"].group_by(["token", "count"], use_threads=False).aggregate([("loyalty", "mean")])
        texts = {row["token"]: row.get("text", str(row["token"])) for row in tables["tokens"].to_pylist()}
        rows = sorted(means.drop_null().to_pylist(), key=lambda row: -row["count"])[:64]
        rows = sorted(rows, key=lambda row: -row["loyalty_mean"])[:12]
        report.table(
            "Of the 64 most frequent tokens, those most loyal to their experts: the share of their routes that go to "
            "the k favourites of their other occurrences, averaged over layers.",
            {
                "Token": [texts[row["token"]] for row in rows],
                "Count": [row["count"] for row in rows],
                "Loyalty": [row["loyalty_mean"] for row in rows],
            },
        )
    if "pairs" in tables:
        best = tables["pairs"].sort_by([("score", "descending")]).slice(0, 10).to_pydict()
        report.table(
            "The pairs of experts that are chosen together most beyond chance, given their loads. "
            "The score is the excess in standard deviations.",
            {k.title(): v for k, v in best.items()},
        )


def _caches(report: Report, tables: Tables, disk_rate: float) -> None:
    rows = tables["cache"].to_pylist()
    names = dict.fromkeys(row["policy"] for row in rows)
    policies = {policy: [row for row in rows if row["policy"] == policy] for policy in names}
    budgets = np.array([row["budget_bytes"] for row in policies["scheduler"]])
    unit, scale = ("GB", 1e9) if budgets.max() >= 1e9 else ("MB", 1e6)
    caption = (
        f"Decoding {rows[0]['tokens']:,} of the trace's tokens from an empty cache. “Pinned” starts full, with the "
        "experts that the other half of the trace uses most, so it pays no first misses. "
        f"Seconds are a projection: missed experts at {format_size(disk_rate)}/s, with the backbone in memory."
    )
    with report.figure("cache", caption, panels=2) as row:
        for axes, key, title in zip(
            row, ("hit_rate", "projected_seconds_per_token"), ("hit rate", "projected seconds a token"), strict=True
        ):
            for policy, own in policies.items():
                values = np.array([found[key] for found in own], float)
                axes.plot(budgets / scale, values, "o-", label=policy, linewidth=1)
            axes.set(xlabel=f"expert cache, {unit}", ylabel=title, ylim=(0, None))
            log_scale(axes, "x")
        row[0].plot(budgets / scale, [found["chance"] for found in policies["scheduler"]], label="chance", **CHANCE)
        row[0].figure.legend(*row[0].get_legend_handles_labels(), loc="outside right upper")
    rates = {policy: [row["hit_rate"] for row in own] for policy, own in policies.items()}
    caption = "Hit rates. “Pinned” starts full, so on a short trace it can pass Belady's bound."
    report.table(caption, {"Cache": [format_size(budget) for budget in budgets], **rates}, main=True)
    if "cache_file_order" in tables:
        found = tables["cache_file_order"].to_pydict()
        titles = {"lru": "LRU", "belady": "Belady", "pinned_lru": "Half pinned, half LRU"}
        rates = {title: [f"{rate:.2%}" for rate in found[key]] for key, title in titles.items()}
        report.table(
            f"One cache over up to {CACHE_REQUESTS:,} requests in the file's order, repeated prefixes included.",
            {"GB": found["gb"], "Slots": found["slots"], **rates},
        )


def _warming(report: Report, warming: pa.Table) -> None:
    domains = list(dict.fromkeys(warming["used_on"].to_pylist()))
    count, rates = len(domains), np.array(warming["hit_rate"].to_pylist(), float)
    if count < 2 or np.isnan(rates).all():
        return
    caption = (
        "Hit rates of a fixed cache of the quarter of each layer's experts that one domain uses most, on other "
        f"documents of each domain. Chance is {warming['chance'][0].as_py():.2f}; n/a means too few documents."
    )
    with report.figure("warming", caption, height=min(12, 2 + 0.35 * count)) as [axes]:
        axes.imshow(rates.reshape(count, count), cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), rate in np.ndenumerate(rates.reshape(count, count) if count <= 16 else np.zeros((0, 0))):
            text = "n/a" if np.isnan(rate) else f"{rate:.2f}"
            axes.text(column, row, text, ha="center", va="center", color="w" if rate > 0.6 else "k")
        names = [label(domain) for domain in domains]
        axes.set(xlabel="used on", ylabel="warmed on", yticks=range(count), yticklabels=names)
        axes.set_xticks(range(count), names, rotation=0 if count <= 6 else 90)
        axes.grid(False)
