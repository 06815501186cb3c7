"""A folder of orbax checkpoints that holds only the latest: a JSON record, and a list of arrays."""

import shutil
from pathlib import Path
from typing import Any

import jax

from kimi_k3.errors import K3Error

LIBRARY_BYTES = 200_000_000  # orbax and tensorstore at work


def has_step(folder: Path) -> bool:
    """Without importing orbax, which takes time and memory. A committed step is named by its number."""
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
        return self._restore(record=self._args.JsonRestore()) if self._folder.is_dir() else None

    def arrays(self, outline: list[Any]) -> list[Any]:
        return self._restore(arrays=self._args.StandardRestore({"arrays": outline}))["arrays"]

    def _restore(self, **item: Any) -> Any:
        [name] = item
        try:
            with self._manager(writing=False) as manager:
                step = manager.latest_step()
                return None if step is None else manager.restore(step, args=self._args.Composite(**item))[name]
        except (OSError, ValueError, KeyError) as error:
            raise K3Error(f"{self._folder} is damaged: {error!s:.200}") from error

    def _manager(self, writing: bool) -> Any:
        options: dict[str, Any] = {"max_to_keep": 1, "enable_async_checkpointing": False, "create": False}
        if writing:
            self._folder.mkdir(parents=True, exist_ok=True)
        if jax.process_count() > 1:  # it is not to wait for the others. Only process 0 can write so
            own = jax.process_index()
            options["multiprocessing_options"] = self._orbax.options.MultiprocessingOptions(own, {own}, str(own))
        return self._orbax.CheckpointManager(self._folder, options=self._orbax.CheckpointManagerOptions(**options))
