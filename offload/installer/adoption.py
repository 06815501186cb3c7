"""Taking stock before a download: the small files, and the shards that are on the disk already."""

import os
import shutil
import time
from pathlib import Path

from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import MAX_FILE_BYTES, RANKS, shard_names
from kimi_k3.offload.checkpoint.places import NOT_GGUF, PRIVATE, find_file
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.writing import sync_path
from kimi_k3.offload.hub.repository import Listed
from kimi_k3.offload.installer import integrity
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.ledger import Entry
from kimi_k3.offload.machine.progress import Terminal

SMALL_FILES = (".json", ".model", ".txt", ".md", "LICENSE")  # and no code


def review_listing(id: str, files: list[Listed]) -> None:
    """Say what is wrong with a repository before anything of it is fetched."""
    suffixes = {Path(file.name).suffix.lower() for file in files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise K3Error(f"{id} is GGUF. {NOT_GGUF}")
    if not any(file.name == RANKS for file in files):
        logging.warning("%s has no %s, so it will take token ids, and no text or chat.", id, RANKS)


def require_same_files(files: list[Listed], folders: list[Path], terminal: Terminal) -> dict[str, str]:
    """Check a user's folder before it becomes an install. Returns the stamps of the shards that match the hub's."""
    found = {file: path for file in files if _is_wanted(file) and (path := find_file(folders, file.name))}
    with terminal.counting("Checking what is here", sum(file.size for file in found)) as advance:
        others = [path for file, path in found.items() if not integrity.matches(file, path, advance)]
    if others:
        raise K3Error(
            f"These are not the files that the hub has: {', '.join(map(str, others))}. "
            "Move them away to have them fetched, or give another --dir or --revision. Nothing was changed."
        )
    return {file.name: File(path).stamp() for file, path in found.items() if not _is_small(file)}


def require_no_other_shards(install: Install, folders: list[Path], terminal: Terminal) -> None:
    """Check folders before they join an install, where a file with a shard's name would be taken for that shard."""
    shards = [entry for entry in install.ledger.entries().values() if not _is_small(entry)]
    for folder in folders:
        found = (entry for entry in shards if (folder / entry.name).is_file())
        require_same_files([e for e in found if File(folder / e.name).stamp() != e.stamp], [folder], terminal)


def _is_small(file: Listed) -> bool:
    name = file.name
    return "/" not in name and name.isprintable() and name.endswith(SMALL_FILES) and file.size <= MAX_FILE_BYTES


def _is_wanted(file: Listed) -> bool:
    return _is_small(file) or (file.name.endswith(".safetensors") and "/" not in file.name and file.name.isprintable())


def fetch_small_files(install: Install) -> list[Entry]:
    """Fetch the config and the other small files. Returns the shards that the index names."""
    entries, staging = install.ledger.entries(), install.folder / PRIVATE / "staging"
    for name, entry in entries.items():
        if not _is_small(entry):
            continue
        path = install.folder / name
        if not (path.is_file() and integrity.matches(entry, path)):
            fetched = install.repository.fetch_whole(name, staging, install.patience)
            if not integrity.matches(entry, fetched):
                raise K3Error(f"{name} arrived with another hash than the hub lists. Try again.")
            sync_path(fetched)
            if path.exists():  # it may have been edited on purpose
                kept = shutil.copyfile(path, install.folder / PRIVATE / f"{name}.{time.strftime('%Y%m%d-%H%M%S')}")
                logging.warning("%s differs from the hub's, and is replaced. It is kept as %s.", path, kept)
            fetched.replace(path)
        install.ledger.update(name, role="small", stamp=File(path).stamp())
    shutil.rmtree(staging, ignore_errors=True)
    if "config.json" not in entries:
        raise K3Error(f"{install.repository.id} has no config.json, so it is not a checkpoint.")
    for name in (names := shard_names(install.folder)):
        if name not in entries or not name.endswith(".safetensors") or PRIVATE in name:
            raise K3Error(f"{install.repository.id} has no safetensors file {name!r:.80}.")
    return [entries[name] for name in names]


def take_stock(install: Install, shards: list[Entry], terminal: Terminal) -> None:
    """Afterwards a shard is whole and sound, or partial and true to the ledger, or has no file."""
    unchecked = {}
    for entry in shards:
        if partial := install.partial(entry.name):
            require_free_name(install, entry, partial)
            if partial.stat().st_size != entry.size:
                _reopen(install, entry, partial)
        elif path := install.whole(entry.name) or install.repository.cached(entry):
            if File(path).stamp() == entry.stamp:
                install.accept(entry, path)
            else:
                unchecked[entry] = path
    with terminal.counting("Checking what is here", sum(entry.size for entry in unchecked)) as advance:
        for entry, path in unchecked.items():
            if integrity.matches(entry, path, advance):
                install.accept(entry, path)
            elif path == install.whole(entry.name):
                _require_ours(install, entry, path)
                _demote(install, entry, path)


def enrol(install: Install, shards: list[Entry]) -> None:
    """Record that these are the model's shards, whether or not they are to be fetched."""
    with install.ledger.transaction():
        for entry in shards:
            install.ledger.update(entry.name, role="shard")


def require_free_name(install: Install, entry: Entry, partial: Path) -> None:
    """A file that has the name which a partial shard will take is the user's, and must not be lost."""
    if (whole := partial.parents[1] / entry.name).exists() and not integrity.matches(entry, whole):
        raise _not_the_hubs(install, whole)


def _not_the_hubs(install: Install, path: Path) -> K3Error:
    return K3Error(
        f"{path} is not the file that {install.repository.id} has at {install.repository.commit:.12}. "
        "Move it away to have it fetched, or give another --dir or --revision."
    )


def _require_ours(install: Install, entry: Entry, path: Path) -> None:
    """A file that the user brought is never overwritten. Ours is one whose hash has matched before."""
    if entry.role is None or (entry.stamp is None and not entry.repairs):
        raise _not_the_hubs(install, path)
    logging.warning("%s is damaged, and will be repaired.", path)


def _demote(install: Install, entry: Entry, path: Path) -> None:
    """A link to someone else's copy is dropped. A file of our own becomes partial, and keeps its sound parts."""
    install.ledger.update(entry.name, stamp=None, repairs=entry.repairs + 1)
    if not path.is_symlink():
        folder = path.parents[len(Path(entry.name).parts) - 1]
        _reopen(install, entry, path.replace(install.partial_path(folder, entry.name)))
    if (link := install.folder / entry.name).is_symlink():
        link.unlink()


def _reopen(install: Install, entry: Entry, partial: Path) -> None:
    integrity.condemn(install, entry, integrity.damaged_parts(install, entry.name))
    os.truncate(partial, entry.size)
