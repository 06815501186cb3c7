"""What of a model is on the disk, and what is missing or damaged."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import shard_names
from kimi_k3.offload.checkpoint.places import ModelName, find_file, find_folders
from kimi_k3.offload.hub import cache
from kimi_k3.offload.hub.repository import Listed
from kimi_k3.offload.installer import integrity
from kimi_k3.offload.installer.extent import count_layers
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.ledger import Entry
from kimi_k3.offload.installer.parts import State, describe
from kimi_k3.offload.installer.streaming import DAMAGED
from kimi_k3.offload.machine.progress import Advance, Terminal


@dataclass
class Survey:
    folders: list[str]
    repository: str | None = None  # None for a folder that `download` did not make
    revision: str | None = None
    streaming: bool = False
    disk_cache_bytes: int | None = None
    shards: int = 0
    whole_shards: int = 0
    present_bytes: int = 0
    missing_bytes: int | None = None
    missing_experts: int = 0
    missing: list[str] = field(default_factory=list)  # the files that keep it from running
    damaged: list[str] = field(default_factory=list)
    cure: str | None = None
    share: list[int] | None = None  # the number of processes, and the one whose experts were downloaded
    layers: int | None = None  # if it is only the first layers, without the head


def survey(model: ModelName, deep: bool = False, progress: bool = True) -> Survey:
    """`deep` reads every byte. In an install, what it finds is kept from being used until `download` repairs it."""
    folders, terminal = find_folders(model), Terminal(quiet=not progress)
    if (install := Install.find(folders[0])) is None:
        return _survey_folders(folders, deep, terminal)
    found = _survey_install(install)
    if deep:
        with terminal.counting("Checking", found.present_bytes) as advance:
            entries = [entry for entry in install.ledger.entries().values() if entry.role]
            damaged = [name for entry in entries for name in _check(install, entry, advance)]
        found = _survey_install(install)
        found.damaged = list(dict.fromkeys([*found.damaged, *damaged]))
    found.cure = install.cure() if found.missing or found.damaged else None
    return found


def _survey_install(install: Install) -> Survey:
    ledger, repository = install.ledger, install.repository
    found = Survey(list(map(str, install.folders)), repository.id, repository.commit)
    found.share = ledger.setting("share")
    found.layers = ledger.setting("layers")
    needed_shards = ledger.setting("needed_shards")
    found.missing = [name for name in ledger.entries("small") if not (install.folder / name).is_file()]
    if not (shards := ledger.entries("shard")):
        found.missing.append("all the shards")
    missing_experts = set[tuple[int | None, int | None]]()  # an expert's matrices may lie in two shards
    for name, entry in shards.items():
        if (needed_shards is None or name in needed_shards) and not install.serves(name, found.layers):
            found.missing.append(name)
        if install.partial(name):
            parts = ledger.overlapping(name)
            lacking = [part for part in parts if part.state != State.PRESENT]
            found.present_bytes += sum(part.nbytes for part in parts if part.state == State.PRESENT)
            experts = (part for part in lacking if part.expert is not None and part.is_needed_by(found.layers))
            missing_experts |= {(part.layer, part.expert) for part in experts}
            found.damaged += [describe(part) for part in lacking if part.state == State.DAMAGED]
            if not found.layers or any(part.expert is not None for part in parts):  # the head's shard stays partial
                found.streaming = bool(ledger.setting("stream"))
        elif whole := install.whole(name):
            found.whole_shards += 1
            found.present_bytes += entry.size
            found.damaged += [name] * (entry.stamp == DAMAGED or whole.stat().st_size != entry.size)
    found.missing_experts = len(missing_experts)
    found.shards, found.disk_cache_bytes = len(shards), ledger.setting("disk_cache")
    found.missing_bytes = sum(entry.size for entry in shards.values()) - found.present_bytes if shards else None
    return found


def _check(install: Install, entry: Entry, advance: Advance) -> list[str]:
    read_only = contextlib.suppress(K3Error)  # then the finding is reported, and not kept
    if install.partial(entry.name):
        parts = integrity.damaged_parts(install, entry.name, advance)
        with read_only:
            integrity.condemn(install, entry, parts)
        return list(map(describe, parts))
    if (path := install.whole(entry.name)) and not integrity.matches(entry, path, advance):
        with read_only:
            install.ledger.update(entry.name, stamp=DAMAGED)
        return [entry.name]
    return []


def _survey_folders(folders: list[Path], deep: bool, terminal: Terminal) -> Survey:
    paths = {name: find_file(folders, name) for name in shard_names(folders[0])}
    present = {name: path for name, path in paths.items() if path}
    found = Survey(list(map(str, folders)), shards=len(paths), whole_shards=len(present))
    found.present_bytes = sum(path.stat().st_size for path in present.values())
    found.missing = [name for name in paths if name not in present]
    with contextlib.suppress(K3Error):  # a bad config is reported when the model is opened
        found.layers = (count_layers(folders, None) or None) if found.missing else None
    adopt = f"kimi-k3 download HUB_ID --dir {' --dir '.join(found.folders)}"
    if deep:  # the hub's cache names a file by its hash
        if not all(map(cache.sha256_of, present.values())):
            raise K3Error(f"{folders[0]} has no hashes to check against. `{adopt}` gets the hub's, and checks it.")
        with terminal.counting("Checking", found.present_bytes) as advance:
            listed = {Listed(n, path.stat().st_size, cache.sha256_of(path) or ""): path for n, path in present.items()}
            found.damaged = [file.name for file, path in listed.items() if not integrity.matches(file, path, advance)]
    if found.missing or found.damaged:
        found.cure = f"Run `{'kimi-k3 download HUB_ID' if 'snapshots' in folders[0].parts else adopt}`."
    return found
