"""Orbax's type handlers for a list of arrays that is too large to hold twice.

Orbax's own handler copies and writes all arrays at once, and reads them all at once. When one fails, as on a full disk,
it closes its event loop under the others, and each prints a traceback. So these give it a few arrays a call, and only
one wherever a failure is to be expected.
"""

import asyncio
import copy
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore
from numpy.typing import NDArray
from orbax.checkpoint import Future, RestoreArgs, SaveArgs
from orbax.checkpoint.type_handlers import NumpyHandler, ParamInfo, create_type_handler_registry

BATCH_BYTES = 1 << 25  # arrays are written together up to this size, since each commit rewrites the store's index
INDEX_BYTES = 1 << 23  # room for that index
AMPLE_BYTES = 1 << 30  # more than another program is likely to fill while a batch is written


@dataclass(frozen=True)
class StoredArray:
    """An array that has not been read yet."""

    info: ParamInfo

    def read(self) -> NDArray[Any]:
        """Call this in a thread that runs no event loop."""
        [array] = asyncio.run(NumpyHandler().deserialize(_for_one_call([self.info])))
        return array


class PiecewiseHandler(NumpyHandler):
    """Writes a few arrays at a time, and restores each as a `StoredArray`."""

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[ParamInfo], args: Sequence[SaveArgs] | None = None
    ) -> Sequence[Future]:
        for batch in _calls(values, Path(infos[0].parent_dir)):
            arrays = [np.asarray(values[number]) for number in batch]
            places = _for_one_call([infos[number] for number in batch])
            for writing in await super().serialize(arrays, places):
                writing.result()
        return []

    async def deserialize(
        self, infos: Sequence[ParamInfo], args: Sequence[RestoreArgs] | None = None
    ) -> Sequence[StoredArray]:
        return [StoredArray(info) for info in infos]

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        """Orbax asks only for its log, and a `StoredArray` has no size."""
        return [(0, 0)] * len(values)


class JaxArrayHandler(PiecewiseHandler):
    """Released versions gave orbax JAX's arrays too, which it stored under another type's name."""

    def typestr(self) -> str:
        return "jax.Array"


def writing_registry() -> Any:
    return create_type_handler_registry((object, PiecewiseHandler()))


def reading_registry() -> Any:
    return create_type_handler_registry((np.ndarray, PiecewiseHandler()), (jax.Array, JaxArrayHandler()))


def _for_one_call(infos: Sequence[ParamInfo]) -> list[ParamInfo]:
    """With a cache that ends with the call. Over many calls, orbax's fills 250 MB with stale copies of the index."""
    settings = infos[0].ts_context.spec.to_json() | {"file_io_sync": False}  # a save is synced once it is whole
    context = tensorstore.Context(settings)
    copies = [copy.copy(info) for info in infos]
    for info in copies:
        info.ts_context = context
    return copies


def _calls(arrays: Sequence[Any], folder: Path) -> Iterator[list[int]]:
    """The numbers of the arrays that are written in each call. The room is checked just before it."""
    for batch in _batches(arrays):
        batch_bytes = sum(arrays[number].nbytes for number in batch)
        if len(batch) > 1 and _has_room(folder, batch_bytes + INDEX_BYTES):
            yield batch
        else:
            yield from ([number] for number in batch)


def _batches(arrays: Sequence[Any]) -> Iterator[list[int]]:
    batch: list[int] = []
    batch_bytes = 0
    for number, array in enumerate(arrays):
        if batch and batch_bytes + array.nbytes > BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
        batch.append(number)
        batch_bytes += array.nbytes
    yield batch


def _has_room(folder: Path, size_bytes: int) -> bool:
    """A quota, or a limit on a file's size, shows only when the room is asked for. macOS has no such call."""
    if shutil.disk_usage(folder).free < AMPLE_BYTES:
        return False
    if not hasattr(os, "posix_fallocate"):
        return True
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            os.posix_fallocate(trial.fileno(), 0, size_bytes)
    except OSError:
        return False
    return True
