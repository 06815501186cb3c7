"""What the studies share: a model, a corpus, a folder, and a sweep over them."""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kimi_k3.arguments import user_path
from kimi_k3.edit_lists import Edits
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import stored
from kimi_k3.experiments.corpus.documents import Document, corpus_hash
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.preview import preview
from kimi_k3.experiments.corpus.reading import Corpus, Reading
from kimi_k3.experiments.report import first_document
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.experiments.sweep.documents import draw_documents
from kimi_k3.experiments.sweep.estimate import Cost, announce
from kimi_k3.experiments.sweep.planning import plan_sweep
from kimi_k3.experiments.sweep.results import Result, describe_history
from kimi_k3.experiments.sweep.resuming import DRIVE_FIGURES, ResumableRun
from kimi_k3.experiments.sweep.store import Store
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.experiments.sweep.waves import SweepWave
from kimi_k3.experiments.upgrades.settings import Given
from kimi_k3.offload import Model, load
from kimi_k3.offload.api.planning import PLAN_OPTIONS, load_for_plan
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.api.settings import MACHINE_OPTIONS, join_first
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.identity import require_made_for
from kimi_k3.offload.checkpoint.outline import outline_checkpoint
from kimi_k3.offload.checkpoint.places import SAMPLE, ModelName, find_folders
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.identity import evidence
from kimi_k3.offload.identity.functions import reductions_identity
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.selection import Selection
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.router import Policy

PathLike = str | os.PathLike[str]
DISK_RATE = "3GB"
RUN_FIGURES = ("disk_bytes", "seconds", "waves", "token_layers", "arithmetic", "expert_bytes_by_process")


