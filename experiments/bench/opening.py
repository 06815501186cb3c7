"""How long a checkpoint of the release's size takes to open, measured on sparse files with real headers."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import jax

from kimi_k3.config import Config
from kimi_k3.experiments.bench.synthetic import Pool
from kimi_k3.offload import load
from kimi_k3.offload.checkpoint.folder import INDEX
from kimi_k3.offload.checkpoint.shards import Form, Shard


def write_hollow(config_path: Path, folder: Path) -> int:
    """A checkpoint for a `config.json` whose shards, one for each layer, are all holes. Returns its tensor count."""
    shutil.copyfile(config_path, folder / "config.json")
    shards: dict[str, dict[str, Form]] = {}
    for name, tensor in Pool(Config.from_dict(json.loads(config_path.read_bytes())), "original").source.items():
        layer = name.partition(".layers.")[2].partition(".")[0] or "rest"
        shards.setdefault(f"model-{layer}.safetensors", {})[name] = (tensor.dtype, tensor.shape)
    for file, forms in shards.items():
        shard = Shard(folder / file, forms, {})
        shard.path.write_bytes(shard.header)
        os.truncate(shard.path, shard.size)
    weight_map = {name: file for file, forms in shards.items() for name in forms}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}, indent=2))
    return len(weight_map)


def bench_open(config_path: str | os.PathLike[str]) -> tuple[int, float]:
    """The number of tensors, and the seconds that `load` takes to read and check all their headers."""
    jax.devices()
    with tempfile.TemporaryDirectory() as folder:
        tensors = write_hollow(Path(config_path), Path(folder))
        start = time.perf_counter()
        load(folder, progress=False)
        return tensors, time.perf_counter() - start
