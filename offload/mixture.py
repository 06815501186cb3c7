"""Bringing each expert the rows that chose it, from every tile, and adding up what comes back."""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload import stages
from kimi_k3.offload.batch import Tile
from kimi_k3.offload.cache import by_recency
from kimi_k3.ops import MLPWeights

EXPERT_ROWS = 64  # a prompt's rows meet an expert in tiles of this one shape

Output = tuple[NDArray[np.int32], Float[Array, "rows latent"]]


class Mixture:
    """One layer's routed experts, for tiles of one shape and one type of activation."""

    def __init__(self, config: Config, tiles: list[Tile]) -> None:
        self.config, self.tiles = config, tiles
        self._tile_rows = tiles[0].rows
        self._pool_rows = self._tile_rows << (len(tiles) - 1).bit_length()  # few sizes, so few compilations
        routes = [_routes(tile) for tile in tiles]
        self.wanted = [expert for ids, _ in routes for expert in by_recency(ids)]
        experts = np.concatenate([ids.ravel() for ids, _ in routes])
        rows = [place * self._tile_rows + np.arange(ids.size) // ids.shape[1] for place, (ids, _) in enumerate(routes)]
        order = np.argsort(experts, kind="stable")
        self._rows = np.concatenate(rows).astype(np.int32)[order]
        self._shares = np.concatenate([shares.ravel() for _, shares in routes])[order]
        self._bounds = np.searchsorted(experts[order], np.arange(config.moe.experts + 1))

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if place == 0:
            self._inputs, self._sums = stages.new_pools(z, self._pool_rows)
        else:
            self._inputs = stages.put_rows(self._inputs, z, place * self._tile_rows)

    def apply(self, expert: int, weights: MLPWeights) -> Iterator[Output]:
        """The expert's weighted outputs, each one finished, so that its buffer may be reused afterwards."""
        size, stop = min(self._tile_rows, EXPERT_ROWS), self._bounds[expert + 1]
        for start in range(self._bounds[expert], stop, size):
            rows, shares = np.full(size, self._pool_rows, np.int32), np.zeros(size, self._shares.dtype)
            count = min(size, stop - start)
            rows[:count], shares[:count] = self._rows[start : start + count], self._shares[start : start + count]
            yield rows, stages.expert(self.config, weights, self._inputs, rows, shares).block_until_ready()

    def add(self, output: Output) -> None:
        self._sums = stages.add_rows(self._sums, *output)

    def get_sum(self, place: int) -> Float[Array, "rows latent"]:
        return stages.get_rows(self._sums, place * self._tile_rows, self._tile_rows)


def gather(config: Config, tiles: list[Tile]) -> list[Mixture]:
    groups: dict[object, list[Tile]] = {}
    for tile in tiles:
        groups.setdefault((tile.rows, tile.sequence.dtype), []).append(tile)
    return [Mixture(config, group) for group in groups.values()]


def _routes(tile: Tile) -> tuple[NDArray[np.int32], NDArray[np.floating]]:
    assert tile.routing is not None
    ids, shares = jax.device_get((tile.routing.ids, tile.routing.weights))
    return ids[: len(tile.ids)], shares[: len(tile.ids)]