class Study:
    """Call `read`, and then `open`, `sweep` and `conclude`, each inside the one before; or `open` and `plan`."""

    def __init__(
        self,
        name: str,
        model: ModelName,
        out: PathLike | None,
        progress: bool,
        machine: dict[str, Any],
        plan: bool = False,
        layers: int | None = None,
    ) -> None:
        """With `layers`, only the embedding and so many layers are opened, and no collector may need more."""
        if unknown := machine.keys() - MACHINE_OPTIONS - {*PLAN_OPTIONS, "adapter"}:
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        if not plan and (for_plans := [name for name in PLAN_OPTIONS if machine.get(name) is not None]):
            raise K3Error(f"--{for_plans[0]} describes a machine for --plan. Give that too, or leave it out.")
        self._plans = plan
        if out is None and not plan:
            raise K3Error("Give --out, a folder for the results; or --plan, to learn the cost first.")
        self._hosts, self._model_name, self._header_bytes = join_first(machine), os.fspath(model), 0
        self.name, self._progress, self._machine = name, progress, machine
        self.store = Store(user_path(os.devnull if out is None else out))
        try:
            self.checkpoint = open_checkpoint(model, layers)
        except K3Error:
            if not plan:
                raise
            self.checkpoint, self._header_bytes = _outline(model, layers)
        self.config, self.index = self.checkpoint.config, self.checkpoint.index
        self.documents: list[Document] = []
        self.summary: dict[str, Any] = {}
        self.arms: list[Arm] = []  # as they are stored
        self.order: list[int] = []  # for each arm as it was given, its place among those stored
        self._corpus: dict[str, Any] = {}
        self._origin: stored.Origin | None = None

    def read(self, corpus: Corpus | None, options: Options) -> None:
        budget_bytes = parse_size(self._machine.get("memory") or limits.default_budget())
        reading = Reading(SAMPLE if corpus is None else corpus, self.checkpoint, options, budget_bytes)
        self.documents, self._origin = draw_documents(self.name, reading, self.store, self.tell)
        if corpus is not None:
            Terminal(quiet=not self._progress).say(reading.account.listing())
        paths = [] if corpus is None else reading.paths
        self._corpus = {"path": paths[0] if len(paths) == 1 else paths or None}
        self._corpus |= options.described() | reading.account.summary()

    def tell(self, value: Any) -> Any:
        """The first process's value. Only it has the folder."""
        return self._hosts.tell(value)[0]

    def beside(self, out: Path, documents: list[Document]) -> "Study":
        """Another study on the same open model."""
        other = copy.copy(self)
        other.store = Store(out)
        other.documents = documents
        other._origin = None
        return other

    def open(self) -> Model:
        """Load the model now that the corpus, which counts against the budget, is in memory."""
        if self._plans:
            model = load_for_plan(self.checkpoint, self._progress, **self._machine)
            model.runtime.make_room_for(Demand(host_bytes=self._header_bytes))
        else:
            options = {name: value for name, value in self._machine.items() if name not in PLAN_OPTIONS}
            model = load(self.checkpoint, progress=self._progress, **options)
        self.runtime: Runtime = model.runtime
        return model

    @contextlib.contextmanager
    def sweep(self, arms: list[Arm], collectors: list[Collector], **options: Any) -> Iterator[None]:
        """Run the sweep or what is left of it, and hold the folder while the caller writes the results."""
        sweep = Sweep(self.runtime, self.documents, self.as_stored(arms), collectors)
        with self.claim(sweep.arms, **options):
            for described, arm in zip(self.summary["arms"], sweep.arms, strict=True):
                described["terms"] = arm.terms or None
            self.run(sweep)
            yield

    def plan(
        self,
        arms: list[Arm],
        collectors: list[Collector],
        disk_rate: str | int,
        later: Callable[[], dict[str, Cost]] = dict,
    ) -> Result:
        """What `out` has finished of the same documents and arms is not counted. `later` prices what follows."""
        rate = parse_disk_rate(disk_rate)
        sweep = Sweep(self.runtime, self.documents, self.as_stored(arms), collectors)
        pending = np.ones((len(arms), len(self.documents)), bool)
        self.require_same(sweep.arms)
        if self.tell(self.store.setting("corpus")):
            pending = ResumableRun(sweep, self.store).pending
        summary, text = plan_sweep(sweep, pending, rate, later())
        corpus = self.describe_corpus()
        text = f"{first_document.as_text(corpus['first_document'])}\n\n{text}"
        return Result(self.store.out, {"study": self.name, "corpus": corpus, "plan": summary}, {}, text)

    def require_same(self, arms: list[Arm], **options: Any) -> None:
        """For a plan, which does not take the folder: refuse one that holds another study."""
        fixed = self._fixed(arms) | options
        if self._header_bytes:  # an outline has no weights to know the model by
            del fixed["model"]
        fixed["evidence"] = self._evidence(arms) if self.store.setting("evidence") else {}
        self.store.require_same(json.loads(json.dumps(fixed)), self._given(arms), only_these=True)

    def as_stored(self, arms: list[Arm]) -> list[Arm]:
        """Those that the folder has keep their places, and added ones follow."""
        places = {name: place for place, name in enumerate(self.tell(self.store.of_arms("name")))}
        self.arms = [arms[0], *sorted(arms[1:], key=lambda arm: places.get(arm.name, len(places)))]
        places = {arm.name: place for place, arm in enumerate(self.arms)}
        self.order = [places[arm.name] for arm in arms]
        return self.arms

    @contextlib.contextmanager
    def claim(self, arms: list[Arm], selection: Selection | None = None, **options: Any) -> Iterator[None]:
        """Hold the folder, which must be new or have this very study. A capture has a `selection`."""
        if selection:
            options["reductions"] = reductions_identity(self.config, selection).digest
        settings, fixed = self.runtime.settings, self._fixed(arms) | options
        facts = {name: [value] for name, value in fixed.items() if name != "model"}
        settings.hosts.agree({"the arms' names": [arm.name for arm in arms]} | facts)
        with contextlib.ExitStack() as stack:

            def take_folder() -> dict[str, Any]:
                """Returns what the summary takes from the stored settings."""
                evidenced = fixed | {"evidence": self._evidence(arms, selection)}
                claimed = stack.enter_context(self.store.claim(evidenced, self._given(arms, selection)))
                return {"arms": claimed["arms"], **describe_history(claimed)}

            as_stored = settings.hosts.on_first(take_folder) or {}
            has_them = self._origin is None and (self.store.out / stored.FILE).exists()
            if self.documents and not has_them:
                settings.hosts.on_first(lambda: stored.write_documents(self.store.out, self.documents, self._origin))
            folder = str(self.checkpoint.folder)
            self.summary = {
                "model": {"name": self._model_name, "folder": folder, "fingerprint": fixed["model"]},
                "corpus": self.describe_corpus() | {"sha256": fixed["corpus"]},
                "arms": fixed["arms"],
                **({"layers": fixed["layers"]} if "layers" in fixed else {}),
                "device": settings.platform,
                "hardware": hardware(settings.device),
                "budget_bytes": settings.budget_bytes,
                "processes": settings.hosts.count,
                "devices": len(settings.devices),
                **options,
                **as_stored,
            }
            yield

    def describe_corpus(self) -> dict[str, Any]:
        tokens = sum(len(document.ids) for document in self.documents)
        shown = {"first_document": preview(self.documents[0], self.checkpoint.tokenizer)} if self.documents else {}
        return self._corpus | {"documents": len(self.documents), "tokens": tokens} | shown

    def _fixed(self, arms: list[Arm]) -> dict[str, Any]:
        """What a run must share with the one whose folder it goes on in."""
        extent = {"layers": self.index.first_layers} if self.index.first_layers else {}
        return extent | {
            "study": self.name,
            "model": self.checkpoint.fingerprint(),
            "corpus": corpus_hash(self.documents),
            "arms": [arm.describe(self.config) for arm in arms],
            "device": self.runtime.settings.platform,
            "jax": evidence.jax_version(),
        }

    def _evidence(self, arms: list[Arm], selection: Selection | None = None) -> dict[str, Any]:
        """For the users' functions, by their digests."""
        identities = [identity for arm in arms for identity in arm.identities(self.config).values()]
        if selection:
            identities.append(reductions_identity(self.config, selection))
        return {digest: gather()._asdict() for digest, gather in dict(identities).items() if gather}

    def _given(self, arms: list[Arm], selection: Selection | None = None) -> Given:
        return Given(self.config, {arm.name: arm for arm in arms}, selection)

    def run(self, sweep: Sweep) -> None:
        (run := ResumableRun(sweep, self.store)).finish(partial(self._announce, sweep))
        sweep.runner.weights.release()
        self.summary |= {key: run.progress[key] for key in (*RUN_FIGURES, *DRIVE_FIGURES)}

    def spec(
        self, numerics: str, backbone: str, top_k: int | None, policy: Policy | str | None, edits: Edits = ()
    ) -> RunSpec:
        spec = self.runtime.spec.changed(self.config, numerics, backbone).with_routing(self.config, top_k, policy)
        require_made_for(self.checkpoint, spec.masks)
        return spec.with_edits(self.config, edits, self.runtime.settings.chunk_rows)

    def conclude(self, write: Callable[[], Result]) -> Result:
        """The first process writes the results. The others get its summary and its text."""
        result = self._hosts.on_first(write)
        summary, text = self.tell(result and [result.summary, result.text])
        return result or Result(self.store.out, summary, {}, text)

    def _announce(self, sweep: Sweep, waves: list[SweepWave]) -> None:
        if self._progress:
            self.runtime.terminal.say(announce(sweep, waves))
        ks = (sum(sweep.arms[n].spec.top_k for n in wave.running) for wave in waves)
        choices = [
            k * sum(len(self.documents[n].ids) for n in wave.documents) for k, wave in zip(ks, waves, strict=True)
        ]
        self.checkpoint.warn_of_fetches(self.runtime.settings.hosts, choices)

    def documents_table(self) -> pa.Table:
        rows = ({"domain": d.domain, "source": d.source, "tokens": len(d.ids)} for d in self.documents)
        table = pa.Table.from_pylist([{"document": number, **row} for number, row in enumerate(rows)])
        groups = [document.group for document in self.documents]
        return table.append_column("group", [groups]) if any(groups) else table


def _outline(model: ModelName, layers: int | None) -> tuple[Checkpoint, int]:
    try:
        folder = find_folders(model)[0]
    except K3Error as error:
        files = "config.json, tiktoken.model and tokenizer_config.json"
        raise K3Error(f"{error} For a plan, a folder with its {files} is enough.") from error
    return outline_checkpoint(folder, layers)


def parse_disk_rate(given: str | int) -> int:
    if not (rate := parse_size(given)):
        raise K3Error("disk_rate must be above 0.")
    return rate
