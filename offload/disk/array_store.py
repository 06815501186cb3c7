"""A list of arrays as an orbax checkpoint, written and read a few at a time."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from numpy.typing import NDArray

from kimi_k3.errors import K3Error


def write_arrays(folder: Path, arrays: Sequence[Any]) -> None:
    """The caller syncs the files. A failure of the disk is an OSError."""
    import orbax.checkpoint as orbax  # slow to import
    from etils import epath

    from kimi_k3.offload.disk.array_handlers import writing_registry

    if jax.process_index() != 0:  # orbax would write no array, and report nothing
        raise K3Error(f"Only process 0 of `jax.distributed` can save, and this is process {jax.process_index()}.")
    folder.mkdir()
    with _as_os_error(), _quiet_orbax(), plain_path(folder) as path:
        handler = orbax.PyTreeCheckpointHandler(type_handler_registry=writing_registry())
        handler.save(epath.Path(path), args=orbax.args.PyTreeSave({"arrays": list(arrays)}))
        handler.finalize(epath.Path(path))


def read_arrays(folder: Path) -> Iterator[NDArray[Any]]:
    """One at a time. Damage is a ValueError."""
    import orbax.checkpoint as orbax
    from etils import epath

    from kimi_k3.offload.disk.array_handlers import reading_registry

    # The caller's thread may run an event loop already, as in a notebook.
    with _readable_path(folder) as path, ThreadPoolExecutor(1) as reader, _as_value_error():
        with _quiet_orbax():
            handler = orbax.PyTreeCheckpointHandler(type_handler_registry=reading_registry())
            tree = handler.restore(epath.Path(path))
        for stored in tree["arrays"]:
            yield reader.submit(stored.read).result()


@contextmanager
def plain_path(folder: Path) -> Iterator[Path]:
    """The folder, by a link if need be. Orbax takes its path for a pattern, and tensorstore for an address."""
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII) and "/." not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "folder")).symlink_to(folder.absolute())
        yield link


@contextmanager
def _readable_path(folder: Path) -> Iterator[Path]:
    """Under a path with `[` in it, orbax did not finish the first release's saves, and it cannot open them.

    Their arrays are all in the writer's own store. Links to it stand in for the merged store that is missing.
    """
    writers_store = folder.absolute() / "ocdbt.process_0"
    if (folder / "manifest.ocdbt").exists() or not writers_store.exists():
        with plain_path(folder) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        for entry in [*writers_store.iterdir(), folder.absolute() / "_METADATA"]:
            Path(scratch, entry.name).symlink_to(entry)
        yield Path(scratch)


@contextmanager
def _quiet_orbax() -> Iterator[None]:
    """Orbax logs a failure with its traceback, as well as raising it, and warns of any handler that is not its own."""

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return "orbax" not in Path(record.pathname).parts

    logger = logging.getLogger("absl")
    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Orbax does not check what it reads, so damage can raise anything."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(str(error) or type(error).__name__) from error


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Tensorstore raises a ValueError, whose long text has the system's code."""
    try:
        yield
    except ValueError as error:
        code = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
        raise (OSError(int(code[1]), os.strerror(int(code[1]))) if code else OSError(0, f"{error!s:.200}")) from error
