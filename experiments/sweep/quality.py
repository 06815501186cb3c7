"""From the rows of each position to each arm's figures, overall and by domain."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.experiments.report.page import Report, counted, interval
from kimi_k3.experiments.sweep.store import VERSION
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.offload.disk.tables import write_table

RESAMPLES = 1000
Row = dict[str, Any]


def assess(study: Study, arms: list[Row]) -> pa.Table:
    """Write `positions.parquet`, add each arm's figures to its description, and return them all as a table.

    A row whose domain is null is over the whole corpus.
    """
    store, domains = study.store, np.array([document.domain for document in study.documents], object)

    def positions(arm: int) -> pa.Table:
        return pa.concat_tables(store.parts(f"positions{arm}"))

    def named() -> Iterator[pa.Table]:
        for number, arm in enumerate(arms):
            table = positions(number)
            yield table.add_column(0, "arm", pa.repeat(arm["name"], len(table)))

    metadata = {"format": "kimi-k3-positions", "version": str(VERSION)}
    write_table(store.out / "positions.parquet", named(), next(named()).schema, metadata)

    base, rows = positions(0), []
    for number, arm in enumerate(arms):
        table = positions(number)
        arm |= (overall := _figures(table, base, np.ones(len(domains), bool)))
        arm["domains"] = {domain: _figures(table, base, domains == domain) for domain in dict.fromkeys(domains)}
        rows += [{"arm": arm["name"], "domain": d, **own} for d, own in {None: overall, **arm["domains"]}.items()]
    return pa.Table.from_pylist(rows)


def _figures(table: pa.Table, base: pa.Table, chosen: NDArray[np.bool_]) -> Row:
    """Intervals resample whole documents, the same ones for every arm, so differences are paired."""
    document, kl = table["document"].to_numpy(), table["kl"].to_numpy()
    nll, base_nll = table["nll"].to_numpy(), base["nll"].to_numpy()
    agrees = table["top1"].to_numpy() == base["top1"].to_numpy()
    values = np.ones(len(kl)), kl, agrees, ~np.isnan(nll), np.nan_to_num(nll), np.nan_to_num(base_nll)
    sums = np.stack([np.bincount(document, value, len(chosen))[chosen] for value in values], axis=1)

    def ratios(totals: NDArray[np.float64]) -> dict[str, Any]:
        positions, kl, agreements, targets, nll, base_nll = totals.T
        with np.errstate(all="ignore"):
            perplexity, base_perplexity = np.exp(nll / targets), np.exp(base_nll / targets)
            return {
                "perplexity": perplexity,
                "perplexity_difference": perplexity - base_perplexity,
                "kl_mean": kl / positions,
                "top1_agreement": agreements / positions,
            }

    rng, count, kept = np.random.default_rng(0), len(sums), chosen[document]
    resampled = ratios(np.stack([sums[rng.integers(count, size=count)].sum(axis=0) for _ in range(RESAMPLES)]))
    figures: Row = {"documents": count, "positions": int(kept.sum())}
    for name, value in ratios(sums.sum(axis=0)).items():
        finite = resampled[name][np.isfinite(resampled[name])]
        figures[name] = float(value) if np.isfinite(value) else None
        figures[f"{name}_interval"] = np.percentile(finite, [2.5, 97.5]).tolist() if count > 1 and len(finite) else None
    figures["kl_median"], figures["kl_p99"], figures["kl_max"] = np.percentile(kl[kept], [50, 99, 100]).tolist()
    return figures | {"logit_error_max": float(table["logit_error"].to_numpy()[kept].max())}


def report_quality(report: Report, arms: list[Row], extra: dict[str, list[Any]]) -> None:
    """The main table, with `extra` columns for each arm."""
    brackets = "Brackets hold 95% intervals, resampled by document."
    report.table(
        "Each arm against the first. KL is KL(baseline ‖ arm) in nats over all positions. "
        + (brackets if arms[0]["documents"] > 1 else "One document gives no intervals; a lower --seq_len cuts it up."),
        _columns(arms, arms) | extra,
        main=True,
    )


def report_domains(report: Report, arms: list[Row]) -> None:
    if len(arms[0]["domains"]) > 1:
        report.heading("By domain")
        for domain, first in arms[0]["domains"].items():
            caption = f"{domain}: {counted(first['documents'], 'document')}, {counted(first['positions'], 'position')}."
            report.table(caption, _columns(arms, [arm["domains"][domain] for arm in arms]))


def _columns(arms: list[Row], rows: list[Row]) -> dict[str, list[Any]]:
    def bounded(name: str) -> list[Any]:
        return [interval(row[name], row[f"{name}_interval"]) for row in rows]

    return {
        "Arm": [arm["name"] for arm in arms],
        "Perplexity": bounded("perplexity"),
        "Difference": bounded("perplexity_difference"),
        "KL mean": bounded("kl_mean"),
        "Median": [row["kl_median"] for row in rows],
        "p99": [row["kl_p99"] for row in rows],
        "Max": [row["kl_max"] for row in rows],
        "Top-1": bounded("top1_agreement"),
    }
