"""A checkpoint of any size as sparse files with real headers, on which to time opening it."""

import json
import os
from pathlib import Path
from typing import Any

from kimi_k3.config import Config
from kimi_k3.experiments.bench.synthetic import Pool
from kimi_k3.offload.checkpoint.folder import INDEX
from kimi_k3.offload.checkpoint.shards import Form, Shard


def write_hollow(raw_config: dict[str, Any], folder: Path) -> int:
    """A checkpoint for a `config.json` whose shards, one for each layer, are all holes. Returns its tensor count."""
    (folder / "config.json").write_text(json.dumps(raw_config))
    shards: dict[str, dict[str, Form]] = {}
    for name, tensor in Pool(Config.from_dict(raw_config), "original").source.items():
        layer = name.partition(".layers.")[2].partition(".")[0] or "rest"
        shards.setdefault(f"model-{layer}.safetensors", {})[name] = (tensor.dtype, tensor.shape)
    for file, forms in shards.items():
        shard = Shard(folder / file, forms, {})
        shard.path.write_bytes(shard.header)
        os.truncate(shard.path, shard.size)
    weight_map = {name: file for file, forms in shards.items() for name in forms}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))
    return len(weight_map)
