"""The prefix cache on the disk, to be loaded by another process that runs the same model and variant."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.locks import exclusive, owning
from kimi_k3.offload.disk.saves import Damaged, Saves, canonical
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.disk.writing import make_private, require_empty, write_failure
from kimi_k3.offload.generation.prefix_cache import Prefix, Span, arrays_of
from kimi_k3.offload.generation.shown_images import image_digests, require_same_images
from kimi_k3.offload.identity.evidence import Evidence, jax_version
from kimi_k3.offload.identity.functions import spec_evidence
from kimi_k3.offload.runner.spec import RunSpec, Variant
from kimi_k3.offload.upgrades.saved_state import upgrade_record, upgrade_state

FORMAT, VERSION = "kimi-k3-state", 3
LOCK, STEPS = "kimi-k3-state.lock", "steps"  # the lock is held while a save is written or read
OWNER = ".owner.lock"  # held by a command for as long as it may save

_owned: set[Path] = set()


def claim(folder: Path) -> None:
    """Make the folder, or refuse it now rather than after the work that was to be saved in it."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not (folder / LOCK).exists():
            require_empty(folder, "saved state")
        for lock in (LOCK, OWNER):
            os.close(os.open(folder / lock, os.O_WRONLY | os.O_CREAT, 0o600))
    except OSError as error:
        raise K3Error(f"Cannot write to the folder {folder}: {write_failure(error)}") from error


@contextlib.contextmanager
def owning_folder(folder: Path) -> Iterator[None]:
    """Keep other processes from saving there, since each would overwrite what the other has added."""
    claim(folder)
    if (real := folder.resolve()) in _owned:
        yield
        return
    with owning(folder / OWNER, f"Another process is saving its state in {folder}. End it, or choose another folder."):
        _owned.add(real)
        try:
            yield
        finally:
            _owned.remove(real)


def holds_state(folder: Path) -> bool:
    return bool(Saves(folder / STEPS, VERSION).latest())


def save(
    folder: Path,
    model: Checkpoint,
    spec: RunSpec,
    variant: Variant,
    prefixes: list[Prefix],
    messages: Any,
    known: set[str],
) -> None:
    """`known` has the digests of the saves that this model has loaded or written. No other is replaced."""
    try:
        json.dumps(messages)
    except (TypeError, ValueError) as error:
        raise K3Error(f"The messages cannot be saved as JSON: {error}. Give images by their paths.") from error
    arrays = {key: array for key, array in arrays_of(prefixes).items() if array.size}
    numbers = {key: number for number, key in enumerate(arrays)}

    def listed(tree: Any) -> list[int]:
        return [numbers[id(array)] for array in jax.tree.leaves(tree) if array.size]

    raw = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
    evidence = spec_evidence(model.config, spec)
    record = {
        "format": FORMAT,
        "version": VERSION,
        "model": model.fingerprint(),
        "variant": asdict(variant),
        "jax": jax_version(),
        "evidence": evidence and evidence._asdict(),
        "arrays": [[array.dtype.name, array.shape] for array in arrays.values()],
        "crc32": [crc32(array.data) for array in raw],
        "prefixes": [[listed(part) for part in (p.key, p.logits, *p.layers)] for p in prefixes],
        "layouts": [prefix.layout for prefix in prefixes],
    }
    with owning_folder(folder), exclusive(folder / LOCK, f"using {folder}"):
        saves = Saves(folder / STEPS, VERSION, private=True)
        earlier = _replaceable_record(folder, saves, known)
        if messages is None or messages == earlier.get("messages"):
            record |= {"messages": earlier.get("messages"), "images": earlier.get("images", {})}
        else:
            record |= {"messages": messages, "images": image_digests(messages)}
        _keep_others_out(folder)
        known.add(_digest(record))
        saves.save(record, raw)


