"""A rounded copy of a backbone, in int8 or MXFP4: a safetensors file for each layer, in the user's cache folder.

A file's name holds a digest of the stamps of the shards that it came from. So a changed source finds no
copy. Beside each file are its checksums, so a damaged one is noticed and rebuilt.
"""

import hashlib
import os
from collections import ChainMap, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.kernels.quantize import Rounding, rounding_for
from kimi_k3.offload.checkpoint.checked import CheckedFile, Summer
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import Form, Shard, Source, Tensor, as_bytes
from kimi_k3.offload.disk.ahead import map_ahead
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.disk.locks import exclusive
from kimi_k3.offload.disk.writing import make_folder, require_space
from kimi_k3.offload.machine.limits import usable_cores
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.schema import SUFFIXES

VERSIONS = {"int8": 1, "mxfp4": 1}
PIECE_WEIGHTS = 1 << 21  # about 15 MB a thread, so a build fits in any budget that the model itself fits in
MOST_THREADS = 8

Originals = list[tuple[Tensor, Rounding | None]]  # and how each is rounded, unless it is copied


@dataclass(frozen=True)
class _Part:
    name: str
    shard: Shard
    file: CheckedFile
    originals: Originals


def can_round(index: WeightIndex) -> bool:
    """Whether any projection is still unpacked."""
    return any(spec.role == "projection" and spec.name in index.source for spec in index.without_experts())


class RoundedCopy:
    """`source` gives the places of all tensors at once, so memory can be planned before `build` is called."""

    def __init__(self, original: WeightIndex, checkpoint: Path, backbone: str) -> None:
        self.backbone, self.title, self._version = backbone, f"the {backbone} copy", VERSIONS[backbone]
        checkpoint = checkpoint.resolve()
        self.folder = home() / f"{backbone}-v{self._version}" / f"{checkpoint.name[:64]}-{_digest(str(checkpoint))}"
        schema = original.schema
        self._parts = [
            self._describe(f"layer-{layer:03}", original, [schema.attention(layer), schema.feed_forward(layer)])
            for layer in range(original.layers)
        ]
        if original.has_head:
            self._parts.append(self._describe("head", original, [schema.final, schema.head]))
        copied = {name: replace(t, file=part.file) for part in self._parts for name, t in part.shard.tensors.items()}
        self.source: Source = ChainMap(copied, original.source)  # type: ignore[arg-type]

    def _describe(self, name: str, original: WeightIndex, specs: Any) -> _Part:
        forms: dict[str, Form] = {}
        originals: Originals = []
        for spec in jax.tree.leaves(specs):
            for stored in original.stored_names(spec):
                tensor = original.source[stored]
                unpacked = spec.role == "projection" and stored == spec.name  # a packed matrix is not rounded twice
                rounding = rounding_for(self.backbone, tensor.shape[1]) if unpacked else None
                originals.append((tensor, rounding))
                if rounding:
                    names = (stored + suffix for suffix in SUFFIXES[rounding.name])
                    forms.update(zip(names, rounding.layouts(*tensor.shape), strict=True))
                else:
                    forms[stored] = (tensor.dtype, tensor.shape)
        stamps = sorted(f"{file.name}:{file.stamp()}" for file in {tensor.file for tensor, _ in originals})
        metadata = {"format": f"kimi-k3-{self.backbone}", "version": str(self._version), "source": " ".join(stamps)}
        path = self.folder / f"{name}.{_digest(' '.join([*stamps, *forms]))}.safetensors"
        shard = Shard(path, forms, metadata)
        file = CheckedFile(path, shard.size, self.folder / "lock", partial(_write, shard, originals))
        return _Part(name, shard, file, originals)

    def build(self, terminal: Terminal) -> None:
        """Write the files that are missing. A second process waits, and then finds the work done."""
        try:
            if self.missing_bytes():
                with exclusive(make_folder(self.folder) / "lock", f"building {self.title}"):
                    self._build_missing(terminal)
        except OSError as error:
            raise K3Error(f"Cannot build {self.title} in {self.folder}: {error.strerror}. {_CURE}") from error
        self._find_checksums(self._parts, terminal)

    def damaged(self, terminal: Terminal) -> list[Path]:
        """Read all that has been built."""
        built = [part for part in self._parts if part.shard.path.exists()]
        self._find_checksums(built, terminal)
        with terminal.counting(f"Checking {self.title}", sum(part.shard.size for part in built)) as advance:

            def is_sound(part: _Part) -> bool:
                sound = part.file.is_sound()
                advance(part.shard.size)
                return sound

            with ThreadPoolExecutor(_threads()) as pool:
                verdicts = list(pool.map(is_sound, built))
        return [part.shard.path for part, sound in zip(built, verdicts, strict=True) if not sound]

    def missing_bytes(self) -> int:
        return sum(part.shard.size for part in self._missing())

    def _missing(self) -> list[_Part]:
        return [part for part in self._parts if not part.shard.is_written()]

    def _build_missing(self, terminal: Terminal) -> None:
        """Remove only older versions of the files to be built. A run of fewer layers must leave the others alone."""
        missing = self._missing()
        for part in (part for part in missing if part.shard.path.exists()):
            logging.warning("%s is damaged, and is being rebuilt.", part.shard.path)
        outdated = [path for part in missing for path in self.folder.glob(f"{part.name}.*")]
        for path in [*outdated, *self.folder.glob(".*.partial")]:
            path.unlink()
        require_space(self.folder, sum(part.shard.size for part in missing), self.title, _CURE)
        total = len(self._parts)
        with terminal.task(f"Building {self.title}", total) as report:
            for done, part in enumerate(missing, total - len(missing)):
                report(done)
                _write(part.shard, part.originals, part.file)

    def _find_checksums(self, parts: list[_Part], terminal: Terminal) -> None:
        """The first release stored none. They are made from the checkpoint, since the copy may be damaged already."""
        lacking = [part for part in parts if not part.file.load_checksums()]
        with terminal.task(f"Making {self.title}'s checksums, once", len(lacking)) as report:
            for done, part in enumerate(lacking):
                report(done)
                deque(_contents(part.shard, part.originals, summer := Summer()), maxlen=0)
                try:
                    part.file.store_checksums(summer.checksums)
                except K3Error as error:
                    logging.log_first_n(logging.WARNING, "%s So checksums are made again by each run.", 1, error)


