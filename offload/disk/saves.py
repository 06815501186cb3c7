"""A folder of orbax checkpoints that holds only the latest: a JSON record, and a list of arrays."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from numpy.typing import NDArray

from kimi_k3.errors import K3Error

LIBRARY_BYTES = 200_000_000  # orbax and tensorstore at work


def has_step(folder: Path) -> bool:
    """Whether a save exists, found without importing orbax, which is slow. A finished save is named by a number."""
    return any(step.name.isdigit() for step in folder.glob("*"))


class Saves:
    def __init__(self, folder: Path) -> None:
        import orbax.checkpoint  # slow to import

        self._folder, self._args, self._orbax = folder.resolve(), orbax.checkpoint.args, orbax.checkpoint

    def save(self, record: dict[str, Any], arrays: list[Any]) -> None:
        """Orbax commits a step whole or not at all, and only then removes the one before."""
        for unfinished in self._folder.glob("*tmp*"):
            shutil.rmtree(unfinished)
        items = {"arrays": self._args.StandardSave({"arrays": arrays})} if arrays else {}
        with self._manager(writing=True) as manager:
            try:
                step = (manager.latest_step() or 0) + 1
                manager.save(step, args=self._args.Composite(record=self._args.JsonSave(record), **items))
            except ValueError as error:  # which is how tensorstore reports a full disk
                raise K3Error(f"Cannot save in {self._folder}: {error!s:.200}") from error

    def record(self) -> dict[str, Any] | None:
        if not self._folder.is_dir():
            return None
        with self._reading(), self._manager(writing=False) as manager:
            step, only = manager.latest_step(), self._args.Composite(record=self._args.JsonRestore())
            return None if step is None else manager.restore(step, args=only)["record"]

    def arrays(self) -> Iterator[NDArray[Any]]:
        """One at a time, from orbax's own store.

        Orbax would read them all at once, and if one failed it would close its event loop under the others.
        """
        import tensorstore

        with self._reading():
            with self._manager(writing=False) as manager:
                folder = self._folder / str(manager.latest_step()) / "arrays"
            about = json.loads((folder / "_METADATA").read_bytes())
            store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
            base = tensorstore.KvStore.open(store).result()
            for number in range(len(about["tree_metadata"])):
                driver = {"driver": "zarr3" if about["use_zarr3"] else "zarr"}
                yield tensorstore.open(driver, kvstore=base / f"arrays.{number}/", read=True).result().read().result()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            raise K3Error(f"{self._folder} is damaged: {error!s:.200}") from error

    def _manager(self, writing: bool) -> Any:
        options: dict[str, Any] = {"max_to_keep": 1, "enable_async_checkpointing": False, "create": False}
        if writing:
            self._folder.mkdir(parents=True, exist_ok=True)
        if jax.process_count() > 1:  # keep orbax from waiting for the others; this works only on process 0
            own = jax.process_index()
            options["multiprocessing_options"] = self._orbax.options.MultiprocessingOptions(own, {own}, str(own))
        return self._orbax.CheckpointManager(self._folder, options=self._orbax.CheckpointManagerOptions(**options))
