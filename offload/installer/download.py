"""`download`: bring an install to the state that is asked for, from whatever state it is in."""

import contextlib
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from absl import logging

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint import places
from kimi_k3.offload.checkpoint.first_layers import require_layer_count, the_first
from kimi_k3.offload.checkpoint.folder import read_config, read_weight_map, shards_of_layers
from kimi_k3.offload.checkpoint.places import LEDGER, NANO, PRIVATE, ModelName
from kimi_k3.offload.checkpoint.unread_formats import UnreadFormat
from kimi_k3.offload.disk import sparse
from kimi_k3.offload.disk.locks import exclusive
from kimi_k3.offload.disk.sizes import format_size, parse_size
from kimi_k3.offload.disk.writing import require_space
from kimi_k3.offload.hub import retry
from kimi_k3.offload.hub.repository import K3, Repository
from kimi_k3.offload.installer import adoption, integrity
from kimi_k3.offload.installer.eviction import keeping_all
from kimi_k3.offload.installer.extent import record_goal
from kimi_k3.offload.installer.install import Install, writing
from kimi_k3.offload.installer.ledger import EVICTABLE, Entry, Ledger
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.installer.parts import Part, State, runs
from kimi_k3.offload.installer.survey import Survey, survey
from kimi_k3.offload.installer.transfer import Transfer
from kimi_k3.offload.machine.hosts import Hosts, require_place
from kimi_k3.offload.machine.progress import Terminal

CONNECTIONS = 8
UNBOUNDED = -1
MAX_RETRY_SECONDS = 10**7
MAX_CONNECTIONS = 16  # a pass reads no more experts at once


@checked
def download(
    model: ModelName = K3,
    *,
    dir: ModelName | Sequence[ModelName] = (),
    stream: bool = False,
    disk_cache: str | int | None = None,
    revision: str | None = None,
    connections: int | None = None,
    progress: bool = True,
    num_processes: int | None = None,
    process_id: int | None = None,
    retry_seconds: float | None = None,
    layers: int | None = None,
) -> Survey:
    """Install a hub model, or finish or repair an install. With `stream`, experts are left until they are routed to.

    With `num_processes` and `process_id`, only the experts of that process are fetched.
    With `layers`, only the embedding and so many layers are. Nothing that is there already is given up.

    download("moonshotai/Kimi-K3", dir="/data/k3", stream=True, disk_cache="300GB")
    """
    if disk_cache is not None and not stream:
        raise K3Error("--disk_cache bounds a streaming install. Add --stream.")
    share = None if (num_processes, process_id) == (None, None) else require_place(num_processes, process_id)
    if share and stream:
        raise K3Error("With --stream, a process fetches only its own experts anyway. Leave out one or the other.")
    if connections is not None and connections not in range(1, MAX_CONNECTIONS + 1):
        raise K3Error(f"connections must be from 1 to {MAX_CONNECTIONS}, not {connections!r}.")
    if retry_seconds is not None and not 0 <= retry_seconds <= MAX_RETRY_SECONDS:
        raise K3Error(f"retry_seconds must be from 0 to {MAX_RETRY_SECONDS:,}, not {retry_seconds!r}.")
    if layers is not None and layers < 1:
        raise K3Error(f"layers must be 1 or more, not {layers}.")
    limit = None if disk_cache is None else UNBOUNDED if str(disk_cache).lower() == "none" else parse_size(disk_cache)
    given, terminal = _folders(dir), Terminal(quiet=not progress)
    with writing(given[0] if given else model):
        if (install := _find_install(os.fspath(model), given, revision, terminal)) is None:
            open_checkpoint(model, layers)
            return survey(model)
        with exclusive(install.folder / PRIVATE / "download.lock", f"downloading into {install.folder}"):
            known = [folder.resolve() for folder in install.folders]
            adoption.require_no_other_shards(install, [folder for folder in given if folder not in known], terminal)
            _configure(install, given, connections, retry_seconds)
            _Download(install, stream or bool(share), UNBOUNDED if share else limit, share, layers, terminal).run()
    return survey(install.folder)


def _folders(given: ModelName | Sequence[ModelName]) -> list[Path]:
    """The folders that were given. Several may be joined by a colon, as in `--model`."""
    names = [given] if isinstance(given, str | os.PathLike) else given
    return [user_path(part).resolve() for name in names for part in os.fspath(name).split(os.pathsep) if part]


def _find_install(model: str, given: list[Path], revision: str | None, terminal: Terminal) -> Install | None:
    """Find or make the install that the user means. None if they have a complete copy of their own."""
    if model == NANO or not places.is_hub_id(model) or (Path(model) / "config.json").exists():
        install, id = Install.find(places.find_folders(model)[0]), None
        if install is None and given:
            raise K3Error(f"{model} is a folder. --dir goes with a hub id.")
    else:
        folder, id = given[0] if given else places.installed_folder(model) or places.default_folder(model), model
        try:
            install = Install.find(folder) or _create([folder, *given[1:]], Repository.at(id, revision), terminal)
        except K3Error as error:
            if given or folder.exists() or not places.cached_folder(id):
                raise
            logging.warning("%s The copy in the Hugging Face cache is used unchecked.", error)
            return None
    if install:
        have = install.repository
        if (id or have.id).lower() != have.id.lower() or (
            revision not in (None, have.commit) and Repository.at(have.id, revision) != have
        ):
            raise K3Error(f"{install.folder} holds {have.id} at {have.commit}. Give another --dir.")
        _link(have.id, install.folder)
    return install


