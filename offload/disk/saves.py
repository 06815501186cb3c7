"""A folder of saves that holds only the latest: a JSON record, and an orbax checkpoint of a list of arrays."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.array_store import read_arrays, write_arrays
from kimi_k3.offload.disk.writing import make_private, sync_path, write_failure

LIBRARY_BYTES = 200_000_000  # orbax and tensorstore at work
CHECKSUMS = "checksums"  # a key that is added to the record. The first release's saves lack it
STAGING = "kimi-k3-staging"
RECORD = Path("record", "metadata")


class Damaged(K3Error):
    """A save whose bytes are not those that were written."""


class Saves:
    def __init__(self, folder: Path, version: int, private: bool = False) -> None:
        """`version` is the latest that a record may have. A `private` save is for its owner's eyes alone."""
        self._folder = folder.absolute()
        self._version = version
        self._private = private

    def latest(self) -> int:
        """The number that names the latest save, or 0 if there is none."""
        return max((int(step.name) for step in self._folder.glob("*") if step.name.isdecimal()), default=0)

    def save(self, record: dict[str, Any], arrays: list[Any]) -> None:
        """It is written beside the last save, which goes only once the new one is on the drive."""
        staging = self._folder / STAGING
        record = record | {CHECKSUMS: {"record": crc32(canonical(record)), "arrays": list(map(checksum, arrays))}}
        try:
            self._folder.mkdir(0o700 if self._private else 0o777, parents=True, exist_ok=True)
            if self._private:
                make_private(self._folder)
            shutil.rmtree(staging, ignore_errors=True)
            self._write(staging, record, arrays)
            saved = staging.rename(self._folder / str(self.latest() + 1))
            sync_path(self._folder)
            for earlier in [path for path in self._folder.iterdir() if path != saved and _is_ours(path)]:
                with contextlib.suppress(OSError):  # renamed, so that what a kill leaves of it is still known as ours
                    shutil.rmtree(earlier.rename(staging))
        except OSError as error:
            kept = " The last save is kept." * bool(self.latest())
            raise K3Error(f"Cannot save in {self._folder}: {write_failure(error)}{kept}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _write(self, staging: Path, record: dict[str, Any], arrays: list[Any]) -> None:
        staging.mkdir(0o700 if self._private else 0o777)
        (staging / RECORD).parent.mkdir()
        (staging / RECORD).write_text(json.dumps(record))
        if arrays:
            write_arrays(staging / "arrays", arrays)
        for path in [*staging.rglob("*"), staging]:
            if self._private:
                make_private(path)
            sync_path(path)

    def record(self) -> dict[str, Any] | None:
        return self._read_record()[0] if self.latest() else None

    def arrays(self) -> Iterator[NDArray[Any]]:
        """One at a time."""
        _, checksums = self._read_record()
        with self._reading():
            arrays = read_arrays(self._folder / str(self.latest()) / "arrays")
            if checksums is None:
                yield from arrays
                return
            for array, stored in zip(arrays, checksums, strict=True):
                if stored != checksum(array):
                    raise ValueError("an array does not match its checksum.")
                yield array

    def _read_record(self) -> tuple[dict[str, Any], list[int] | None]:
        with self._reading():
            record = dict(json.loads((self._folder / str(self.latest()) / RECORD).read_bytes()))
            if record.get("version", self._version) > self._version:
                raise K3Error(f"{self._folder} is of a later version than {self._version}. Upgrade kimi-k3-jax.")
            if (checksums := record.pop(CHECKSUMS, None)) and checksums["record"] != crc32(canonical(record)):
                raise ValueError("its record does not match its checksum.")
            return record, checksums and list(checksums["arrays"])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self._folder} is damaged: {error!s:.200}") from error


def _is_ours(path: Path) -> bool:
    """A save; or what a kill left when orbax wrote them, which it did in `tmp` or under a name of its own."""
    if path.is_symlink() or not path.is_dir():
        return False
    if path.name == "tmp":
        return all(map(_is_ours, path.iterdir()))
    step, _, suffix = path.name.partition(".")
    return step.isdecimal() and (suffix.startswith("orbax-checkpoint-tmp") or (not suffix and (path / RECORD).exists()))


def checksum(array: Any) -> int:
    array = np.ascontiguousarray(array)
    return crc32(array.reshape(-1).view(np.uint8).data, crc32(f"{array.dtype}{array.shape}".encode()))


def canonical(record: dict[str, Any]) -> bytes:
    """The same before a record is saved and after it is read."""
    return json.dumps(json.loads(json.dumps(record)), sort_keys=True).encode()