_CURE = "Set KIMI_K3_HOME to a folder on another drive, or use --backbone original."


def _write(shard: Shard, originals: Originals, file: CheckedFile) -> None:
    """The checksums are stored before the file gets its name, so a kill leaves no file without them."""

    def pieces() -> Iterator[NDArray[Any]]:
        yield from _contents(shard, originals, summer := Summer())
        file.store_checksums(summer.checksums)

    shard.write(pieces())


def _contents(shard: Shard, originals: Originals, summer: Summer) -> Iterator[NDArray[Any]]:
    """All that follows the header. The summer is given the whole file."""
    summer.add(memoryview(shard.header))
    with ThreadPoolExecutor(_threads()) as pool:
        for piece in (piece for original in originals for piece in _convert(pool, *original)):
            summer.add(as_bytes(piece))
            yield piece


def _convert(pool: ThreadPoolExecutor, tensor: Tensor, rounding: Rounding | None) -> Iterator[NDArray[Any]]:
    """A tensor's bytes in the copy, a few rows at a time: as they are, or its codes and then its scales."""

    def convert(rows: Tensor) -> tuple[NDArray[Any], ...]:
        return rounding.quantize(rows.read()) if rounding else (rows.read(),)

    step = max(1, PIECE_WEIGHTS // int(np.prod(tensor.shape[1:])))
    pieces = (tensor.rows(start, start + step) for start in range(0, tensor.shape[0], step))
    scales: list[NDArray[Any]] = []
    for values, *row_scales in map_ahead(pool, convert, pieces, _threads()):
        scales += row_scales
        yield values
    yield from scales


def _threads() -> int:
    """One more than the cores, since each waits for the disk part of the time."""
    return min(MOST_THREADS, usable_cores() + 1)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
