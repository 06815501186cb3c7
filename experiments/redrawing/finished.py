"""A finished study, read back from its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.figures import Figures
from kimi_k3.experiments.sweep.store import VERSION, read_table
from kimi_k3.experiments.upgrades.finished import upgrade

LARGE = ("corpus", "positions", "trace")  # tables that no report draws from directly
SAME_ARM = ("top_k", "numerics", "backbone", "kernels", "policy_sha256", "edits_sha256", "quantized")


@dataclass
class Finished:
    name: str
    summary: dict[str, Any]
    tables: dict[str, pa.Table]
    figures: Figures | None  # of `ablate` and `verify`

    def absorb(self, other: "Finished") -> bool:
        """Take another ablation's arms, if it has the same model, documents, units and baseline."""
        if not (self.figures and other.figures and self._pairing_key() and self._pairing_key() == other._pairing_key()):
            return False
        ours, names = {arm["name"]: arm for arm in self.summary["arms"]}, {}
        for arm in other.summary["arms"][1:]:
            if (name := arm["name"]) not in ours or _identity(ours[name]) != _identity(arm):
                names[name] = f"{name} ({other.name})" if name in ours else name
                self.summary["arms"].append(arm | {"name": names[name]})
        self.figures.adopt(other.figures, names)
        self.summary["scans"] = other.summary.get("scans", {}) | self.summary.get("scans", {})
        if (note := other.summary.get("note")) and note != self.summary.get("note"):
            self.summary["note"] = f"{self.summary.get('note', '')} Of {other.name}: {note}".strip()
        self.name = f"{self.name}+{other.name}"[:100]
        return True

    def _pairing_key(self) -> Any:
        """What ablations must share to be merged. None for one with generations or a schedule: it keeps its section."""
        summary = self.summary
        if not self.figures or summary["study"] != "ablate" or "schedule" in summary or "generations" in self.tables:
            return None
        units = [units.of_document.tolist() for units in self.figures.units.values()]
        return summary["model"]["fingerprint"], summary["corpus"]["sha256"], units, _identity(summary["arms"][0])


def open_finished(folder: Path, name: str, studies: Any) -> Finished:
    """Its intervals are computed again, and nothing in the folder is written."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        if summary["format"] != "kimi-k3-summary" or summary["version"] > VERSION or summary["study"] not in studies:
            raise K3Error(f"{folder} holds a study of a later version. Upgrade kimi-k3-jax.")
    except OSError as error:
        raise K3Error(
            f"{folder} holds no finished study: it has no summary.json. Run its command to the end."
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise K3Error(f"{folder / 'summary.json'} is not the summary of a study.") from error
    tables = {path.stem: read_table(path) for path in sorted(folder.glob("*.parquet")) if path.stem not in LARGE}
    summary, tables = upgrade(summary, tables)
    if summary["study"] not in ("ablate", "verify"):
        return Finished(name, summary, tables, None)
    figures = Figures.of_finished(folder)
    for arm in summary["arms"]:
        figures.describe(arm)
    if not summary.get("generate"):
        tables.pop("generations", None)
    return Finished(name, summary, tables, figures)


def _identity(arm: dict[str, Any]) -> list[Any]:
    return [arm.get(key) for key in SAME_ARM]
