"""How far into the model an install or a folder reaches."""

from pathlib import Path

from kimi_k3.offload.checkpoint.folder import first_layer_of_shards, read_config, read_weight_map, shards_of_layers
from kimi_k3.offload.checkpoint.places import find_file
from kimi_k3.offload.installer.install import Install


def count_layers(folders: list[Path], install: Install | None) -> int | None:
    """The first layers that can run, with the embedding. None if nothing of the model is lacking."""
    if install and not install.ledger.entries("shard"):
        return 0
    ends = []
    for name, first_layer in first_layer_of_shards(read_weight_map(folders[0])).items():
        if install:
            lacking = install.first_lacking(name) if name in install.entries else 0
        else:
            lacking = None if find_file(folders, name) else 0
        if lacking is not None:
            ends.append(max(lacking, first_layer))
    return min(*ends, read_config(folders[0]).layers) if ends else None


def record_goal(install: Install, layers: int | None) -> None:
    """What `doctor` holds an install to, and its cure restores: the layers that were asked for, or more if it has more.

    The shards are recorded too, so that a survey does not depend on the index, which may be what is damaged.
    """
    if layers is not None:
        present = count_layers(install.folders, install)
        layers = None if present is None else max(layers, present)
    needed = None if layers is None else shards_of_layers(read_weight_map(install.folder), layers)
    with install.ledger.transaction():
        install.ledger.configure(layers=layers, needed_shards=needed)
