"""An account of reading a corpus: what was read, what was skipped and what was left unused."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kimi_k3.experiments.corpus.documents import printable

MOST_LINES = 12  # of each kind
MOST_COLUMNS = 200  # that are remembered for a file, whose rows may each have their own


@dataclass
class Account:
    read: dict[str, Counter[str]] = field(default_factory=dict)  # for each file, its rows by their column
    skipped: dict[str, str] = field(default_factory=dict)  # and why
    notes: dict[str, str] = field(default_factory=dict)  # how some rows were taken, and the first of them
    image_files: dict[str, Path] = field(default_factory=dict)  # that rows name, by their SHA-256
    _seen: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    _used: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def begin(self, name: str, kind: str | None = None) -> None:
        """With a `kind`, the file is one thing of that kind, and has no rows."""
        self.read[name] = Counter({kind: 0} if kind else {})

    def count(self, name: str, kind: str) -> None:
        self.read[name][kind] += 1

    def add_columns(self, name: str, filled: Iterable[str], used: Iterable[str]) -> None:
        if len(self._seen[name]) < MOST_COLUMNS:
            self._seen[name].update(filled)
        self._used[name].update(used)

    def note(self, what: str, source: str = "") -> None:
        self.notes.setdefault(what, source)

    def unused(self) -> list[str]:
        """The columns that have values in some file, and were read in none of its rows."""
        return sorted({printable(column) for name, seen in self._seen.items() for column in seen - self._used[name]})

    def remarks(self) -> list[str]:
        return [f"{what}, as in {source}." if source else f"{what}." for what, source in self.notes.items()]

    def listing(self) -> str:
        read = [f"{name}: {_described(rows)}" for name, rows in self.read.items()]
        skipped = [f"{name}: {why}" for name, why in self.skipped.items()]
        unused = [f"Columns not used: {', '.join(self.unused()):.600}"] if self.unused() else []
        return "\n".join([*_shortened("Read", read), *_shortened("Skipped", skipped), *unused, *self.remarks()])

    def summary(self) -> dict[str, Any]:
        read = {name: sum(rows.values()) for name, rows in self.read.items()}
        return {"read": read, "skipped": self.skipped, "unused_columns": self.unused(), "notes": self.remarks()}


def _shortened(verb: str, lines: list[str]) -> list[str]:
    more = [f"{len(lines) - MOST_LINES:,} more files"] if lines[MOST_LINES:] else []
    return [f"{verb} {line}" for line in (*lines[:MOST_LINES], *more)]


def _described(rows: Counter[str]) -> str:
    counts = (f"{count:,} row{'s' * (count != 1)} of {kind}" if count else kind for kind, count in rows.items())
    return ", ".join(counts) or "no rows"
