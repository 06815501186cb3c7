"""A list of arrays in orbax's layout, written and read by tensorstore, one after another.

Orbax works on all arrays at once. When one fails, as on a full disk, it closes its event loop under the others, and
each prints a traceback.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

COMMIT_BYTES = 1 << 25  # arrays are committed together up to this size, since each commit rewrites the store's index
COMPRESSOR = {"id": "zstd", "level": 1}
DICT_KEY, LIST_KEY = 2, 1  # orbax's numbers for them


def write_arrays(folder: Path, arrays: Sequence[Any]) -> None:
    """Nothing is synced. A failure of the disk is an OSError."""
    import tensorstore  # slow to import

    folder.mkdir()
    with _as_os_error(), plain_path(folder) as path:
        store = tensorstore.KvStore.open(_store(path) | {"context": {"file_io_sync": False}}).result()
        transaction = tensorstore.Transaction(atomic=True)
        pending_bytes = 0
        for number, array in enumerate(map(np.asarray, arrays)):
            stored = tensorstore.open(
                {"driver": "zarr", "metadata": {"compressor": COMPRESSOR}, "store_data_equal_to_fill_value": True},
                kvstore=_place(store, number),
                dtype=array.dtype,
                shape=array.shape,
                create=True,
                transaction=transaction,
            )
            stored.result().write(array).result()
            pending_bytes += array.nbytes
            if pending_bytes >= COMMIT_BYTES:
                transaction.commit_sync()
                transaction = tensorstore.Transaction(atomic=True)
                pending_bytes = 0
        transaction.commit_sync()
    tree = {str(("arrays", str(number))): _leaf(number) for number in range(len(arrays))}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree, "use_ocdbt": True, "use_zarr3": False}))


def read_arrays(folder: Path) -> Iterator[NDArray[Any]]:
    import tensorstore

    with plain_path(folder) as path:
        about = json.loads((path / "_METADATA").read_bytes())
        # Under a path with `[` in it, orbax left only the writer's own store, and no merged one.
        store = tensorstore.KvStore.open(_store(next(path.glob("ocdbt.process_*"), path))).result()
        spec = {"driver": "zarr3" if about["use_zarr3"] else "zarr"}
        for number in range(len(about["tree_metadata"])):
            yield tensorstore.open(spec, kvstore=_place(store, number), read=True).result().read().result()


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """The folder, by a link if need be. Orbax takes its path for a pattern, and tensorstore for an address."""
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII) and "/." not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "folder")).symlink_to(folder.absolute())
        yield link


def _store(folder: Path) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}


def _place(store: Any, number: int) -> Any:
    """As a spec, since `open` of an older tensorstore takes no open store."""
    return (store / f"arrays.{number}/").spec(retain_context=True)


def _leaf(number: int) -> dict[str, Any]:
    keys = [{"key": "arrays", "key_type": DICT_KEY}, {"key": str(number), "key_type": LIST_KEY}]
    return {"key_metadata": keys, "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False}}


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Tensorstore raises a ValueError, whose long text has the system's code."""
    try:
        yield
    except ValueError as error:
        code = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
        raise (OSError(int(code[1]), os.strerror(int(code[1]))) if code else OSError(0, f"{error!s:.200}")) from error
