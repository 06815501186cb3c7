"""The prefix cache on the disk, to be loaded by another process that runs the same model and variant."""

import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kimi_k3 import kda
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.files import exclusive
from kimi_k3.offload.disk.saves import Saves, has_step
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.prefix_cache import Prefix, Span, arrays_of
from kimi_k3.offload.runner.spec import RunSpec, Variant

FORMAT, VERSION = "kimi-k3-state", 1
LOCK, STEPS = "kimi-k3-state.lock", "steps"


def claim(folder: Path) -> None:
    """Make the folder, or refuse it now rather than after the work that was to be saved in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / LOCK).exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise K3Error(f"{folder} is not empty, and holds no saved state. Choose another folder.")
        (folder / LOCK).open("a").close()
    except OSError as error:
        raise K3Error(f"Cannot write to the folder {folder}: {error.strerror}.") from error


def holds_state(folder: Path) -> bool:
    return has_step(folder / STEPS)


def save(folder: Path, model: Checkpoint, variant: Variant, prefixes: list[Prefix], messages: Any) -> None:
    arrays = {key: array for key, array in arrays_of(prefixes).items() if array.size}
    numbers = {key: number for number, key in enumerate(arrays)}

    def listed(tree: Any) -> list[int]:
        return [numbers[id(array)] for array in jax.tree.leaves(tree) if array.size]

    raw = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
    record = {
        "format": FORMAT,
        "version": VERSION,
        "model": model.fingerprint(),
        "variant": asdict(variant),
        "arrays": [[array.dtype.name, array.shape] for array in arrays.values()],
        "crc32": [zlib.crc32(array.data) for array in raw],
        "prefixes": [[listed(part) for part in (p.key, p.logits, *p.layers)] for p in prefixes],
        "layouts": [prefix.layout for prefix in prefixes],
        "messages": messages,
    }
    claim(folder)
    with exclusive(folder / LOCK, f"saving to {folder}"):
        Saves(folder / STEPS).save(record, raw)


def load(
    folder: Path, model: Checkpoint, spec: RunSpec, variant: Variant, limit_bytes: int
) -> tuple[list[Prefix], Any]:
    saves = Saves(folder / STEPS)
    if not isinstance(record := saves.record(), dict) or record.get("format") != FORMAT:
        raise K3Error(f"{folder} holds no saved state.")
    if record["version"] != VERSION:
        raise K3Error(f"{folder} is of a later version than {VERSION}. Upgrade kimi-k3-jax.")
    if record["model"] != model.fingerprint():
        raise K3Error(f"{folder} was saved with another model than {model.folder}, or before its files changed.")
    if record["variant"] != asdict(variant):
        raise K3Error(f"{folder} was saved with another variant: {Variant(**record['variant'])}. This is {variant}.")
    forms = [(np.dtype(name), shape) for name, shape in record["arrays"]]
    sizes = [dtype.itemsize * int(np.prod(shape)) for dtype, shape in forms]
    if sum(sizes) > limit_bytes:
        raise K3Error(
            f"{folder} holds {format_size(sum(sizes))} of state; the prefix cache holds {format_size(limit_bytes)}. "
            "Raise --prefix_cache or --memory."
        )
    raw = list(saves.arrays()) if sizes else []
    if [zlib.crc32(array.data) for array in raw] != record["crc32"]:
        raise K3Error(f"{folder} is damaged: an array does not match its checksum.")
    arrays = [array.view(dtype).reshape(shape) for array, (dtype, shape) in zip(raw, forms, strict=True)]
    empty = jax.eval_shape(lambda: kda.init_state(model.config, np.dtype(np.float32)))

    def layer(number: int, listed: list[int]) -> Any:
        own = (arrays[n] for n in listed)
        if number not in model.config.kda_layers:
            return tuple(own)
        return jax.tree.map(lambda leaf: next(own) if leaf.size else np.empty(leaf.shape, leaf.dtype), empty)

    prefixes = []
    for number, ([key], logits, *layers) in enumerate(record["prefixes"]):
        spans = record["layouts"][number] if "layouts" in record else [(len(arrays[key]), False)]
        layout, states = tuple(Span(*span) for span in spans), [layer(*item) for item in enumerate(layers)]
        prefixes.append(Prefix(arrays[key], spec, layout, states, arrays[logits[0]] if logits else None))
    return prefixes, record["messages"]
