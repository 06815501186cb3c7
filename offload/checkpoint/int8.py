"""The int8 copy of a backbone: a safetensors file for each layer, in the user's cache folder.

A file's name holds a digest of the stamps of the shards that it came from. So a changed source finds no
copy, and a copy that is found is whole, since files are written atomically.
"""

import hashlib
import os
from collections import ChainMap, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.kernels.quantize import quantize_int8
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.schema import INT8_SUFFIXES
from kimi_k3.offload.checkpoint.shards import DTYPES, Form, Shard, Source, Tensor
from kimi_k3.offload.disk.files import exclusive, home, make_folder, require_space
from kimi_k3.offload.machine.progress import Terminal

VERSION = 1
PIECE_WEIGHTS = 1 << 21  # about 15 MB a thread, so a build fits in any budget that the model itself fits in
THREADS = min(8, (os.cpu_count() or 1) + 1)


@dataclass(frozen=True)
class _Part:
    name: str
    shard: Shard
    originals: list[tuple[Tensor, bool]]  # and whether each is rounded or copied


def can_round(index: WeightIndex) -> bool:
    """Whether any projection is still unpacked."""
    return any(spec.role == "projection" and spec.name in index.source for spec in index.schema.without_experts())


class Int8Copy:
    """`source` gives the places of all tensors at once, so memory can be planned before `build` is called."""

    def __init__(self, original: WeightIndex, checkpoint: Path) -> None:
        checkpoint = checkpoint.resolve()
        self.folder = home() / f"int8-v{VERSION}" / f"{checkpoint.name[:64]}-{_digest(str(checkpoint))}"
        schema = original.schema
        self._parts = [
            self._describe(f"layer-{layer:03}", original, [schema.attention(layer), schema.feed_forward(layer)])
            for layer in range(original.config.layers)
        ]
        self._parts.append(self._describe("head", original, [schema.final, schema.head]))
        copied = {name: tensor for part in self._parts for name, tensor in part.shard.tensors.items()}
        self.source: Source = ChainMap(copied, original.source)  # type: ignore[arg-type]

    def _describe(self, name: str, original: WeightIndex, specs: Any) -> _Part:
        forms: dict[str, Form] = {}
        originals = []
        for spec in jax.tree.leaves(specs):
            for stored in original.stored_names(spec):
                tensor = original.source[stored]
                rounded = spec.role == "projection" and stored == spec.name  # a packed matrix is smaller as it is
                originals.append((tensor, rounded))
                if rounded:
                    codes, scales = (stored + suffix for suffix in INT8_SUFFIXES)
                    forms |= {codes: (DTYPES["I8"], tensor.shape), scales: (DTYPES["F32"], tensor.shape[:1])}
                else:
                    forms[stored] = (tensor.dtype, tensor.shape)
        stamps = sorted(f"{file.name}:{file.stamp()}" for file in {tensor.file for tensor, _ in originals})
        metadata = {"format": "kimi-k3-int8", "version": str(VERSION), "source": " ".join(stamps)}
        path = self.folder / f"{name}.{_digest(' '.join([*stamps, *forms]))}.safetensors"
        return _Part(name, Shard(path, forms, metadata), originals)

    def build(self, terminal: Terminal) -> None:
        """Write the files that are missing. A second process waits, and then finds the work done."""
        if not self.missing_bytes():
            return
        try:
            with exclusive(make_folder(self.folder) / "lock", "building the int8 copy"):
                self._build_missing(terminal)
        except OSError as error:
            raise K3Error(f"Cannot build the int8 copy in {self.folder}: {error.strerror}. {_CURE}") from error

    def missing_bytes(self) -> int:
        return sum(part.shard.size for part in self._missing())

    def _missing(self) -> list[_Part]:
        return [part for part in self._parts if not part.shard.is_written()]

    def _build_missing(self, terminal: Terminal) -> None:
        """Remove only older versions of the files to be built. A run of fewer layers must leave the others alone."""
        missing = self._missing()
        outdated = [path for part in missing for path in self.folder.glob(f"{part.name}.*.safetensors")]
        for path in [*outdated, *self.folder.glob(".*.partial")]:
            path.unlink()
        require_space(self.folder, sum(part.shard.size for part in missing), "the int8 copy", _CURE)
        total = len(self._parts)
        with ThreadPoolExecutor(THREADS) as pool, terminal.task("Building the int8 copy", total) as report:
            for done, part in enumerate(missing, total - len(missing)):
                report(done)
                part.shard.write(piece for original in part.originals for piece in _convert(pool, *original))


_CURE = "Set KIMI_K3_HOME to a folder on another drive, or use --backbone original."


def _convert(pool: ThreadPoolExecutor, tensor: Tensor, rounded: bool) -> Iterator[NDArray[Any]]:
    """A tensor's bytes in the copy, a few rows at a time: as they are, or its codes and then its scales."""

    def convert(rows: Tensor) -> tuple[NDArray[Any], ...]:
        return quantize_int8(rows.read()) if rounded else (rows.read(),)

    step = max(1, PIECE_WEIGHTS // int(np.prod(tensor.shape[1:])))
    starts = deque(range(0, tensor.shape[0], step))
    running: deque[Future[tuple[NDArray[Any], ...]]] = deque()
    scales: list[NDArray[Any]] = []
    while starts or running:
        while starts and len(running) <= THREADS:
            start = starts.popleft()
            running.append(pool.submit(convert, tensor.rows(start, start + step)))
        values, *row_scales = running.popleft().result()
        scales += row_scales
        yield values
    yield from scales


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
