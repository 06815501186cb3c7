"""Where tensors lie in safetensors files.

The `safetensors` package neither tells offsets nor writes a file piece by piece, and paging needs both.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.unread_formats import require_readable_tensors
from kimi_k3.offload.disk import seals
from kimi_k3.offload.disk.buffers import PAGE, Buffer, allocate, page_ceil
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.disk.writing import write_atomically

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LFS_POINTER = b"version https://git-lfs"
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Form = tuple[np.dtype[Any], tuple[int, ...]]


@dataclass(slots=True, eq=False)
class Tensor:
    """The place of a tensor's bytes."""

    file: File
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_bytes(self) -> int:
        return self.nbytes

    def rows(self, start: int, stop: int) -> Self:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        count = min(stop, self.shape[0]) - start
        return replace(self, offset=self.offset + start * row_bytes, shape=(count, *self.shape[1:]))

    def read(self, buffer: Buffer | None = None) -> NDArray[Any]:
        """Into a new buffer, or into one that has room for its pages."""
        lead = self.offset % PAGE
        buffer = allocate(page_ceil(lead + self.nbytes)) if buffer is None else buffer
        self.file.read(self.offset, self.offset + self.nbytes, buffer)
        return buffer[lead : lead + self.nbytes].view(self.dtype).reshape(self.shape)


@dataclass(slots=True, eq=False)
class Padded(Tensor):
    """A tensor of which the file has only the first rows. The others are `fill`."""

    stored: Tensor
    fill: float

    @classmethod
    def of(cls, stored: Tensor, rows: int, fill: float) -> Self:
        return cls(stored.file, stored.offset, stored.dtype, (rows, *stored.shape[1:]), stored, fill)

    @property
    def stored_bytes(self) -> int:
        return self.stored.nbytes

    def read(self, buffer: Buffer | None = None) -> NDArray[Any]:
        values = np.full(self.shape, self.fill, self.dtype)
        values[: self.stored.shape[0]] = self.stored.read(buffer)
        return values


# Tensors by name. To the code that reads weights, a folder, its rounded copy and a synthetic model look like this.
Source = Mapping[str, Tensor]


def read_header(file: File) -> dict[str, Tensor]:
    """The tensors of a file, after checking that its header is sound and that it has all their bytes."""
    path = file.path
    try:
        file.watch()
        with path.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise K3Error(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
            stream.seek(0)
            length = int.from_bytes(stream.read(8), "little")
            if length > MAX_HEADER_BYTES:
                raise _corrupt(path, f"it claims {length:,} bytes")
            if 8 + length > size:
                raise _truncated(path, size, 8 + length)
            text = stream.read(length)
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror}.") from error
    return parse_header(text, file, size)


def read_metadata(path: Path) -> dict[str, str]:
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        return json.loads(stream.read(length if length <= MAX_HEADER_BYTES else 0)).get("__metadata__", {})


def parse_header(text: bytes, file: File, size: int) -> dict[str, Tensor]:
    path = file.path
    try:
        tensors, end = _parse(json.loads(text), file, 8 + len(text))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _corrupt(path, f"{type(error).__name__}: {error!s:.120}") from error
    if end > size:
        raise _truncated(path, size, end)
    return tensors


def _parse(header: dict[str, Any], file: File, data_start: int) -> tuple[dict[str, Tensor], int]:
    header.pop("__metadata__", None)
    tensors = {}
    forms: dict[tuple[Any, ...], tuple[np.dtype[Any], tuple[int, ...], int]] = {}  # a few dozen, shared by all tensors
    for name, entry in header.items():
        key = (entry["dtype"], *entry["shape"])
        if (form := forms.get(key)) is None:
            if key[0] not in DTYPES and key[0].startswith(("F4", "F6", "F8")):
                require_readable_tensors(file.path, ((other, str(header[other]["dtype"])) for other in header))
                raise K3Error(f"{name:.120} in {file.path} is {key[0]:.20}, a type that is not read.")
            if not all(type(size) is int and size >= 0 for size in key[1:]):
                raise ValueError(f"{name} has the shape {entry['shape']}")
            form = forms[key] = DTYPES[key[0]], key[1:], DTYPES[key[0]].itemsize * math.prod(key[1:])
        (dtype, shape, size), (begin, end) = form, entry["data_offsets"]
        if type(begin) is not int or end - begin != size:
            raise ValueError(f"the offsets of {name} contradict its shape")
        tensors[name] = Tensor(file, data_start + begin, dtype, shape)
    reached = 0
    for begin, end in sorted(entry["data_offsets"] for entry in header.values()):
        if begin < reached:
            raise ValueError("two tensors overlap")
        reached = end
    return tensors, data_start + reached


def _corrupt(path: Path, reason: str) -> K3Error:
    return K3Error(f"{path} has a corrupt header ({reason}). Download it again.")


def _truncated(path: Path, size: int, expected: int) -> K3Error:
    return K3Error(f"{path} is truncated: it has {size:,} bytes of at least {expected:,}. Download it again.")


class Shard:
    """A file to be written, whose tensors have their places before it exists."""

    def __init__(self, path: Path, forms: Mapping[str, Form], metadata: Mapping[str, str]) -> None:
        """If `metadata` has a blank seal, it is filled in."""
        entries: dict[str, Any] = {"__metadata__": dict(metadata)}
        end = 0
        for name, (dtype, shape) in forms.items():
            begin, end = end, end + dtype.itemsize * math.prod(shape)
            entries[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [begin, end]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.path, self._sealed = path, seals.KEY in metadata
        self.header = len(text).to_bytes(8, "little") + text
        self.tensors, self.size = _parse(entries, File(path), len(self.header))

    def is_written(self) -> bool:
        if not self.path.is_file() or self.path.stat().st_size != self.size:
            return False
        with self.path.open("rb") as file:
            return file.read(len(self.header)) == self.header

    def write(self, pieces: Iterable[NDArray[Any]]) -> None:
        """Write the tensors' values, in order and in any number of pieces."""
        with write_atomically(self.path) as file:
            file.write(self.header)
            for piece in pieces:
                file.write(as_bytes(piece))
            assert file.tell() == self.size
            if self._sealed:
                seals.seal(file)


def as_bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def save_arrays(path: Path, arrays: Mapping[str, NDArray[Any]], metadata: Mapping[str, str]) -> None:
    Shard(path, {name: (array.dtype, array.shape) for name, array in arrays.items()}, metadata).write(arrays.values())
