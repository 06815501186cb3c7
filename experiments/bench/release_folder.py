"""A synthetic model as an ordinary checkpoint, in the release's format, so that other programs can time it too."""

import contextlib
import json
import math
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import noise
from kimi_k3.experiments.bench.release_config import release_config
from kimi_k3.experiments.bench.synthetic import Piece, pieces_of
from kimi_k3.offload.checkpoint.folder import INDEX
from kimi_k3.offload.checkpoint.shards import Shard
from kimi_k3.offload.disk.writing import require_space, sync_path, write_failure, write_file
from kimi_k3.offload.machine.limits import usable_cores
from kimi_k3.schema import Schema
from kimi_k3.tensor_specs import Spec

DECAY_RATES = ".A_log"  # one for each head, which the release pads with zeros to the size of a head


def write_checkpoint(config: Config, folder: Path) -> int:
    """Write a new folder whole or not at all, with the same bytes each time. Returns the bytes of its tensors."""
    contents = _shard_contents(config)
    total_bytes = sum(math.prod(shape) * noise.DTYPES[kind].itemsize for part in contents for _, kind, shape in part)
    names = [f"model-{number:05}-of-{len(contents):06}.safetensors" for number in range(1, len(contents) + 1)]
    with _new_folder(folder) as partial:
        require_space(partial.parent, total_bytes, "the checkpoint", "Choose a folder on another drive.")
        samples = {kind: noise.sample(kind) for kind in {kind for part in contents for _, kind, _ in part}}

        def write_shard(number: int) -> None:
            forms = {name: (noise.DTYPES[kind], shape) for name, kind, shape in contents[number]}
            values = _values(config, contents[number], samples, np.random.default_rng(number))
            Shard(partial / names[number], forms, {"format": "pt"}).write(values)

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(write_shard, range(len(contents))))
        weight_map = {tensor: shard for shard, part in zip(names, contents, strict=True) for tensor, _, _ in part}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        write_file(partial / INDEX, json.dumps(index).encode())
        write_file(partial / "config.json", json.dumps(release_config(config), indent=2).encode())
    return total_bytes


@contextlib.contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder that takes the place of `folder` once it is complete."""
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise K3Error(f"{folder} is not an empty folder. Choose a new one.")
    if folder.is_mount() or folder == Path.cwd():
        raise K3Error(f"{folder} is in use, and cannot be replaced. Choose a new folder inside it.")
    partial = folder.with_name(f".{folder.name:.48}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(folder)
        sync_path(folder.parent)
    except OSError as error:
        raise K3Error(f"Cannot write {folder}: {write_failure(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _shard_contents(config: Config) -> list[list[Piece]]:
    """A shard for each layer, and one for the rest. In each, the widest types come first, and then names decide."""
    schema = Schema(config)
    parts: list[Any] = []
    for layer in range(config.layers):
        experts = range(config.moe.experts) if layer in config.moe_layers else ()
        parts.append([schema.attention(layer), schema.feed_forward(layer), [schema.expert(layer, e) for e in experts]])
    parts.append([schema.embedding, schema.final, schema.head])
    shards = ([piece for spec in jax.tree.leaves(part) for piece in _stored(config, spec)] for part in parts)
    return [sorted(pieces, key=lambda piece: (-noise.DTYPES[piece[1]].itemsize, piece[0])) for pieces in shards]


def _stored(config: Config, spec: Spec) -> list[Piece]:
    if spec.name.endswith(DECAY_RATES):
        return [(spec.name, "f32", (max(config.kda.heads, config.kda.head_size),))]
    return pieces_of(spec, "original")


def _values(
    config: Config, pieces: list[Piece], samples: dict[noise.Kind, NDArray[Any]], rng: np.random.Generator
) -> Iterator[NDArray[Any]]:
    """Runs of each kind's sample, from random places: drawing every value would take minutes."""
    for name, kind, shape in pieces:
        size = math.prod(shape)
        padding = size - config.kda.heads if name.endswith(DECAY_RATES) else 0
        left = size - padding
        while left:
            run = samples[kind][rng.integers(noise.SAMPLE // 2) :][:left]
            left -= len(run)
            yield run
        yield np.zeros(padding, noise.DTYPES[kind])
