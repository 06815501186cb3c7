"""Wrappers that let a back end's batch apply experts whose weights are changed."""

from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from kimi_k3.changes import Changes, in_floats, rewrites, without_factors
from kimi_k3.config import Config
from kimi_k3.kernels import Dense
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import ExpertBatch, ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.runner.experts.pieces import FACTORS, ExpertPieces
from kimi_k3.ops import MLPWeights
from kimi_k3.weight_changes import ExpertChanges, changed_expert


def with_changes(config: Config, batch: ExpertBatch, works: list[ExpertWork], changes: ExpertChanges) -> ExpertBatch:
    if changes.rewrites and not (changes.grid and works[0].backend.rounds_experts):
        batch = RewrittenExperts(batch, works, changes)
    return AdaptedExperts(config, batch, works, changes) if changes.adapted else batch


class RewrittenExperts:
    """Gives the batch each expert with its new values. One is held at a time, since it is float32."""

    def __init__(self, batch: ExpertBatch, works: list[ExpertWork], changes: ExpertChanges) -> None:
        self.any_order = batch.any_order
        self.put_input = batch.put_input
        self.get_sum = batch.get_sum
        self._batch = batch
        self._changes = changes
        self._chosen = set(np.unique(np.concatenate([work.ids[work.weights != 0] for work in works])).tolist())

    def apply(self, arrived: dict[int, Packed]) -> Any:
        plain: dict[int, Packed] = {}  # those since the last that was rewritten
        for expert in (expert for expert in arrived if expert in self._chosen):
            if not any(map(rewrites, changes := self._changes.of(expert))):
                plain[expert] = arrived[expert]
                continue
            if plain:
                self._batch.apply(plain)
                plain = {}
            jax.block_until_ready(self._batch.apply({expert: _rewritten(arrived[expert], changes)}))
        return self._batch.apply(plain) if plain else None


class AdaptedExperts:
    """Adds what the experts' low-rank factors make of their rows to the batch's sums."""

    any_order = False

    def __init__(self, config: Config, batch: ExpertBatch, works: list[ExpertWork], changes: ExpertChanges) -> None:
        self._batch = batch
        self._factors = ExpertPieces(config, works, FACTORS)
        self._adapted = changes.adapted

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        self._factors.put_input(place, z)
        self._batch.put_input(place, z)

    def apply(self, arrived: dict[int, Packed]) -> Any:
        adapted = {expert: packed for expert, packed in arrived.items() if expert in self._adapted}
        return self._batch.apply(arrived), self._factors.apply(adapted)

    def get_sum(self, place: int) -> Sum:
        plain, added = self._batch.get_sum(place), self._factors.get_sum(place)
        return Sum(
            plain.total + added.total, None if plain.norms is None or added.norms is None else plain.norms + added.norms
        )


def _rewritten(expert: Packed, changes: tuple[Changes, ...]) -> Packed:
    """In float32, without any factors that come last."""
    weights = changed_expert(alone, expert.unpack(), tuple(map(without_factors, changes)))
    shapes = [matrix.shape for matrix in (weights.gate, weights.up, weights.down)]
    floats = np.dtype(np.float32)
    placeholders: list[Any] = [0] * len(shapes)
    layout = jax.tree.structure(MLPWeights(*map(Dense, placeholders))), tuple((shape, floats) for shape in shapes)
    sizes = [floats.itemsize * rows * columns for rows, columns in shapes]
    return Packed(end_to_end(weights), integers(tuple(accumulate(sizes[:-1], initial=0))), layout, expert.kernels)


@compiled()
def end_to_end(weights: MLPWeights) -> UInt8[Array, "bytes"]:
    values = jnp.concatenate([in_floats(matrix).ravel() for matrix in (weights.gate, weights.up, weights.down)])
    return jax.lax.bitcast_convert_type(values, jnp.uint8).ravel()
