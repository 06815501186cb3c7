"""What `ablate` and `verify` both store and show: each arm's quality beside the baseline's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.experiments.report.cells import Bounded, counted
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.report.plots import plot_by_name
from kimi_k3.experiments.sweep.figures import Figures, Row
from kimi_k3.experiments.sweep.store import VERSION
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.offload.disk.tables import write_table

SETTINGS = ("terms", "top_k", "numerics", "backbone", "kernels", "quantized", "edits", "as_released")
TITLES = {"perplexity": "Perplexity", "kl_mean": "KL mean", "top1_agreement": "Top-1"}
COMPARED = {"perplexity_ratio": "Ratio", "kl_mean_difference": "KL mean", "top1_agreement_difference": "Top-1"}


def assess(study: Study, arms: list[Row]) -> Figures:
    """Write `positions.parquet`, and add each arm's figures to its description.

    `arms` come in the order in which they are stored, and are left in the order in which they were given.
    """
    store, order = study.store, [*study.order, *range(len(study.order), len(arms))]
    is_counted = np.concatenate([document.counted for document in study.documents])

    def named() -> Iterator[pa.Table]:
        for number in order:
            table = pa.concat_tables(store.parts(f"positions{number}")).combine_chunks()
            yield table.add_column(0, "arm", pa.repeat(arms[number]["name"], len(table))).append_column(
                "counted", [is_counted]
            )

    metadata = {"format": "kimi-k3-positions", "version": str(VERSION)}
    write_table(store.out / "positions.parquet", named(), next(named()).schema, metadata)
    arms[:], figures = [arms[number] for number in order], Figures(store.out, study.documents_table())
    for arm in arms:
        figures.describe(arm)
    return figures


def arms_table(arms: list[Row]) -> pa.Table:
    """Settings and figures. A row whose domain is null is over the whole corpus."""
    rows = []
    for arm in arms:
        settings, keys = {key: arm.get(key) for key in SETTINGS}, next(iter(arms[0]["domains"].values()))
        for domain, own in {None: arm, **arm["domains"]}.items():
            rows.append({"arm": arm["name"], "domain": domain, **settings, **{key: own.get(key) for key in keys}})
    return pa.Table.from_pylist(rows)


def about_intervals(row: Row) -> str:
    if row["documents"] == 1:
        return "One document gives no intervals; a lower --seq_len cuts up a text."
    few = ": the sources are too few to speak for other texts" * (row["resampled"] == "block")
    of_rows = " of neighbouring rows" * (row["resampled"] == "run")
    return f"Brackets hold 95% intervals, over {counted(row['resampled_count'], row['resampled'])}{of_rows}{few}."


def report_quality(report: Report, arms: list[Row], extra: dict[str, list[Any]]) -> None:
    """The main table, with `extra` columns for each arm."""
    caption = "Each arm against the first. Ratio is of the perplexities, paired. KL is KL(baseline ‖ arm) in nats. "
    caption += about_intervals(arms[0])
    caveats = [arm["caveat"] for arm in arms if arm.get("caveat")]
    report.table(
        " ".join([caption, *caveats]), _columns(arms, arms) | extra, main=True, titled=bool(caveats), name="arms"
    )


def plot_quality(report: Report, arms: list[Row]) -> None:
    panels = {"perplexity_ratio": "perplexity over the baseline's", "kl_mean": "mean KL, nats"}
    values = {title: [(arm[key], arm[f"{key}_interval"]) for arm in arms[1:]] for key, title in panels.items()}
    caption = f"Each arm against {arms[0]['name']}, with 95% intervals."
    plot_by_name(report, "arms", caption, [arm["name"] for arm in arms[1:]], values)


def report_comparisons(report: Report, rows: list[Row]) -> None:
    """A schedule that an earlier release measured has no ratio."""
    names = [f"{row['arm']} against {row['other']}" for row in rows]
    columns: dict[str, list[Any]] = {"Arms": names, "Domain": [row["domain"] or "all" for row in rows]}
    for key, title in COMPARED.items():
        columns[title] = [Bounded(row.get(key), row.get(f"{key}_interval")) for row in rows]
    caption = "The ratio of the perplexities, and the differences of the other figures. Paired, with 95% intervals."
    report.table(caption, columns, main=True, titled=True)


def report_domains(report: Report, arms: list[Row]) -> None:
    if len(arms[0]["domains"]) > 1:
        report.heading("By domain")
        for domain, first in arms[0]["domains"].items():
            caption = f"{domain}: {counted(first['documents'], 'document')}, {counted(first['positions'], 'position')}."
            report.table(
                f"{caption} {about_intervals(first)}", _columns(arms, [arm["domains"][domain] for arm in arms])
            )


def _columns(arms: list[Row], rows: list[Row]) -> dict[str, list[Any]]:
    def bounded(name: str) -> list[Any]:
        return [Bounded(row[name], row[f"{name}_interval"]) for row in rows]

    return {
        "Arm": [arm["name"] for arm in arms],
        "Perplexity": bounded("perplexity"),
        "Ratio": bounded("perplexity_ratio"),
        "KL mean": bounded("kl_mean"),
        "Median": [row["kl_median"] for row in rows],
        "p99": [row["kl_p99"] for row in rows],
        "Max": [row["kl_max"] for row in rows],
        "Top-1": bounded("top1_agreement"),
    }
