"""A model of any size whose tensors are mapped onto a small pool of random bytes on the disk.

Many tensors share the same bytes, but nothing above the source can tell: caches are keyed by layer and
expert, and reads are uncached. So a token moves what a real one would.
"""

import contextlib
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kimi_k3.config import Config, IndexerConfig, KDAConfig, MLAConfig, MoEConfig
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import noise
from kimi_k3.kernels.quantize import ROUNDINGS, rounding_for
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.disk.buffers import page_ceil
from kimi_k3.offload.disk.files import File, home
from kimi_k3.offload.disk.writing import make_folder, require_space, sync
from kimi_k3.schema import SUFFIXES, Schema
from kimi_k3.tensor_specs import Spec

K3 = Config(
    layers=93,
    width=7168,
    vocabulary=163_840,
    max_positions=1_048_576,
    eps=1e-5,
    block_size=12,
    mixers=("kda", "kda", "kda", "mla") * 23 + ("mla",),
    moe_layers=tuple(range(1, 93)),
    dense_inner_size=33_792,
    situ_caps=(4.0, 25.0),
    kda=KDAConfig(heads=96, head_size=128, taps=4, decay_floor=-5.0, full_rank_gate=True),
    mla=MLAConfig(
        heads=96, query_rank=1536, latent_size=512, key_size=128, shared_key_size=64, value_size=128, gated=True
    ),
    moe=MoEConfig(
        experts=896,
        top_k=16,
        latent_size=3584,
        latent_norm=True,
        inner_size=3072,
        shared_experts=2,
        softmax=False,
        renormalize=True,
        scaling=1.0,
        groups=1,
        top_groups=1,
    ),
    eos_ids=(163_586,),
)
K31 = replace(
    K3,
    mixers=tuple("dsa" if mixer == "mla" else mixer for mixer in K3.mixers),
    indexer=IndexerConfig(heads=32, head_size=128, top_k=2048, eps=1e-5),
)
EXPERT_POOL_BYTES = 5_000_000_000
BACKBONE_POOL_BYTES = 4_500_000_000  # for each kind of value
MISALIGNMENT = 304  # as in most of the release's shards

Piece = tuple[str, noise.Kind, tuple[int, ...]]  # a tensor's name, its kind of values and its shape
PACKED_KINDS: dict[str, tuple[noise.Kind, noise.Kind]] = {
    "int8": ("int8", "row_scales"),
    "mxfp4": ("codes", "group_scales"),
}


def first_layers(config: Config, layers: int | None) -> Config:
    if layers is None:
        return config
    if not 1 <= layers <= config.layers:
        raise K3Error(f"layers must be from 1 to {config.layers}, not {layers}.")
    return config.shortened(layers)


# The first five layers at full width, with few enough experts and tokens to fit in 11 GB.
SLICE = replace(first_layers(K3, 5), vocabulary=16_384, moe=replace(K3.moe, experts=96), eos_ids=())


