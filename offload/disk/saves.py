"""A folder of orbax checkpoints that holds only the latest: a JSON record, and a list of arrays."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.writing import sync_path

LIBRARY_BYTES = 200_000_000  # orbax and tensorstore at work
CHECKSUMS = "checksums"  # a key that is added to the record. The first release's saves lack it


class Damaged(K3Error):
    """A save whose bytes are not those that were written."""


class Saves:
    def __init__(self, folder: Path, version: int) -> None:
        """`version` is the latest that a record may have."""
        self._folder, self._version = folder.absolute(), version

    def latest(self) -> int:
        """The number that names the latest save, or 0 if there is none."""
        return max((int(step.name) for step in self._folder.glob("*") if step.name.isdecimal()), default=0)

    def save(self, record: dict[str, Any], arrays: list[Any]) -> None:
        """Orbax syncs nothing. So it writes beside the last save, which goes only once the new one is on the drive."""
        staging, step = self._folder / "tmp", self.latest() + 1
        record = record | {CHECKSUMS: {"record": _record_checksum(record), "arrays": list(map(checksum, arrays))}}
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            with plain_path(staging) as folder:
                _write(folder, step, record, arrays)
            for path in staging.rglob("*"):
                sync_path(path)
            (staging / str(step)).rename(saved := self._folder / str(step))
            sync_path(self._folder)
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            raise K3Error(f"Cannot save in {self._folder}: {error!s:.200}") from error
        for other in self._folder.iterdir():
            if other != saved and (other.name.isdecimal() or "tmp" in other.name):
                shutil.rmtree(other, ignore_errors=True)

    def record(self) -> dict[str, Any] | None:
        return self._read_record()[0] if self.latest() else None

    def arrays(self) -> Iterator[NDArray[Any]]:
        """One at a time, from orbax's own store.

        Orbax would read them all at once, and if one failed it would close its event loop under the others.
        """
        import tensorstore

        _, checksums = self._read_record()
        with self._reading(), plain_path(self._folder / str(self.latest()) / "arrays") as folder:
            about = json.loads((folder / "_METADATA").read_bytes())
            # The first release left only the writer's own store, and no merged one, under a path with `[` in it.
            written = next(folder.glob("ocdbt.process_*"), folder)
            store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{written}/"}}
            base, driver = tensorstore.KvStore.open(store).result(), "zarr3" if about["use_zarr3"] else "zarr"
            for number, stored in enumerate(checksums or [None] * len(about["tree_metadata"])):
                opened = tensorstore.open({"driver": driver}, kvstore=base / f"arrays.{number}/", read=True).result()
                array = opened.read().result()
                if stored is not None and stored != checksum(array):
                    raise ValueError("an array does not match its checksum.")
                yield array

    def _read_record(self) -> tuple[dict[str, Any], list[int] | None]:
        with self._reading():
            record = dict(json.loads((self._folder / str(self.latest()) / "record" / "metadata").read_bytes()))
            if record.get("version", self._version) > self._version:
                raise K3Error(f"{self._folder} is of a later version than {self._version}. Upgrade kimi-k3-jax.")
            if (checksums := record.pop(CHECKSUMS, None)) and checksums["record"] != _record_checksum(record):
                raise ValueError("its record does not match its checksum.")
            return record, checksums and list(checksums["arrays"])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self._folder} is damaged: {error!s:.200}") from error


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """The folder, by a link if need be. Orbax takes its path for a pattern, and tensorstore for an address."""
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII) and "/." not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "folder")).symlink_to(folder.absolute())
        yield link


def checksum(array: Any) -> int:
    array = np.ascontiguousarray(array)
    return crc32(array.reshape(-1).view(np.uint8).data, crc32(f"{array.dtype}{array.shape}".encode()))


def _record_checksum(record: dict[str, Any]) -> int:
    return crc32(json.dumps(json.loads(json.dumps(record)), sort_keys=True).encode())


def _write(folder: Path, step: int, record: dict[str, Any], arrays: list[Any]) -> None:
    import orbax.checkpoint as orbax  # slow to import

    options: dict[str, Any] = {"enable_async_checkpointing": False, "create": False}
    if jax.process_count() > 1:  # keep orbax from waiting for the others; this works only on process 0
        own = jax.process_index()
        options["multiprocessing_options"] = orbax.options.MultiprocessingOptions(own, {own}, str(own))
    items = {"arrays": orbax.args.StandardSave({"arrays": arrays})} if arrays else {}
    with orbax.CheckpointManager(folder, options=orbax.CheckpointManagerOptions(**options)) as manager:
        manager.save(step, args=orbax.args.Composite(record=orbax.args.JsonSave(record), **items))
