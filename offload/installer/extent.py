"""How far into the model an install or a folder reaches."""

from pathlib import Path

from kimi_k3.offload.checkpoint.folder import first_layer_of_shards, read_config, read_weight_map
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
