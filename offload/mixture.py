"""Bringing each expert the rows that chose it, from every tile, and adding up what comes back."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels import with_kernels
from kimi_k3.offload import stages
from kimi_k3.offload.batch import Tile
from kimi_k3.offload.cache import by_recency
from kimi_k3.ops import MLPWeights

EXPERT_ROWS = 64  # a prompt's rows meet an expert in tiles of this one shape

Output = tuple[NDArray[np.int32], Float[Array, "rows latent"]]


class Mixture:
    """One layer's routed experts, for tiles that share a shape, a type of activation and kernels."""

    def __init__(self, config: Config, tiles: list[Tile]) -> None:
        self.config, self.tiles = config, tiles
        self._tile_rows, self._kernels = tiles[0].rows, tiles[0].sequence.form.kernels
        self._pool_rows = self._tile_rows << (len(tiles) - 1).bit_length()  # few sizes, so few compilations
        routes = [_routes(config, tile) for tile in tiles]
        self.wanted = [
            expert for ids, shares in routes for expert in by_recency(np.where(shares != 0, ids, -1)) if expert >= 0
        ]
        experts = np.concatenate([ids.ravel() for ids, _ in routes])
        shares = np.concatenate([shares.ravel() for _, shares in routes])
        rows = [place * self._tile_rows + np.arange(ids.size) // ids.shape[1] for place, (ids, _) in enumerate(routes)]
        live = np.flatnonzero(shares)
        self._order = live[np.argsort(experts[live], kind="stable")]  # of all tiles' choices, by expert
        self._rows, self._shares = np.concatenate(rows).astype(np.int32)[self._order], shares[self._order]
        self._bounds = np.searchsorted(experts[self._order], np.arange(config.moe.experts + 1))
        self._saliency = np.zeros(len(experts), np.float32) if tiles[0].sequence.traced else None
        if self._saliency is not None:
            parts = np.split(self._saliency, np.cumsum([ids.size for ids, _ in routes]))
            for tile, part in zip(tiles, parts, strict=False):
                tile.saliency = part.reshape(len(tile.ids), -1)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if place == 0:
            self._inputs, self._sums = stages.new_pools(z, self._pool_rows)
        else:
            self._inputs = stages.put_rows(self._inputs, z, place * self._tile_rows)

    def apply(self, expert: int, weights: MLPWeights) -> Iterator[Output]:
        """The expert's weighted outputs, each one finished, so that its buffer may be reused afterwards."""
        weights = with_kernels(weights, self._kernels) if weights.gate.kernels != self._kernels else weights
        size, stop = min(self._tile_rows, EXPERT_ROWS), self._bounds[expert + 1]
        for start in range(self._bounds[expert], stop, size):
            rows, shares = np.full(size, self._pool_rows, np.int32), np.zeros(size, self._shares.dtype)
            count = min(size, stop - start)
            rows[:count], shares[:count] = self._rows[start : start + count], self._shares[start : start + count]
            output = stages.expert(self.config, weights, self._inputs, rows, shares).block_until_ready()
            if self._saliency is not None:
                self._saliency[self._order[start : start + count]] = np.linalg.norm(np.asarray(output)[:count], axis=-1)
            yield rows, output

    def add(self, output: Output) -> None:
        self._sums = stages.add_rows(self._sums, *output)

    def get_sum(self, place: int) -> Float[Array, "rows latent"]:
        return stages.get_rows(self._sums, place * self._tile_rows, self._tile_rows)


def gather(config: Config, tiles: list[Tile]) -> list[Mixture]:
    groups: dict[object, list[Tile]] = {}
    for tile in tiles:
        sequence = tile.sequence
        groups.setdefault((tile.rows, sequence.dtype, sequence.form.kernels, sequence.traced), []).append(tile)
    return [Mixture(config, group) for group in groups.values()]


def _routes(config: Config, tile: Tile) -> tuple[NDArray[np.int32], NDArray[np.floating]]:
    assert tile.routing is not None
    ids, shares = jax.device_get((tile.routing.ids, tile.routing.weights))
    ids, shares = ids[: len(tile.ids)], shares[: len(tile.ids)]
    if not 0 <= ids.min() <= ids.max() < config.moe.experts:
        raise K3Error(f"A routing policy chose an expert outside 0 to {config.moe.experts - 1}.")
    if not np.isfinite(shares).all() and np.isfinite(tile.routing.scores.affinity).all():
        raise K3Error("A routing policy gave a weight that is NaN or infinite.")
    return ids, shares
