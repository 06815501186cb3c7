"""From the rows of each position to each arm's figures, and the paired difference of any two: overall and by domain."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.intervals import Floats, estimate, find_units
from kimi_k3.experiments.sweep.store import read_table, sound_table
from kimi_k3.experiments.upgrades.finished import upgrade_positions

Row = dict[str, Any]

# Of a document's sums: its positions, their KL and agreements; its scored tokens, and their loss.
MEASURES: dict[str, tuple[Callable[[Floats], Any], str]] = {
    "perplexity": (lambda sums: np.exp(sums[4] / sums[3]), "perplexity"),
    "kl_mean": (lambda sums: sums[1] / sums[0], "log"),
    "top1_agreement": (lambda sums: sums[2] / sums[0], "share"),
}
COLUMNS = 5


class Figures:
    """Those of a study's documents, from its folder's `positions.parquet`. One arm's rows are held at a time."""

    def __init__(self, folder: Path, documents: pa.Table) -> None:
        are_groups = "group" in documents.column_names
        self.sources = np.array(documents["group" if are_groups else "source"].to_pylist(), object)
        domains = np.array(documents["domain"].to_pylist(), object)
        self._parts = {None: np.ones(len(domains), bool)} | {name: domains == name for name in dict.fromkeys(domains)}
        self.sums: dict[str, Floats] = {}  # by arm: [documents, COLUMNS]
        self._extremes: dict[tuple[str, str | None], Row] = {}
        for name, table in _by_arm(folder / "positions.parquet"):
            if not self.sums:
                self.baseline, self._best = name, table["top1"].to_numpy()
            self._add(name, table)
        self.sizes = self.sums[self.baseline][:, 0]
        self.units = {
            name: find_units(self.sources[chosen], self.sizes[chosen], domains[chosen], are_groups)
            for name, chosen in self._parts.items()
        }

    @classmethod
    def of_finished(cls, folder: Path) -> "Figures":
        return cls(folder, read_table(folder / "documents.parquet"))

    def adopt(self, other: "Figures", names: dict[str, str]) -> None:
        """Take arms of another study of the same documents and baseline, under new names."""
        self.sums |= {new: other.sums[name] for name, new in names.items()}
        self._extremes |= {(new, d): other._extremes[name, d] for name, new in names.items() for d in self._parts}

    def describe(self, arm: Row) -> None:
        """Add its figures to an arm's description."""
        for domain in self._parts:
            row = arm if domain is None else arm.setdefault("domains", {}).setdefault(domain, {})
            units, sums = self.units[domain], self._sums(domain, arm["name"])
            row |= {"documents": len(units.of_document), "positions": int(sums[:, 0].sum())}
            row |= {"resampled": units.kind, "resampled_count": units.number}
            for name, (statistic, scale) in MEASURES.items():
                row[name], row[f"{name}_interval"] = estimate(units, sums, statistic, scale)
            row |= self._ratio(domain, arm["name"], self.baseline)
            row |= self._difference("perplexity", domain, arm["name"], self.baseline)
            row |= self._extremes[arm["name"], domain]

    def compare(self, arm: str, other: str) -> list[Row]:
        """The perplexity of `arm` over that of `other`, and each figure less the other's. The first row is overall."""
        if unknown := [name for name in (arm, other) if name not in self.sums]:
            raise K3Error(f"There is no arm {unknown[0]!r:.60}. The arms are {', '.join(map(repr, self.sums)):.600}.")
        rows: list[Row] = [{"arm": arm, "other": other, "domain": domain} for domain in self._parts]
        for row in rows:
            row |= self._ratio(row["domain"], arm, other)
            for name in MEASURES:
                row |= self._difference(name, row["domain"], arm, other)
        return rows

    def _ratio(self, domain: str | None, arm: str, other: str) -> Row:
        """Unlike a difference of perplexities, it does not take on the spread of the documents' own."""
        tokens, loss = self._sums(domain, arm)[:, 3:].T
        sums = np.stack([tokens, loss - self._sums(domain, other)[:, 4]], axis=1)
        value, bounds = estimate(self.units[domain], sums, lambda total: np.exp(total[1] / total[0]), "log")
        return {"perplexity_ratio": value, "perplexity_ratio_interval": bounds}

    def _difference(self, name: str, domain: str | None, arm: str, other: str) -> Row:
        statistic, both = MEASURES[name][0], np.hstack([self._sums(domain, arm), self._sums(domain, other)])
        value, bounds = estimate(self.units[domain], both, lambda s: statistic(s[:COLUMNS]) - statistic(s[COLUMNS:]))
        return {f"{name}_difference": value, f"{name}_difference_interval": bounds}

    def _sums(self, domain: str | None, arm: str) -> Floats:
        return self.units[domain].sums(self.sums[arm][self._parts[domain]])

    def _add(self, name: str, table: pa.Table) -> None:
        document, kl, nll, error = (table[key].to_numpy() for key in ("document", "kl", "nll", "logit_error"))
        counted = table["counted"].to_numpy()
        values = (
            counted,
            kl * counted,
            counted & (table["top1"].to_numpy() == self._best),
            ~np.isnan(nll),
            np.nan_to_num(nll),
        )
        self.sums[name] = np.stack([np.bincount(document, own, len(self.sources)) for own in values], axis=1)
        for domain, chosen in self._parts.items():
            kept = chosen[document] & counted
            ranks = dict(
                zip(("kl_median", "kl_p99", "kl_max"), np.percentile(kl[kept], [50, 99, 100]).tolist(), strict=True)
            )
            self._extremes[name, domain] = ranks | {"logit_error_max": float(error[kept].max())}


def _by_arm(path: Path) -> Iterator[tuple[str, pa.Table]]:
    """A row group has the rows of one arm."""
    file = sound_table(path)
    groups = map(file.read_row_group, range(file.num_row_groups))
    for name, own in itertools.groupby(groups, lambda table: table["arm"][0].as_py()):
        yield name, upgrade_positions(pa.concat_tables(table.drop_columns("arm") for table in own))
