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
from rich.console import Console

from kimi_k3.experiments.report.page import Report
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.corpus import Document, corpus_hash, read_corpus
from kimi_k3.experiments.sweep.estimate import estimate
from kimi_k3.experiments.sweep.store import VERSION, Store
from kimi_k3.experiments.sweep.sweep import Collector, Sweep
from kimi_k3.offload.api.settings import join_first, make_settings
from kimi_k3.offload.checkpoint.bundled import SAMPLE
from kimi_k3.offload.checkpoint.folder import Checkpoint, open_checkpoint
from kimi_k3.offload.checkpoint.identity import require_one_model
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.installer.streaming import forecast
from kimi_k3.offload.machine import limits as machine
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.machine.progress import TerminalProgress
from kimi_k3.offload.runner.scheduler import Scheduler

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
    def __init__(self, name: str, model: ModelName, out: PathLike, progress: bool, machine: dict[str, Any]) -> None:
        join_first(machine)
        self._machine = machine
        self.name, self.progress, self.store = name, progress, Store(Path(out).expanduser())
        self.checkpoint: Checkpoint = open_checkpoint(model)
        self.config, self._model = self.checkpoint.config, os.fspath(model)
        self.index = WeightIndex(self.config, self.checkpoint.tensors)
        self.index.check()
        self.documents: list[Document] = []
        self.summary: dict[str, Any] = {}
        self._corpus: dict[str, Any] = {}

    def read(self, corpus: PathLike | None, seq_len: int, max_tokens: int | None) -> None:
        self.documents = read_corpus(SAMPLE if corpus is None else corpus, self.checkpoint, seq_len, max_tokens)
        self._corpus = {"path": corpus and os.fspath(corpus), "seq_len": seq_len, "max_tokens": max_tokens}

    def prepare(self) -> None:
        """Call once the corpus is read, which counts against the budget."""
        self.scheduler = Scheduler(self.index, make_settings(**self._machine))
        self.hosts = self.scheduler.settings.hosts
        require_one_model(self.hosts, self.checkpoint, self.index)
        self.scheduler.observers += [TerminalProgress()] if self.progress else []

    @contextlib.contextmanager
    def sweep(self, arms: list[Arm], collectors: list[Collector], **settings: Any) -> Iterator[None]:
        """Run the sweep or what is left of it, and hold the folder while the caller writes the results."""
        sweep, device = Sweep(self.scheduler, self.documents, arms, collectors), self.scheduler.settings.device
        fixed = {
            "study": self.name,
            "model": self.checkpoint.fingerprint(),
            "corpus": corpus_hash(self.documents),
            "arms": sweep.descriptions,
            "device": device.platform,
            "jax": metadata.version("jax"),
            **settings,
        }
        facts = {name: [value] for name, value in fixed.items() if name != "model"}
        self.hosts.agree({"the arms' names": [arm.name for arm in arms]} | facts)
        with self.store.claim(fixed) if self.hosts.index == 0 else contextlib.nullcontext():
            sweep.run(self.store, partial(self._announce, sweep), self.say)
            tokens = sum(len(document.ids) for document in self.documents)
            self.summary = {
                "model": {"name": self._model, "folder": str(self.checkpoint.folder), "fingerprint": fixed["model"]},
                "corpus": self._corpus
                | {"sha256": fixed["corpus"], "documents": len(self.documents), "tokens": tokens},
                "arms": sweep.descriptions,
                "device": device.platform,
                "hardware": hardware(device),
                "budget_bytes": self.scheduler.settings.budget_bytes,
                **{key: sweep.progress[key] for key in ("disk_bytes", "seconds", "waves")},
                "processes": self.hosts.count,
                "devices": len(self.scheduler.settings.shares.devices),
                "expert_bytes_by_process": sweep.progress.get("expert_bytes_by_process"),
                **settings,
            }
            del self.scheduler, sweep  # and their buffers
            yield

    def conclude(self, write: Callable[[], Result]) -> Result:
        """The first process writes the results. The others get its summary and its text."""
        result = write() if self.hosts.index == 0 else None
        summary, text = self.hosts.tell(result and [result.summary, result.text])[0]
        return result or Result(self.store.out, summary, {}, text)

    def _announce(self, sweep: Sweep, waves: list[range]) -> None:
        self.say(estimate(sweep, waves))
        k = sum(description["top_k"] for description in sweep.descriptions)
        forecast(
            self.checkpoint.install, self.hosts, [k * sum(len(self.documents[n].ids) for n in wave) for wave in waves]
        )

    def say(self, message: str) -> None:
        if self.progress:
            Console(stderr=True, markup=False, highlight=False, soft_wrap=True).print(message)

    def documents_table(self) -> pa.Table:
        return pa.Table.from_pylist(
            [
                {"document": n, "domain": d.domain, "source": d.source, "tokens": len(d.ids)}
                for n, d in enumerate(self.documents)
            ]
        )


def publish(store: Store, name: str, summary: dict[str, Any], tables: dict[str, pa.Table], report: Report) -> Result:
    """Write the tables, the figures and the report, and last of all `summary.json`."""
    versions = {package: metadata.version(package) for package in PACKAGES} | {"python": platform.python_version()}
    summary = {
        "format": "kimi-k3-summary",
        "version": VERSION,
        "study": name,
        "hardware": hardware(),
        **summary,
        "versions": versions,
    }
    for table_name, table in tables.items():
        store.write_table(table_name, table)
    for figure_name, png in report.figures.items():
        store.write_bytes(f"{figure_name}.png", png)
    store.write_bytes("report.html", report.html(summary).encode(errors="replace"))
    summary["peak_rss_bytes"] = machine.peak_resident_bytes()
    store.write_json("summary.json", summary)
    return Result(store.out, summary, tables, report.text())
