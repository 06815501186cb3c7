"""Writing a pruned checkpoint in the release's format. Experts are renumbered, and bytes copied as they are."""

import glob
import itertools
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.arguments import checked, user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.pruning.choosing import Copy, copies_by_shard, kept_experts
from kimi_k3.experiments.pruning.engines import notes_for_other_engines
from kimi_k3.experiments.pruning.new_weights import Weights, as_stored
from kimi_k3.offload.checkpoint.folder import INDEX, SINGLE_FILE, Checkpoint
from kimi_k3.offload.checkpoint.identity import require_made_for
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.checkpoint.shards import Shard, Tensor
from kimi_k3.offload.disk.ahead import map_ahead
from kimi_k3.offload.disk.locks import owning
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.disk.writing import require_space, require_writable, write_file
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.installer.parts import REQUEST_BYTES
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.terms import read_mask
from kimi_k3.traced import digest_of_array

RECORD, FORMAT, VERSION = "pruning.json", "kimi-k3-pruning", 1
READS_AHEAD = 8
SMALL_FILES = (".json", ".model", ".py", ".md", ".jinja", ".txt", "")  # the tokenizer, the licence and the like


@dataclass(frozen=True)
class Pruned:
    out: Path
    experts: int  # in each layer; if they differ, in the one that has the most
    bytes: int
    original_bytes: int
    experts_by_layer: dict[int, int]  # for the layers that have any
    notes: list[str]  # how new weights were rounded, and what other engines need of it


@checked
def prune(
    model: ModelName,
    mask: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    weights: Weights | None = None,
    progress: bool = True,
) -> Pruned:
    """Write the model without the masked experts. The same call resumes, and fetches only what it keeps.

    `weights` has new values, by the names and in the shapes that they have before pruning. They are rounded to the
    formats that the checkpoint has for them.
    """
    if mask is None and not weights:
        raise K3Error("Give a mask of experts to leave out, new weights, or both.")
    source, folder, terminal = open_checkpoint(model), user_path(out), Terminal(quiet=not progress)
    masked = None if mask is None else read_mask(user_path(mask))
    require_made_for(source, masked.made_for if masked else ())
    kept = kept_experts(source.config, masked)
    new = as_stored(source.index, weights or {}, kept)
    copies = copies_by_shard(source, kept, new.arrays)
    shards = {
        name: Shard(folder / name, {c.name: c.form for c in own}, {"format": "pt"}) for name, own in copies.items()
    }
    record = {"format": FORMAT, "version": VERSION, "source": source.fingerprint(), "kept": kept}
    if new.arrays:
        record["weights"] = {name: digest_of_array(array) for name, array in sorted(new.arrays.items())}
    counts = {layer: len(experts) for layer, experts in kept.items()}
    small_files = _small_files(source, shards, counts)
    _require_ours(folder, record)
    with owning(folder / ".lock", f"Another process is using {folder}."):
        left = [name for name, shard in shards.items() if not shard.is_written()]
        _require_unchanged(folder, left, small_files)
        for name in (RECORD, *shards, *small_files):
            for leftover in folder.glob(f".{glob.escape(name[:48])}.*.partial"):
                leftover.unlink()
        size = sum(shards[name].size for name in left)
        require_space(folder, size, "the pruned model", "Choose another --out.")
        write_file(folder / RECORD, _json(record))
        terminal.say(f"Writing {format_size(size)}, in {len(left)} of {len(shards)} shards.")
        with terminal.task("Pruning", len(left)) as report:
            for done, name in enumerate(left):
                report(done)
                shards[name].write(_pieces(copies[name]))
        for name, contents in small_files.items():
            write_file(folder / name, contents)
    size = sum(tensor.nbytes for tensor in _tensors(shards))
    original_size = sum(tensor.nbytes for tensor in source.tensors.values())
    notes = new.notes() + notes_for_other_engines(folder, small_files, set(counts.values()))
    return Pruned(folder, max(counts.values()), size, original_size, counts, notes)


def _tensors(shards: dict[str, Shard]) -> Iterator[Tensor]:
    return (tensor for shard in shards.values() for tensor in shard.tensors.values())


def _require_ours(folder: Path, record: dict[str, Any]) -> None:
    require_writable(path := folder / RECORD)
    if path.exists():
        if path.read_bytes() != _json(record):
            raise K3Error(
                f"{folder} holds the pruning of another model, or by another mask or with other weights. "
                "Choose another --out."
            )
    elif any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise K3Error(f"{folder} is not empty, and holds no pruned model. Choose another --out.")


def _require_unchanged(folder: Path, unwritten_shards: list[str], small_files: dict[str, bytes]) -> None:
    """Files are written whole or not at all. So one that is there and is not ours has been put there since."""
    for name in (*unwritten_shards, *small_files):
        path = folder / name
        if path.exists() and not (name in small_files and path.is_file() and path.read_bytes() == small_files[name]):
            raise K3Error(f"{path} is not what `prune` wrote, so it is left alone. Delete it, or choose another --out.")


def _pieces(copies: list[Copy]) -> Iterator[NDArray[Any]]:
    """Several are read at once, which a streaming install needs to use its connections."""
    with ThreadPoolExecutor(READS_AHEAD) as pool:
        yield from map_ahead(pool, _read, _reads(copies), READS_AHEAD)


def _read(copy: Copy) -> NDArray[Any]:
    values = copy.source.read() if copy.values is None else copy.values
    return values[slice(None) if copy.rows is None else copy.rows]


def _reads(copies: list[Copy]) -> Iterator[Copy]:
    """Neighbours that belong to one expert are one read, and so one fetch. A large tensor is several."""
    for _, group in itertools.groupby(copies, lambda copy: copy.expert or copy.name):
        if (own := list(group))[0].rows is not None or any(copy.values is not None for copy in own):
            yield from own
            continue
        spans: list[list[int]] = []
        for tensor in (copy.source for copy in own):
            start = spans.pop()[0] if spans and spans[-1][1] == tensor.offset else tensor.offset
            spans.append([start, tensor.offset + tensor.nbytes])
        for start, stop in spans:
            for at in range(start, stop, REQUEST_BYTES):
                raw = replace(
                    own[0].source, offset=at, dtype=np.dtype(np.uint8), shape=(min(REQUEST_BYTES, stop - at),)
                )
                yield own[0]._replace(source=raw)


def _small_files(source: Checkpoint, shards: dict[str, Shard], counts: dict[int, int]) -> dict[str, bytes]:
    """`config.json` comes last, so an unfinished folder does not load."""
    files = {}
    for path in source.folder.iterdir():
        is_small = path.is_file() and path.suffix in SMALL_FILES and not path.name.startswith(".")
        if is_small and path.name not in (INDEX, RECORD, "config.json"):
            files[path.name] = path.read_bytes()
    if list(shards) != [SINGLE_FILE]:
        weight_map = {tensor: name for name, shard in shards.items() for tensor in shard.tensors}
        total = sum(tensor.nbytes for tensor in _tensors(shards))
        files[INDEX] = _json({"metadata": {"total_size": total}, "weight_map": weight_map})
    config = json.loads(source.config_bytes)
    text = config.get("text_config", config)
    if len(set(counts.values())) > 1:  # as in published prunings, `num_experts` stays
        text["num_experts_per_layer"] = [counts.get(layer, 0) for layer in range(source.config.layers)]
    else:
        text.pop("num_experts_per_layer", None)
        text["num_experts"] = max(counts.values())
    return files | {"config.json": _json(config)}


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=1).encode()
