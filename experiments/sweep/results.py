"""The end of a study: writing its tables, report and summary, and the `Result` that it returns."""

import platform
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.experiments.report.page import Report, page
from kimi_k3.experiments.sweep.figures import Figures
from kimi_k3.experiments.sweep.settings import Settings
from kimi_k3.experiments.sweep.store import VERSION, Store
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hardware import hardware

Draw = Callable[[dict[str, Any], dict[str, pa.Table]], Report]  # from a summary and tables, so no model is needed
PACKAGES = ("kimi-k3-jax", "jax", "jaxlib", "numpy")
CHANGED_BITS = (
    "This study was resumed by a release or on an instruction set that rounds differently, from {places}. "
    "Each arm is compared with a baseline that changed at the same place. A run from the start may differ "
    "in the last digits."
)
CHANGED_JAX = "This study has run under {versions}. A run under one of them alone may differ in the last digits."
UNCHECKED = (
    "The release that began it stored nothing by which to know {functions} again here. "
    "If any of those has changed since, the figures mix two functions."
)


@dataclass(frozen=True)
class Result:
    """What a study left in its folder. `print` it for the main table."""

    out: Path
    summary: dict[str, Any]
    tables: dict[str, pa.Table]
    text: str

    def __repr__(self) -> str:
        return self.text

    def compare(self, arm: str, other: str) -> pa.Table:
        """Two arms' ratio of perplexities and differences, with paired 95% intervals: overall, and then by domain."""
        if self.summary.get("study") not in ("ablate", "verify") or "plan" in self.summary:
            raise K3Error("Only the arms of a finished `ablate` or `verify` can be compared.")
        return pa.Table.from_pylist(Figures.of_finished(self.out).compare(arm, other))


def title_of(summary: dict[str, Any]) -> str:
    return Path(summary["model"]["folder"]).resolve().name


def describe_history(settings: Settings) -> dict[str, Any]:
    """For the summary of a study that has these stored settings. What could not be checked is said at once."""
    history, described = settings["history"], {}
    if history["earlier_jax"]:
        described["jax_versions"] = [*history["earlier_jax"], settings["jax"]]
    if history["unchecked"]:
        described["unchecked"] = history["unchecked"]
        logging.warning("%s", _note(described))
    return described


def _note(summary: dict[str, Any]) -> str:
    """What changed while the study was resumed, if anything."""
    notes = []
    if changes := summary.get("arithmetic", [])[1:]:
        places = " and ".join(
            f"document {c['document']}, layer {c['layer']}" + " of the added arms" * ("arm" in c) for c in changes
        )
        notes.append(CHANGED_BITS.format(places=places))
    if versions := summary.get("jax_versions"):
        notes.append(CHANGED_JAX.format(versions=" and then ".join(f"jax {version}" for version in versions)))
    if functions := summary.get("unchecked"):
        notes.append(UNCHECKED.format(functions=", ".join(functions)))
    return " ".join(notes)


def publish(store: Store, name: str, summary: dict[str, Any], tables: dict[str, pa.Table], draw: Draw) -> Result:
    """Write the tables, then the figures and the report, and last of all `summary.json`. A failure keeps the rest."""
    for table_name, table in tables.items():
        store.write_table(table_name, table)
    report = draw(summary, tables)
    if note := _note(summary):
        summary = summary | {"note": note}
        report.paragraph(note)
    versions = {package: metadata.version(package) for package in PACKAGES} | {"python": platform.python_version()}
    about = {"format": "kimi-k3-summary", "version": VERSION, "study": name, "hardware": hardware()}
    summary = about | summary | {"versions": versions}
    for figure_name, png in report.figures.items():
        store.write_bytes(f"{figure_name}.png", png)
    store.write_bytes("report.html", page([(report, summary)]).encode(errors="replace"))
    summary["peak_rss_bytes"] = limits.peak_resident_bytes()
    store.write_json("summary.json", summary)
    return Result(store.out, summary, tables, report.text() + (f"\n\n{note}" if note else ""))
