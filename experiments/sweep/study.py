"""What `ablate`, `verify` and `routing` share: a model, a corpus, a folder, and a sweep over them."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa

from kimi_k3.arguments import user_path
from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.experiments.sweep.corpus import Document, corpus_hash, read_corpus
from kimi_k3.experiments.sweep.estimate import estimate
from kimi_k3.experiments.sweep.resuming import DRIVE_FIGURES, ResumableRun
from kimi_k3.experiments.sweep.store import VERSION, Store
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload import Model, load
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.api.settings import MACHINE_OPTIONS, join_first
from kimi_k3.offload.checkpoint.places import SAMPLE, ModelName
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hardware import hardware

PathLike = str | os.PathLike[str]
SEQ_LEN = 512
PACKAGES = ("kimi-k3-jax", "jax", "jaxlib", "numpy")


@dataclass(frozen=True)
class Result:
    """What a study left in its folder. `print` it for the main table."""

    out: Path
    summary: dict[str, Any]
    tables: dict[str, pa.Table]
    text: str

    def __repr__(self) -> str:
        return self.text


class Study:
    """Call `read`, and then `open`, `sweep` and `conclude`, each inside the one before."""

    def __init__(self, name: str, model: ModelName, out: PathLike, progress: bool, machine: dict[str, Any]) -> None:
        if unknown := machine.keys() - MACHINE_OPTIONS:
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        join_first(machine)
        self.name, self.store, self._progress, self._machine = name, Store(user_path(out)), progress, machine
        self.checkpoint, self._model_name = open_checkpoint(model), os.fspath(model)
        self.config, self.index = self.checkpoint.config, self.checkpoint.index
        self.documents: list[Document] = []
        self.summary: dict[str, Any] = {}
        self._corpus: dict[str, Any] = {}

    def read(self, corpus: PathLike | None, seq_len: int, max_tokens: int | None) -> None:
        path, memory = SAMPLE if corpus is None else corpus, self._machine.get("memory")
        budget_bytes = limits.default_budget() if memory is None else parse_size(memory)
        self.documents = read_corpus(path, self.checkpoint, seq_len, max_tokens, budget_bytes)
        self._corpus = {"path": corpus and os.fspath(corpus), "seq_len": seq_len, "max_tokens": max_tokens}

    def open(self) -> Model:
        """Load the model now that the corpus, which counts against the budget, is in memory."""
        model = load(self.checkpoint, progress=self._progress, **self._machine)
        self.runtime: Runtime = model.runtime
        return model

    @contextlib.contextmanager
    def sweep(self, arms: list[Arm], collectors: list[Collector], **options: Any) -> Iterator[None]:
        """Run the sweep or what is left of it, and hold the folder while the caller writes the results."""
        runner, settings = self.runtime.runner, self.runtime.settings
        descriptions = [arm.describe(self.config) for arm in arms]
        sweep = Sweep(runner, self.documents, arms, collectors)
        fixed = {
            "study": self.name,
            "model": self.checkpoint.fingerprint(),
            "corpus": corpus_hash(self.documents),
            "arms": descriptions,
            "device": settings.device.platform,
            "jax": metadata.version("jax"),
            **options,
        }
        facts = {name: [value] for name, value in fixed.items() if name != "model"}
        settings.hosts.agree({"the arms' names": [arm.name for arm in arms]} | facts)
        with self.store.claim(fixed) if settings.hosts.index == 0 else contextlib.nullcontext():
            (run := ResumableRun(sweep, self.store)).finish(partial(self._announce, sweep))
            runner.weights.release()
            tokens = sum(len(document.ids) for document in self.documents)
            folder, count = str(self.checkpoint.folder), len(self.documents)
            self.summary = {
                "model": {"name": self._model_name, "folder": folder, "fingerprint": fixed["model"]},
                "corpus": self._corpus | {"sha256": fixed["corpus"], "documents": count, "tokens": tokens},
                "arms": descriptions,
                "device": settings.device.platform,
                "hardware": hardware(settings.device),
                "budget_bytes": settings.budget_bytes,
                **{key: run.progress[key] for key in ("disk_bytes", "seconds", "waves")},
                "processes": settings.hosts.count,
                "devices": len(settings.devices),
                **{key: run.progress.get(key) for key in ("expert_bytes_by_process", *DRIVE_FIGURES)},
                **options,
            }
            yield

    def conclude(self, write: Callable[[], Result]) -> Result:
        """The first process writes the results. The others get its summary and its text."""
        hosts = self.runtime.settings.hosts
        result = write() if hosts.index == 0 else None
        summary, text = hosts.tell(result and [result.summary, result.text])[0]
        return result or Result(self.store.out, summary, {}, text)

    def _announce(self, sweep: Sweep, waves: list[range]) -> None:
        self.runtime.terminal.say(estimate(sweep, waves))
        k = sum(arm.spec.top_k for arm in sweep.arms)
        choices = [k * sum(len(self.documents[n].ids) for n in wave) for wave in waves]
        self.checkpoint.warn_of_fetches(self.runtime.settings.hosts, choices)

    def documents_table(self) -> pa.Table:
        rows = ({"domain": d.domain, "source": d.source, "tokens": len(d.ids)} for d in self.documents)
        return pa.Table.from_pylist([{"document": number, **row} for number, row in enumerate(rows)])


def publish(
    store: Store, name: str, summary: dict[str, Any], tables: dict[str, pa.Table], draw: Callable[[], Report]
) -> Result:
    """Write the tables, then the figures and the report, and last of all `summary.json`. A failure keeps the rest."""
    for table_name, table in tables.items():
        store.write_table(table_name, table)
    report = draw()
    versions = {package: metadata.version(package) for package in PACKAGES} | {"python": platform.python_version()}
    about = {"format": "kimi-k3-summary", "version": VERSION, "study": name, "hardware": hardware()}
    summary = about | summary | {"versions": versions}
    for figure_name, png in report.figures.items():
        store.write_bytes(f"{figure_name}.png", png)
    store.write_bytes("report.html", report.html(summary).encode(errors="replace"))
    summary["peak_rss_bytes"] = limits.peak_resident_bytes()
    store.write_json("summary.json", summary)
    return Result(store.out, summary, tables, report.text())
