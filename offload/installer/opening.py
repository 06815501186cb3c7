"""From a model's name to its checkpoint, whether that is a plain folder or an install."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from absl import logging

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.first_layers import the_first
from kimi_k3.offload.checkpoint.folder import INDEX, Checkpoint, open_shards, read_checkpoint
from kimi_k3.offload.checkpoint.places import ModelName, find_folders
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.installer import integrity
from kimi_k3.offload.installer.extent import count_layers
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.streaming import open_shard, warn_of_fetches


def open_checkpoint(model: ModelName, layers: int | None = None) -> Checkpoint:
    """With `layers`, only the embedding and so many layers are opened, and need to exist."""
    if isinstance(model, Checkpoint):
        return model.cut(layers)
    folders = find_folders(model)
    if (install := Install.find(folders[0])) is None:
        return read_checkpoint(folders[0], partial(_open_in_folders, folders, layers), layers)
    if not install.ledger.entries("shard"):
        raise K3Error(f"The download into {install.folder} has only begun. {install.cure()}")
    _check_small_files(install)
    checkpoint = read_checkpoint(install.folder, partial(_open_in_install, install, layers), layers)
    warn = partial(warn_of_fetches, install, layers or checkpoint.config.layers)
    return replace(checkpoint, revision=install.repository.commit, warn_of_fetches=warn)


@checked
def installed_layers(model: ModelName) -> int | None:
    """How many first layers an install or a folder can run, perhaps 0. None if it has the whole model.

    So it is what `open_checkpoint` and `load` take as `layers`, to open all that is there.
    """
    if isinstance(model, Checkpoint):
        return model.first_layers
    folders = find_folders(model)
    return count_layers(folders, Install.find(folders[0]))


def _open_in_folders(folders: list[Path], layers: int | None, names: list[str]) -> list[File]:
    try:
        return open_shards(folders, names)
    except K3Error as error:
        raise K3Error(f"{error}{_advice(count_layers(folders, None), layers)}") from error


def _open_in_install(install: Install, layers: int | None, names: list[str]) -> list[File]:
    try:
        return [open_shard(install, name, layers) for name in names]
    except K3Error as error:
        present = count_layers(install.folders, install)
        if not (advice := _advice(present, layers)):
            raise
        if present != install.ledger.setting("layers"):
            raise K3Error(f"{error}{advice}") from error
        needed = the_first(layers) if layers else "every layer and the head"
        raise K3Error(
            f"{install.folder} is a partial install, and this needs {needed}. {install.cure_for(layers)}{advice}"
        ) from error


def _advice(present: int | None, wanted: int | None) -> str:
    if not present or (wanted and wanted <= present):
        return ""
    return (
        f" It has {the_first(present)}, which `routing` and `capture` take with --layers {present}, "
        f"and `load` with layers={present}."
    )


def _check_small_files(install: Install) -> None:
    """One that was written to may be edited on purpose. The index is large, and a bad one fails to open anyway."""
    for name, entry in install.ledger.entries("small").items():
        if name != INDEX and (path := install.folder / name).is_file() and not integrity.matches(entry, path):
            if File(path).stamp() == entry.stamp:
                raise K3Error(f"{path} is damaged. {install.cure()}")
            logging.warning("%s differs from the hub's, and is used as it is. To restore it: %s", path, install.cure())
