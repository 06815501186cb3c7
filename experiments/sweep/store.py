"""A study's folder: its settings, the results so far, and the point from which it resumes."""

import contextlib
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import stored
from kimi_k3.experiments.sweep import settings as settings_file
from kimi_k3.experiments.sweep.settings import Settings
from kimi_k3.experiments.upgrades.progress import upgrade_part
from kimi_k3.experiments.upgrades.settings import Given, upgrade
from kimi_k3.offload.checkpoint.shards import read_header, save_arrays
from kimi_k3.offload.disk import seals
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.locks import owning
from kimi_k3.offload.disk.saves import Damaged, Saves
from kimi_k3.offload.disk.tables import open_table, write_table
from kimi_k3.offload.disk.writing import write_file

VERSION = 1  # of all in the folder but its settings


class PartPlace(NamedTuple):
    arm: int  # the first of its wave
    document: int  # likewise
    layer: int


class Store:
    """Results are kept in parts, named by a layer, and by the first document and the first arm of their wave."""

    def __init__(self, out: Path) -> None:
        self.out, self._work = out, out / "progress"

    @contextlib.contextmanager
    def claim(self, settings: Settings, given: Given | None = None) -> Iterator[Settings]:
        """Take the folder for this process. It must be new, or hold this run or one with its first arms.

        Yields the settings as they are stored.
        """
        settings, path = json.loads(json.dumps(settings)), self.out / settings_file.FILE
        stack = contextlib.ExitStack()
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            if not path.exists() and any(not entry.name.startswith(".") for entry in self.out.iterdir()):
                raise K3Error(f"{self.out} is not empty, and holds no study. Choose another --out.")
            stack.enter_context(owning(self.out / ".lock", f"Another process is using {self.out}."))
        except OSError as error:
            raise K3Error(f"Cannot write to {self.out}: {error.strerror}.") from error
        with stack:
            earlier = self.require_same(settings, given)
            for leftover in self.out.rglob(".*.partial"):
                leftover.unlink()
            with self._reading_settings():
                settings = settings_file.continued(earlier, settings) if earlier else settings_file.begun(settings)
            self.write_json(path.name, settings)
            try:
                yield json.loads(json.dumps(settings))
            except K3Error:
                self._forget_idle_arms(earlier or settings, settings)
                self._release_if_empty(path)
                raise

    def require_same(self, settings: Settings, given: Given | None = None, only_these: bool = False) -> Settings | None:
        """Refuse a folder that holds another run. Returns its settings, if it has any."""
        if not (path := self.out / settings_file.FILE).exists():
            return None
        with self._reading_settings():
            earlier = upgrade(json.loads(path.read_bytes()), settings, given)
            if earlier["version"] != settings_file.VERSION:
                raise K3Error(f"{self.out} holds a study of a later version. Upgrade kimi-k3-jax.")
            settings_file.require_same(self.out, earlier, settings, only_these)
        return earlier

    @contextlib.contextmanager
    def _reading_settings(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise K3Error(f"{self.out / settings_file.FILE} is damaged. Choose another --out.") from error

    def earlier_result(self, key: str) -> Any:
        """From the summary of the last run that finished here, if any."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return json.loads((self.out / "summary.json").read_bytes())[key]
        return None

    def setting(self, key: str) -> Any:
        """Of the study that the folder holds, if any. `claim` says what is wrong with a folder."""
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
            return upgrade(json.loads((self.out / settings_file.FILE).read_bytes()))[key]
        return None

    def history(self) -> dict[str, Any]:
        """What the study has been through, which its settings carry from run to run."""
        history = self.setting("history")
        return history if isinstance(history, dict) else {}

    def of_arms(self, key: str) -> list[str]:
        with contextlib.suppress(TypeError, KeyError):
            return [str(arm[key]) for arm in self.setting("arms")]
        return []

    def _forget_idle_arms(self, earlier: dict[str, Any], settings: dict[str, Any]) -> None:
        """Added arms that failed before anything of theirs was saved need not be given again."""
        if (count := len(earlier.get("arms", ()))) < len(settings.get("arms", ())):
            if any(self._work.glob("later/*-*-*-*")):  # a task's answers
                return
            record = self.saves.record() or {}
            if all(
                arm < count for _, _, arms in [*record.get("done", []), (0, 0, record.get("arms", []))] for arm in arms
            ):
                self.write_json(settings_file.FILE, earlier)

    def _release_if_empty(self, settings: Path) -> None:
        """A run that was refused before it saved anything leaves the folder free for the corrected one."""
        documents = self.out / stored.FILE
        others = set(self.out.glob("[!.]*")) - {settings, documents, self._work}
        if not others and not self.saves.latest() and not (self._work / "later").exists():
            shutil.rmtree(self._work, ignore_errors=True)
            documents.unlink(missing_ok=True)
            settings.unlink()

    def write_json(self, name: str, value: Any) -> None:
        self.write_bytes(name, json.dumps(value, indent=1, allow_nan=False).encode())

    def write_bytes(self, name: str, contents: bytes) -> None:
        write_file(self.out / name, contents)

    def write_table(self, name: str, table: pa.Table) -> None:
        metadata = {"format": f"kimi-k3-{name}", "version": str(VERSION)}
        write_table(self.out / f"{name}.parquet", [table], table.schema, metadata)

    def add_part(self, name: str, layer: int, first_document: int, table: pa.Table) -> None:
        path = self._work / f"{name}-{layer:04}-{first_document:09}.parquet"
        write_table(path, [table.combine_chunks()], table.schema, {"version": str(VERSION)})

    def parts(self, name: str) -> Iterator[pa.Table]:
        """In the order of layers, and within a layer in the order of documents, however the waves fell."""
        paths = self._work.glob(f"{name}[-+]*.parquet")
        for path in sorted(paths, key=lambda path: (path.name.rsplit("-", 2)[1:], path.name)):
            try:
                if seals.is_broken(path):
                    raise ValueError("it does not match its checksum")
                yield upgrade_part(name, open_table(path).read())
            except (OSError, ValueError, pa.ArrowException) as error:
                raise K3Error(f"{path} is damaged: {error!s:.120}. Run the same command again.") from error

    def keep(self, name: str, table: pa.Table) -> None:
        """Store the result of a stage that comes before or after the sweep."""
        write_table(self._work / "later" / f"{name}.parquet", [table], table.schema, {"version": str(VERSION)})

    def kept(self, name: str) -> pa.Table | None:
        """None if it is not there, or is damaged."""
        path = self._work / "later" / f"{name}.parquet"
        with contextlib.suppress(pa.ArrowInvalid):  # one that is cut short has no seal to check
            return open_table(path).read() if path.exists() and not seals.is_broken(path) else None
        return None

    def all_kept(self, prefix: str) -> Iterator[pa.Table]:
        return (table for table in map(self.kept, self.kept_names(prefix)) if table is not None)

    def kept_names(self, prefix: str) -> list[str]:
        return sorted(path.stem for path in self._work.glob(f"later/{prefix}-*.parquet"))

    def forget(self, names: list[str]) -> None:
        """Of what has been kept."""
        for name in names:
            (self._work / "later" / f"{name}.parquet").unlink(missing_ok=True)

    def part_names(self) -> list[str]:
        return sorted(path.name for path in self._work.glob("*.parquet"))

    def damaged(self, expected: list[str]) -> list[PartPlace]:
        """The places of the parts that are damaged, or are expected and missing."""
        present = self.part_names()
        bad = [*set(expected).difference(present), *(name for name in present if seals.is_broken(self._work / name))]
        return list(map(_place, bad))

    def keep_parts(self, is_saved: Callable[[PartPlace], bool]) -> None:
        """Forget what was written after the point from which the run resumes."""
        for name in self.part_names():
            if not is_saved(_place(name)):
                (self._work / name).unlink()

    @property
    def saves(self) -> Saves:
        return Saves(self._work / "state", VERSION)

    def streams_file(self, process: int, save: str | None) -> Path:
        """Where a process other than the first saves its streams. The hosts need not share a folder."""
        return self._work / f"process{process}-{save}.safetensors"

    def save_streams(self, process: int, save: str, arrays: list[Any]) -> None:
        named = {str(number): array for number, array in enumerate(arrays)}
        metadata = {"format": "kimi-k3-streams", "version": str(VERSION), seals.KEY: seals.BLANK}
        save_arrays(self.streams_file(process, save), named, metadata)

    def has_streams(self, process: int, save: str | None) -> bool:
        """Whether they are there and sound. This reads them all."""
        with contextlib.suppress(Damaged, FileNotFoundError):
            if process:
                return not seals.is_broken(self.streams_file(process, save))
            deque(self.saves.arrays(), maxlen=0)
            return True
        return False

    def streams(self, process: int, save: str | None) -> Iterator[Any]:
        """Nothing is read until the first is asked for."""
        if process == 0:
            yield from self.saves.arrays()
        else:
            yield from (tensor.read() for tensor in read_header(File(self.streams_file(process, save))).values())

    def drop_streams(self, process: int, but: str) -> None:
        for path in set(self._work.glob(f"process{process}-*")) - {self.streams_file(process, but)}:
            path.unlink()


def _place(part: str) -> PartPlace:
    name, layer, document = part.removesuffix(".parquet").rsplit("-", 2)
    return PartPlace(int(name.partition("+")[2] or 0), int(document), int(layer))


def sound_table(path: Path) -> Any:
    """One of a finished study's tables, open."""
    try:
        if seals.is_broken(path):
            raise ValueError("it does not match its checksum")
        return open_table(path)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise K3Error(f"{path} could not be read: {error!s:.120}. Run its study's command again.") from error


def read_table(path: Path) -> pa.Table:
    return sound_table(path).read().replace_schema_metadata()