def _create(folders: list[Path], repository: Repository, terminal: Terminal) -> Install:
    folder, files = folders[0], repository.files()
    adoption.review_listing(repository.id, files)
    stamps = adoption.require_same_files(files, folders, terminal)
    (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    with exclusive(folder / PRIVATE / "room.lock"):
        if not (ledger := Ledger(folder / LEDGER)).version:
            ledger.create({"repository": repository.id, "commit": repository.commit, "connections": CONNECTIONS}, files)
            for name, stamp in stamps.items():
                ledger.update(name, stamp=stamp)
    return Install(folder, ledger)


def _link(id: str, folder: Path) -> None:
    """Link an install from the cache folder, so that `--model ID` finds it in a folder of the user's choice."""
    link = places.default_folder(id)
    if link.resolve() != folder.resolve() and (link.is_symlink() or not link.exists()):
        link.parent.mkdir(parents=True, exist_ok=True)
        (new := link.with_name(f".{link.name}.{secrets.token_hex(4)}")).symlink_to(folder.resolve())
        new.replace(link)


def _configure(install: Install, given: list[Path], connections: int | None, retry_seconds: float | None) -> None:
    known = [folder for folder in install.folders[1:] if folder.is_dir()]
    if not given and len(known) < len(install.folders) - 1:
        raise K3Error(f"A folder of this install is not there. {install.cure()}")
    others = [folder for folder in dict.fromkeys([*known, *given]) if folder != install.folder.resolve()]
    for folder in others:
        (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    connections = connections or install.ledger.setting("connections")
    install.ledger.configure(other_folders=list(map(str, others)), connections=connections)
    install.default_patience = retry.DOWNLOAD_SECONDS
    if retry_seconds is not None:
        install.ledger.configure(retry_seconds=retry_seconds)


class _Download:
    def __init__(
        self,
        install: Install,
        stream: bool,
        limit: int | None,
        share: Hosts | None,
        layers: int | None,
        terminal: Terminal,
    ) -> None:
        self.install, self.ledger, self.terminal = install, install.ledger, terminal
        self.stream, self.limit, self.share = stream, limit, share
        self.layers = layers
        self._needed: list[str] = []  # the shards that hold something of those layers

    def run(self) -> None:
        install, ledger = self.install, self.ledger
        if not ledger.entries("shard"):  # so that the cure for an early failure is the same command
            self._record_options()
            ledger.configure(layers=self.layers)
        all_shards = adoption.fetch_small_files(install)
        self._review_config()
        self._record_options()
        shards = self._choose(all_shards)
        adoption.take_stock(install, shards, self.terminal)
        adoption.enrol(install, all_shards)
        record_goal(install, self.layers)
        total, entries = sum(entry.size for entry in all_shards), ledger.entries("shard")
        shards = [entries[e.name] for e in shards if install.partial(e.name) or not install.whole(e.name)]
        homes = self._place(shards)
        if self.stream and not shards and not ledger.setting("layers"):
            logging.warning("This install is whole, and stays so.")
        with Transfer(install) as transfer, contextlib.ExitStack() as stack:
            if self._wants_all:
                self._announce(total, {entry.name: entry.size - self._held_bytes(entry) for entry in shards}, homes)
            if not self.stream:
                stack.enter_context(keeping_all(install.folder / PRIVATE))
            transfer.wait([transfer.divide(e.name, e.size) for e in shards if not ledger.overlapping(e.name, 0, 1)])
            wanted = {entry.name: self._wanted(entry) for entry in shards}
            sizes = {name: sum(part.nbytes for part in parts) for name, parts in wanted.items()}
            if not self._wants_all:
                self._announce(total, sizes, homes)
            for entry in shards:
                with install.partial_path(homes[entry.name], entry.name).open("ab") as file:
                    file.truncate(entry.size)
            install.claim([])  # in case the limit was lowered
            with self.terminal.counting("Downloading", sum(sizes.values())) as advance:
                pending = {name: transfer.fetch(runs(parts), advance) for name, parts in wanted.items()}
                for entry in shards:
                    transfer.wait(pending[entry.name])
                    self._finish(entry, transfer)
        record_goal(install, self.layers)
        self._review_limit()

    @property
    def _wants_all(self) -> bool:
        return not self.stream and self.layers is None

    def _record_options(self) -> None:
        if self.stream:
            limit = self.ledger.setting("disk_cache") if self.limit is None else self.limit
            self.ledger.configure(stream=True, disk_cache=None if limit == UNBOUNDED else limit)
        self.ledger.configure(share=self.share and [self.share.count, self.share.index])

    def _review_config(self) -> None:
        try:
            config = read_config(self.install.folder)
        except K3Error as error:
            if self.layers or isinstance(error, UnreadFormat):
                raise
            logging.warning("This model will not run here. %s", error)
            return
        require_layer_count(config, self.layers)

    def _choose(self, shards: list[Entry]) -> list[Entry]:
        """Those that the layers need, and those that an earlier download began, since they may need repair."""
        self._needed = [entry.name for entry in shards]
        if self.layers:
            self._needed = shards_of_layers(read_weight_map(self.install.folder), self.layers)
        return [e for e in shards if e.name in self._needed or e.stamp is not None or self.install.partial(e.name)]

    def _review_limit(self) -> None:
        limit, parts = self.ledger.setting("disk_cache"), self.ledger.parts(f"{EVICTABLE} LIMIT 1")
        if not parts and not self.ledger.setting("layers"):
            self.ledger.configure(disk_cache=None)
        elif parts and limit and limit < parts[0].nbytes:
            logging.warning("--disk_cache is %s, less than one expert, so none will be kept.", format_size(limit))

    def _place(self, shards: list[Entry]) -> dict[str, Path]:
        """Choose each shard's folder. New shards are spread in proportion to the folders' free space."""
        install, homes = self.install, {}
        free = {folder: max(1, shutil.disk_usage(folder).free) for folder in install.folders}
        taken: Counter[Path] = Counter()
        for entry in shards:
            if partial := install.partial(entry.name):
                home = partial.parents[1]
            else:
                home = min(free, key=lambda folder: (taken[folder] + entry.size) / free[folder])
                self.ledger.update(entry.name, stamp=None)
                self.ledger.hand_over(self.ledger.parts("file = ? AND state > 0", entry.name), State.ABSENT)
            homes[entry.name] = home
            taken[home] += entry.size - self._held_bytes(entry)
        return homes

    def _held_bytes(self, entry: Entry) -> int:
        return sum(part.nbytes for part in self.ledger.overlapping(entry.name) if part.state == State.PRESENT)

    def _wanted(self, entry: Entry) -> list[Part]:
        lacking = self.ledger.parts("file = ? AND state != ? ORDER BY start", entry.name, State.PRESENT)
        return [part for part in lacking if part.state == State.DAMAGED or self._is_kept(part)]

    def _is_kept(self, part: Part) -> bool:
        if part.file not in self._needed or not part.is_needed_by(self.layers):
            return False
        if part.expert is None or not self.stream:
            return True
        return bool(self.share and self.share.owner(part.expert) == self.share.index)

    def _announce(self, total: int, sizes: dict[str, int], homes: dict[str, Path]) -> None:
        repository, size = self.install.repository, sum(sizes.values())
        purpose = f" for {the_first(self.layers)}" if self.layers else ""
        self.terminal.say(
            f"{repository.id} at {repository.commit:.12} has {format_size(total)} of shards. "
            f"Fetching {format_size(size)}{purpose} into {', '.join(map(str, self.install.folders))}."
        )
        cure = "Give --dir on a larger drive, or several" + ("." if self.stream else ", or use --stream.")
        for folder in set(homes.values()):
            drive = folder.stat().st_dev
            here = [name for name, home in homes.items() if home.stat().st_dev == drive]
            takes_whole_files = bool(self.layers) and not self.stream and not sparse.allows_holes(folder)
            rooms = {name: self._unallocated_bytes(name) for name in here}
            needed = sum(room if takes_whole_files else min(sizes[name], room) for name, room in rooms.items())
            require_space(folder, needed, "the download", cure)
            if self.stream and not sparse.allows_holes(folder):
                raise K3Error(f"The file system of {folder} has no sparse files, which streaming needs.")
            if self.stream and self.ledger.setting("disk_cache") is not None and not sparse.can_punch(folder / PRIVATE):
                raise K3Error(f"The file system of {folder} cannot free part of a file. Give --disk_cache none.")

    def _unallocated_bytes(self, name: str) -> int:
        """Without sparse files, as on exFAT, a partial shard has had all of its room from the start."""
        partial, size = self.install.partial(name), self.ledger.entries()[name].size
        return max(0, size - (512 * partial.stat().st_blocks if partial else 0))

    def _finish(self, entry: Entry, transfer: Transfer) -> None:
        """If the hash is wrong, fetch again the parts that changed on the disk, and failing that all of them."""
        install, parts = self.install, self.ledger.overlapping(entry.name)
        bounded = self.ledger.setting("disk_cache") is not None and any(part.expert is not None for part in parts)
        has_gaps = any(part.state != State.PRESENT for part in parts)
        if (self.stream and bounded) or (has_gaps and not self._wants_all):
            return
        for last_try in (False, False, True):
            if integrity.matches(entry, partial := install.path(entry.name)):
                adoption.require_free_name(install, entry, partial)
                install.promote(entry, partial)
                return
            integrity.condemn(install, entry, wrong := integrity.damaged_parts(install, entry.name) or parts)
            if not last_try:
                logging.warning("%s has another hash than the hub lists. Fetching again.", entry.name)
                transfer.wait(transfer.fetch(runs(wrong), lambda _: None))
        raise K3Error(
            f"{entry.name} keeps arriving with another hash than the hub lists. Check the drive and the mirror."
        )