def _replaceable_record(folder: Path, saves: Saves, known: set[str]) -> dict[str, Any]:
    try:
        record = saves.record()
    except Damaged as error:
        raise K3Error(f"{error} It is left as it is. Choose another folder.") from error
    if record is not None and _digest(record) not in known:
        raise K3Error(
            f"{folder} holds saved state that this model has not loaded, and saving would erase it. "
            "Go on from it with load_state, or choose another folder."
        )
    return record or {}


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(canonical(record)).hexdigest()


def _keep_others_out(folder: Path) -> None:
    """A folder in which the user has files too keeps its permissions."""
    for lock in (LOCK, OWNER):
        make_private(folder / lock)
    if {entry.name for entry in folder.iterdir()} <= {LOCK, OWNER, STEPS}:
        make_private(folder)


def load(
    folder: Path, model: Checkpoint, spec: RunSpec, variant: Variant, limit_bytes: int, known: set[str]
) -> tuple[list[Prefix], Any]:
    with exclusive(folder / LOCK, f"using {folder}") if os.access(folder / LOCK, os.W_OK) else contextlib.nullcontext():
        saves = Saves(folder / STEPS, VERSION)
        if not (stored := saves.record()) or stored.get("format") != FORMAT:
            raise K3Error(f"{folder} holds no saved state.")
        if stored["model"] != model.fingerprint():
            raise K3Error(f"{folder} was saved with another model than {model.folder}, or before its files changed.")
        record = upgrade_record(stored, folder, model.config, spec, variant)
        _require_same_variant(folder, record, model.config, spec, variant)
        arrays = _read_arrays(folder, record, saves, limit_bytes)
    require_same_images(record["messages"], record["images"])
    if record["jax"] not in (None, jax_version()):
        logging.warning("%s was saved under jax %s, which may round differently from this one.", folder, record["jax"])
    known.add(_digest(stored))
    return _prefixes(record, arrays, model.config, spec), record["messages"]


def _require_same_variant(
    folder: Path, record: dict[str, Any], config: Config, spec: RunSpec, variant: Variant
) -> None:
    saved = Variant(**record["variant"])
    if saved.digest != variant.digest and record["evidence"]:
        evidence = spec_evidence(config, spec)
        if evidence and evidence.continues(Evidence(**record["evidence"])):
            saved = replace(saved, digest=variant.digest)
    if variant.continues(saved):
        return
    if str(saved) == str(variant):
        raise K3Error(f"{folder} was saved with another variant: its edits or its policy have other code or values.")
    raise K3Error(f"{folder} was saved with another variant: {saved}. This is {variant}.")


def _read_arrays(folder: Path, record: dict[str, Any], saves: Saves, limit_bytes: int) -> list[NDArray[Any]]:
    forms = [(np.dtype(name), shape) for name, shape in record["arrays"]]
    sizes = [dtype.itemsize * int(np.prod(shape)) for dtype, shape in forms]
    if sum(sizes) > limit_bytes:
        raise K3Error(
            f"{folder} holds {format_size(sum(sizes))} of state; the prefix cache holds {format_size(limit_bytes)}. "
            "Raise --prefix_cache or --memory."
        )
    raw = list(saves.arrays()) if sizes else []
    if [crc32(array.data) for array in raw] != record["crc32"]:
        raise K3Error(f"{folder} is damaged: an array does not match its checksum.")
    return [array.view(dtype).reshape(shape) for array, (dtype, shape) in zip(raw, forms, strict=True)]


def _prefixes(record: dict[str, Any], arrays: list[NDArray[Any]], config: Config, spec: RunSpec) -> list[Prefix]:
    prefixes = []
    for ([key], logits, *layers), spans in zip(record["prefixes"], record["layouts"], strict=True):
        layout = tuple(Span(*span) for span in spans)
        states = [
            upgrade_state(record, config, layer, [arrays[number] for number in numbers])
            for layer, numbers in enumerate(layers)
        ]
        prefixes.append(Prefix(arrays[key], spec, layout, states, arrays[logits[0]] if logits else None))
    return prefixes