class Pool:
    """`source` is complete at once, so that memory can be planned; its bytes are there inside `filled`."""

    def __init__(self, config: Config, backbone: str) -> None:
        self.file, self._config = File(Path()), config
        self.source: dict[str, Tensor] = {}
        self._contents: list[tuple[noise.Kind, int]] = []  # the file, as runs of one kind with their bytes
        self._size = 0
        self._append("codes", MISALIGNMENT)
        self._place_experts(Schema(config))
        self._experts = dict(self.source)
        self.source |= self._place_backbone(backbone)

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(home(), self._config, self.source, None, frozenset(), synthetic=True)

    def add_backbone(self, backbone: str) -> Checkpoint:
        """The same experts with another form of the backbone. Call this before `filled`."""
        return replace(self.checkpoint, tensors=self._experts | self._place_backbone(backbone))

    def _append(self, kind: noise.Kind, size: int) -> int:
        self._contents.append((kind, size))
        self._size += size
        return self._size - size

    def _place_backbone(self, backbone: str) -> dict[str, Tensor]:
        by_kind: dict[noise.Kind, list[Piece]] = defaultdict(list)
        for spec in Schema(self._config).without_experts():
            for piece in pieces_of(spec, backbone):
                by_kind[piece[1]].append(piece)
        tensors: dict[str, Tensor] = {}
        for kind, pieces in by_kind.items():
            # The embedding fills a region of its own size, in which the routers find room too.
            small = kind == "bf16" and backbone in ROUNDINGS
            tensors |= self._place_region(kind, pieces, 0 if small else BACKBONE_POOL_BYTES)
        return tensors

    def _place_region(self, kind: noise.Kind, pieces: list[Piece], limit: int) -> dict[str, Tensor]:
        """Lay tensors end to end, starting over when the region is full."""
        dtype = noise.DTYPES[kind]
        sizes = [math.prod(shape) * dtype.itemsize for _, _, shape in pieces]
        region = page_ceil(max(*sizes, min(sum(sizes), limit)))
        start, used = self._append(kind, region), 0
        tensors = {}
        for (name, _, shape), size in zip(pieces, sizes, strict=True):
            used = used if used + size <= region else 0
            tensors[name] = Tensor(self.file, start + used, dtype, shape)
            used += size
        return tensors

    def _place_experts(self, schema: Schema) -> None:
        """Each expert is one range, as in the release."""
        config, first = schema.config, self._size
        pooled: list[list[Tensor]] = []
        for number, (layer, expert) in enumerate((n, e) for n in config.moe_layers for e in range(config.moe.experts)):
            weights: Any = schema.expert(layer, expert)
            pieces = [
                piece for spec in (weights.gate, weights.down, weights.up) for piece in pieces_of(spec, "original")
            ]
            if self._size - first < EXPERT_POOL_BYTES:
                placed = [(self._append(kind, math.prod(n)), noise.DTYPES[kind], n) for _, kind, n in pieces]
                pooled.append([Tensor(self.file, *place) for place in placed])
            self.source.update(zip((name for name, _, _ in pieces), pooled[number % len(pooled)], strict=True))

    @contextlib.contextmanager
    def filled(self, folder: Path) -> Iterator[None]:
        """Write the pool. It has no name in `folder`, so not even a kill can leave it behind."""
        cure = "Set KIMI_K3_HOME to a folder on the drive that you want to measure."
        require_space(make_folder(folder), self._size, "the benchmark's pool", cure)
        with contextlib.ExitStack() as stack:
            try:
                pool = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
                self._write(pool)
            except OSError as error:
                raise K3Error(f"Cannot write the benchmark's pool in {folder}: {error.strerror}. {cure}") from error
            stack.callback(pool.truncate, 0)  # the reader's descriptor may outlive this one
            self.file.path = Path(f"/dev/fd/{pool.fileno()}")
            yield

    def _write(self, pool: BinaryIO) -> None:
        rng = np.random.default_rng(0)
        samples = {kind: noise.sample(kind) for kind in {kind for kind, _ in self._contents}}
        for kind, left in self._contents:
            while left:
                left -= pool.write(samples[kind][rng.integers(noise.SAMPLE // 2) :].view(np.uint8)[:left].data)
        sync(pool.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(pool.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def pieces_of(spec: Spec, backbone: str) -> list[Piece]:
    name, shape = spec.name, spec.shape
    if spec.role == "expert" or (spec.role == "projection" and backbone in ROUNDINGS):
        rounding = rounding_for("mxfp4" if spec.role == "expert" else backbone, shape[1])
        parts = zip(SUFFIXES[rounding.name], PACKED_KINDS[rounding.name], rounding.layouts(*shape), strict=True)
        return [(name + suffix, kind, packed) for suffix, kind, (_, packed) in parts]
    if spec.role == "gain":
        return [(name, "ones_f32" if spec.float32 else "ones_bf16", shape)]
    if name.endswith("correction_bias"):
        return [(name, "bias", shape)]
    return [(name, "f32" if spec.float32 else "bf16", shape)]
