"""Bringing each expert the rows that chose it, from every tile, and adding up what comes back.

Nothing is sent to the device for a single expert: on a card it would queue behind the experts' own copies.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload import stages
from kimi_k3.offload.batch import Tile
from kimi_k3.offload.blocks import Packed
from kimi_k3.offload.buffers import integers
from kimi_k3.offload.cache import by_recency

Route = tuple[NDArray[np.int32], NDArray[np.floating]]  # a tile's ids and shares, both [tokens, k]


class TokenMixture:
    """One decoded token. Its experts may come in any order, since they are added in the order of its route."""

    def __init__(self, config: Config, tile: Tile, route: Route, group: int) -> None:
        """Experts are held until there are `group` of them, and then applied in one call."""
        self.config, self.tiles, self._group = config, [tile], group
        self._held: dict[int, Packed] = {}
        self._ids, self._chosen = route[0][0].tolist(), set(route[0][route[1] != 0].tolist())
        self._outputs: dict[int, Float[Array, "1 latent"]] = {}

    def put_input(self, place: int, z: Float[Array, "1 latent"]) -> None:
        self._z = z

    def apply(self, expert: int, weights: Packed) -> Any:
        """Returns what has to be ready before the expert's buffer is reused."""
        if expert in self._chosen:
            self._held[expert] = _for(self.tiles[0], weights)
            if len(self._held) == min(self._group, len(self._chosen) - len(self._outputs)):
                outputs = stages.experts(self.config, list(self._held.values()), self._z)
                self._outputs.update(zip(self._held, outputs, strict=True))
                self._held = {}
        return self._outputs.get(expert)

    def get_sum(self, place: int) -> Float[Array, "1 latent"]:
        [tile], unused = self.tiles, next(iter(self._outputs.values()), self._z)  # its share is zero
        assert tile.routing is not None
        total, norms = stages.blend([self._outputs.get(expert, unused) for expert in self._ids], tile.routing.weights)
        if tile.sequence.traced:
            tile.saliency = np.asarray(norms)
        return total


class PromptMixture:
    """Tiles that share a type of activation and kernels. Their experts must come in ascending order.

    An expert meets its rows in pieces of one shape. All pieces are laid out in a table at the start.
    """

    def __init__(self, config: Config, tiles: list[Tile], routes: list[Route], piece_rows: int) -> None:
        self.config, self.tiles, self._tile_rows = config, tiles, tiles[0].rows
        self._pool_rows = self._tile_rows << (len(tiles) - 1).bit_length()  # few sizes, so few compilations
        experts, shares = (np.concatenate([route[part].ravel() for route in routes]) for part in (0, 1))
        rows = [place * self._tile_rows + np.arange(ids.size) // ids.shape[1] for place, (ids, _) in enumerate(routes)]
        live = np.flatnonzero(shares)
        order = live[np.argsort(experts[live].astype(np.min_scalar_type(config.moe.experts)), kind="stable")]
        counts = np.bincount(experts[live], minlength=config.moe.experts)
        self._pieces = -(-counts // piece_rows)
        padding = self._pieces * piece_rows - counts
        # Where each choice of each token lies in the table. The last cell, never used, stands for those not live.
        self._cells = np.full(len(experts), -1)
        self._cells[order] = np.arange(len(order)) + np.repeat(np.cumsum(padding) - padding, counts)
        self._starts = np.cumsum([0, *(ids.size for ids, _ in routes)])

        most_pieces = self._pool_rows * max(ids.shape[1] for ids, _ in routes) // piece_rows + config.moe.experts + 1
        shape = (most_pieces, piece_rows)
        table = stages.Pieces(np.full(shape, self._pool_rows, np.int32), np.zeros(shape, shares.dtype))
        table.rows.reshape(-1)[self._cells[order]] = np.concatenate(rows)[order]
        table.shares.reshape(-1)[self._cells[order]] = shares[order]
        self._table = jax.device_put(table)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if place == 0:
            self._inputs, self._sums = stages.new_pools(z, self._table, self._pool_rows, self.tiles[0].sequence.traced)
        else:
            self._inputs = stages.put_rows(self._inputs, z, integers(place * self._tile_rows))

    def apply(self, expert: int, weights: Packed) -> Any:
        """Returns what has to be ready before the expert's buffer is reused."""
        weights = _for(self.tiles[0], weights)
        for _ in range(self._pieces[expert]):
            self._sums = stages.add_piece(self.config, weights, self._inputs, self._table, self._sums)
        return self._sums.done

    def get_sum(self, place: int) -> Float[Array, "rows latent"]:
        if self._sums.norms is not None:
            tile, cells = self.tiles[place], self._cells[self._starts[place] : self._starts[place + 1]]
            tile.saliency = np.asarray(self._sums.norms).reshape(-1)[cells].reshape(len(tile.ids), -1)
        return stages.get_rows(self._sums.totals, integers(place * self._tile_rows), self._tile_rows)


Mixture = TokenMixture | PromptMixture


def gather(config: Config, tiles: list[Tile], piece_rows: int, group: int) -> tuple[list[Mixture], list[int]]:
    """The mixtures of a layer, and the experts that they want, from the least recent to the most."""
    routes = dict(zip(tiles, _read_routes(config, tiles), strict=True))
    mixtures: list[Mixture] = [TokenMixture(config, tile, routes[tile], group) for tile in tiles if tile.feed.decoding]
    groups: dict[object, list[Tile]] = {}
    for tile in tiles:
        if not tile.feed.decoding:
            groups.setdefault((tile.sequence.dtype, tile.sequence.form.kernels, tile.sequence.traced), []).append(tile)
    mixtures += [PromptMixture(config, own, [routes[tile] for tile in own], piece_rows) for own in groups.values()]
    latest_first: dict[int, None] = {}
    for ids, shares in reversed(routes.values()):
        if len(latest_first) < config.moe.experts:
            latest_first |= dict.fromkeys(e for e in by_recency(np.where(shares != 0, ids, -1))[::-1] if e >= 0)
    return mixtures, list(latest_first)[::-1]


def _for(tile: Tile, weights: Packed) -> Packed:
    kernels = tile.sequence.form.kernels
    return weights if weights.kernels == kernels else replace(weights, kernels=kernels)


def _read_routes(config: Config, tiles: list[Tile]) -> list[Route]:
    """All in one wait for the device."""
    routings = [tile.routing for tile in tiles if tile.routing is not None]
    routes = []
    for tile, routing, read in zip(
        tiles, routings, jax.device_get([(r.ids, r.weights) for r in routings]), strict=True
    ):
        ids, shares = (values[: len(tile.ids)] for values in read)
        if not 0 <= ids.min() <= ids.max() < config.moe.experts:
            raise K3Error(f"A routing policy chose an expert outside 0 to {config.moe.experts - 1}.")
        if not np.isfinite(shares).all() and np.isfinite(routing.scores.affinity).all():
            raise K3Error("A routing policy gave a weight that is NaN or infinite.")
        routes.append((ids, shares))
    return routes
