"""A study's folder: its settings, the results so far, and the point from which it resumes."""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.shards import read_header, save_arrays
from kimi_k3.offload.disk.files import File, write_atomically
from kimi_k3.offload.disk.saves import Saves
from kimi_k3.offload.disk.tables import write_table

VERSION = 1


class Store:
    """Results are kept in parts, named by a layer and by the first document of their wave."""

    def __init__(self, out: Path) -> None:
        self.out, self._work = out, out / "progress"

    @contextlib.contextmanager
    def claim(self, settings: dict[str, Any]) -> Iterator[None]:
        """Take the folder for this process. One that holds anything but a run with these settings is refused."""
        settings, path = json.loads(json.dumps({"version": VERSION, **settings})), self.out / "settings.json"
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            if not path.exists() and any(not entry.name.startswith(".") for entry in self.out.iterdir()):
                raise K3Error(f"{self.out} is not empty, and holds no study. Choose another --out.")
            lock = (self.out / ".lock").open("w")
        except OSError as error:
            raise K3Error(f"Cannot write to {self.out}: {error.strerror}.") from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                earlier = json.loads(path.read_bytes()) if path.exists() else settings
                changed = [key for key in {**earlier, **settings} if earlier.get(key) != settings.get(key)]
            except BlockingIOError as error:
                raise K3Error(f"Another process is using {self.out}.") from error
            except (ValueError, TypeError) as error:
                raise K3Error(f"{path} is damaged. Choose another --out.") from error
            if changed:
                raise K3Error(f"{self.out} holds a run that differs in: {', '.join(changed)}. Choose another --out.")
            for leftover in self.out.rglob(".*.partial"):
                leftover.unlink()
            self.write_json(path.name, settings)
            try:
                yield
            except K3Error:
                self._release_if_empty(path)
                raise

    def _release_if_empty(self, settings: Path) -> None:
        """A run that was refused before it saved anything leaves the folder free for the corrected one."""
        others = set(self.out.glob("[!.]*")) - {settings, self._work}
        if not others and not any(self._work.glob("state/*")):
            shutil.rmtree(self._work, ignore_errors=True)
            settings.unlink()

    def write_json(self, name: str, value: Any) -> None:
        self.write_bytes(name, json.dumps(value, indent=1, allow_nan=False).encode())

    def write_bytes(self, name: str, contents: bytes) -> None:
        with write_atomically(self.out / name) as file:
            file.write(contents)

    def write_table(self, name: str, table: pa.Table) -> None:
        metadata = {"format": f"kimi-k3-{name}", "version": str(VERSION)}
        write_table(self.out / f"{name}.parquet", [table], table.schema, metadata)

    def add_part(self, name: str, layer: int, first_document: int, table: pa.Table) -> None:
        self._work.mkdir(exist_ok=True)
        path = self._work / f"{name}-{layer:04}-{first_document:09}.parquet"
        write_table(path, [table.combine_chunks()], table.schema, {"version": str(VERSION)})

    def parts(self, name: str) -> Iterator[pa.Table]:
        """In the order of layers, and within a layer in the order of documents, however the waves fell."""
        return (pq.read_table(path) for path in sorted(self._work.glob(f"{name}-*.parquet")))

    def drop_parts_from(self, first_document: int, layer: int) -> None:
        """Forget what was written after the point from which the run resumes."""
        for path in self._work.glob("*.parquet"):
            _, part_layer, part_document = path.stem.rsplit("-", 2)
            if (int(part_document), int(part_layer)) >= (first_document, layer):
                path.unlink()

    @property
    def saves(self) -> Saves:
        return Saves(self._work / "state")

    def streams_file(self, process: int, save: str | None) -> Path:
        """Where a process other than the first saves its streams. Orbax would need a folder that all hosts share."""
        return self._work / f"process{process}-{save}.safetensors"

    def save_streams(self, process: int, save: str, arrays: list[Any]) -> None:
        self._work.mkdir(parents=True, exist_ok=True)
        named = {str(number): array for number, array in enumerate(arrays)}
        save_arrays(self.streams_file(process, save), named, {"format": "kimi-k3-streams", "version": str(VERSION)})

    def streams(self, process: int, save: str | None) -> Iterator[Any]:
        """Nothing is read until the first is asked for."""
        if process == 0:
            yield from self.saves.arrays()
        else:
            yield from (tensor.read() for tensor in read_header(File(self.streams_file(process, save))).values())

    def drop_streams(self, process: int, but: str) -> None:
        for path in set(self._work.glob(f"process{process}-*")) - {self.streams_file(process, but)}:
            path.unlink()
