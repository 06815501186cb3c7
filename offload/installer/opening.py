"""From a model's name to its checkpoint, whether that is a plain folder or an install."""

from dataclasses import replace
from functools import partial

from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import INDEX, Checkpoint, open_shards, read_checkpoint
from kimi_k3.offload.checkpoint.places import ModelName, find_folders
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.installer import integrity
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.streaming import open_shard, warn_of_fetches


def open_checkpoint(model: ModelName) -> Checkpoint:
    if isinstance(model, Checkpoint):
        return model
    folders = find_folders(model)
    if (install := Install.find(folders[0])) is None:
        return read_checkpoint(folders[0], partial(open_shards, folders))
    if not install.ledger.entries("shard"):
        raise K3Error(f"The download into {install.folder} has only begun. {install.cure()}")
    _check_small_files(install)
    checkpoint = read_checkpoint(install.folder, lambda names: [open_shard(install, name) for name in names])
    return replace(checkpoint, revision=install.repository.commit, warn_of_fetches=partial(warn_of_fetches, install))


def _check_small_files(install: Install) -> None:
    """One that was written to may be edited on purpose. The index is large, and a bad one fails to open anyway."""
    for name, entry in install.ledger.entries("small").items():
        if name != INDEX and (path := install.folder / name).is_file() and not integrity.matches(entry, path):
            if File(path).stamp() == entry.stamp:
                raise K3Error(f"{path} is damaged. {install.cure()}")
            logging.warning("%s differs from the hub's, and is used as it is. To restore it: %s", path, install.cure())
