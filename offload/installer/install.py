"""An install: a checkpoint's folder, some of whose shards may still be partial, or lie in other folders.

A partial shard is a sparse file in which every part is already in its place. It has another name and folder until
it is whole and its hash has matched.
"""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from pathlib import Path
from threading import Event

from zlib_ng.zlib_ng import crc32

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.first_layers import PAST_THE_LAYERS
from kimi_k3.offload.checkpoint.places import LEDGER, PRIVATE
from kimi_k3.offload.disk import sparse
from kimi_k3.offload.disk.buffers import Buffer
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.locks import exclusive
from kimi_k3.offload.disk.writing import write_atomically
from kimi_k3.offload.hub import retry
from kimi_k3.offload.hub.ranges import Remote
from kimi_k3.offload.hub.repository import Repository
from kimi_k3.offload.installer.eviction import make_room
from kimi_k3.offload.installer.ledger import Entry, Ledger
from kimi_k3.offload.installer.parts import Part, State


class Install:
    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self.folder, self.ledger = folder, ledger
        self.repository = Repository(ledger.setting("repository"), ledger.setting("commit"))
        self.entries = ledger.entries()  # as they were when it was opened
        self.default_patience = retry.RUN_SECONDS  # `download` and `warm` raise it
        self._remotes: dict[str, Remote] = {}

    @classmethod
    def find(cls, folder: Path) -> "Install | None":
        ledger = Ledger(folder / LEDGER) if (folder / LEDGER).exists() else None
        return cls(folder, ledger) if ledger and ledger.version else None

    @property
    def folders(self) -> list[Path]:
        return [self.folder, *map(Path, self.ledger.setting("other_folders") or [])]

    def partial_path(self, folder: Path, name: str) -> Path:
        return folder / PRIVATE / f"{Path(name).name}.{self.entries[name].digest[:16]}.partial"

    def partial(self, name: str) -> Path | None:
        return next((path for folder in self.folders if (path := self.partial_path(folder, name)).is_file()), None)

    def whole(self, name: str) -> Path | None:
        """A finished shard's path. The first folder is searched last, since it has links to shards in the others."""
        return next((folder / name for folder in self.folders[::-1] if (folder / name).is_file()), None)

    def path(self, name: str) -> Path:
        """A shard's path. The partial name is tried first, since another process may be renaming the file."""
        if path := self.partial(name) or self.whole(name):
            return path
        raise K3Error(f"{self.folder} is missing the shard {name}. {self.cure()}")

    def cure(self) -> str:
        """How to bring it to the state that `download` was last asked for."""
        return self.cure_for(self.ledger.setting("layers"))

    def cure_for(self, layers: int | None) -> str:
        if absent := [folder for folder in self.folders if not folder.is_dir()]:
            return f"Mount {absent[0]}, or give `kimi-k3 download` all of the install's folders with --dir."
        command = f"kimi-k3 download {self.folder}" + (f" --layers {layers}" if layers else "")
        if share := self.ledger.setting("share"):
            return f"Run `{command} --num_processes {share[0]} --process_id {share[1]}`."
        return f"Run `{command}{' --stream' * bool(self.ledger.setting('stream'))}`."

    def serves(self, name: str, layers: int | None) -> bool:
        """Whether a shard has what so many first layers need of it, or for None the whole model."""
        lacking = self.first_lacking(name)
        return lacking is None or (layers is not None and lacking >= layers)

    def first_lacking(self, name: str) -> int | None:
        """The first layer that cannot run for want of something in this shard. None if the whole model can."""
        if not self.partial(name):
            return None if self.whole(name) else 0
        if not self.ledger.overlapping(name, 0, 1):
            return 0
        is_streaming = bool(self.ledger.setting("stream"))
        lacking = self.ledger.parts(
            "file = ? AND state != ? AND NOT (? AND expert IS NOT NULL)", name, State.PRESENT, is_streaming
        )
        unhashed = None if is_streaming else PAST_THE_LAYERS
        return min((part.layer or 0 for part in lacking), default=unhashed)

    def remote(self, name: str) -> Remote:
        return self._remotes.setdefault(name, Remote(self.repository.url(name), self.entries[name], self.patience))

    @property
    def patience(self) -> float:
        """The seconds for which an outage of the network is waited out."""
        chosen = self.ledger.setting("retry_seconds")
        return self.default_patience if chosen is None else chosen

    def fetch(self, run: list[Part], cancelled: Event | None = None) -> Buffer:
        """Fetch neighbouring parts in one request, keep them if they can be kept, and return their bytes."""
        name, start, stop = run[0].file, run[0].start, run[-1].stop
        data = self.remote(name).fetch(start, stop, cancelled)
        with writing(self.folder):
            if self.ledger.read_only or not (claimed := self.claim(run)):
                return data
            sparse.write_durably(self.path(name), start, data.data)
        crcs = {part.start: crc32(data.data[part.start - start : part.stop - start]) for part in run}
        self.ledger.settle([part._replace(state=State.PRESENT, crc=crcs[part.start]) for part in claimed])
        return data

    def claim(self, run: list[Part]) -> list[Part]:
        """Evict until the parts fit within `disk_cache`. Returns none if they cannot."""
        with exclusive(self.folder / PRIVATE / "room.lock"):
            size = sum(part.nbytes for part in run if part.expert is not None)
            fits = make_room(self.ledger, size, self.path) or not size
            return self.ledger.hand_over(run, State.CLAIMED) if fits else []

    def promote(self, entry: Entry, partial: Path) -> None:
        """Give a shard whose hash has matched its real name."""
        whole = partial.parents[1] / entry.name
        whole.parent.mkdir(parents=True, exist_ok=True)
        self.ledger.update(entry.name, stamp="")  # its experts are no longer evicted
        partial.replace(whole)
        self.accept(entry, whole)

    def accept(self, entry: Entry, whole: Path) -> None:
        """Record a shard whose hash has matched. Links make the first folder a checkpoint for any program."""
        if not (link := self.folder / entry.name).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(whole.absolute())
            except OSError as error:  # exFAT has no links
                if error.errno not in (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                if self.whole(entry.name) is None:  # it is in the Hugging Face cache
                    with whole.open("rb") as source, write_atomically(link) as copy:
                        shutil.copyfileobj(source, copy)
                    whole = link
        self.ledger.update(entry.name, role="shard", stamp=File(whole).stamp())


@contextlib.contextmanager
def writing(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = " What was fetched is kept. Make room, or bound the experts with `download --stream --disk_cache`."
        cure = full * (error.errno in (errno.ENOSPC, errno.EDQUOT))
        raise K3Error(f"Cannot write {error.filename or place}: {error.strerror}.{cure}") from error
