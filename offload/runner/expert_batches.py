"""Bringing each expert the rows that chose it, from every chunk, and adding up what comes back.

Nothing is sent to the device for a single expert: on a GPU it would queue behind the experts' own copies.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.cache import by_recency
from kimi_k3.offload.runner import stages


class Route(NamedTuple):
    """All that the experts need to know of a chunk."""

    ids: NDArray[np.int32]  # [tokens, k]
    shares: NDArray[np.floating]  # likewise; an expert with a share of 0 is not applied
    rows: int  # with the padding
    dtype: str
    kernels: str
    traced: bool
    on_device: Float[Array, "rows k"] | None = None  # the shares, if they are there already


class Sum(NamedTuple):
    total: Float[Array, "rows latent"]
    norms: NDArray[np.float32] | None  # [tokens, k], of each term, for a trace


class Mixtures:
    """A layer's chunks, on one device. Chunks are named by their place in `routes`."""

    def __init__(self, config: Config, routes: list[Route], piece_rows: int, group: int) -> None:
        groups: dict[object, list[int]] = {}
        for place, route in enumerate(routes):
            groups.setdefault(place if route.rows == 1 else route[2:-1], []).append(place)
        self._kernels: dict[_Token | _Prompts, str] = {}
        self._places: dict[int, tuple[_Token | _Prompts, int]] = {}
        for places in groups.values():
            own = [routes[place] for place in places]
            mixture = _Token(config, own[0], group) if own[0].rows == 1 else _Prompts(config, own, piece_rows)
            self._kernels[mixture] = own[0].kernels
            self._places |= {place: (mixture, within) for within, place in enumerate(places)}
        self.any_order = all(route.rows == 1 for route in routes)
        latest_first: dict[int, None] = {}
        for route in reversed(routes):
            if len(latest_first) < config.moe.experts:
                chosen = by_recency(np.where(route.shares != 0, route.ids, -1))
                latest_first |= dict.fromkeys(expert for expert in chosen[::-1] if expert >= 0)
        self.wanted = list(latest_first)[::-1]  # from the least recent to the most

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        mixture, within = self._places[place]
        mixture.put_input(within, z)

    def apply(self, expert: int, packed: Packed) -> list[Any]:
        """Returns what has to be ready before the expert's buffer is reused."""
        return [
            mixture.apply(expert, packed if packed.kernels == kernels else replace(packed, kernels=kernels))
            for mixture, kernels in self._kernels.items()
        ]

    def sums(self) -> Iterator[Sum]:
        return (mixture.get_sum(within) for _, (mixture, within) in sorted(self._places.items()))


class _Token:
    """One decoded token. Its experts may come in any order, since they are added in the order of its route."""

    def __init__(self, config: Config, route: Route, group: int) -> None:
        """Experts are held until there are `group` of them, and then applied in one call."""
        self._config, self._route, self._group = config, route, group
        self._chosen = set(route.ids[route.shares != 0].tolist())
        self._held: dict[int, Packed] = {}
        self._outputs: dict[int, Float[Array, "1 latent"]] = {}

    def put_input(self, place: int, z: Float[Array, "1 latent"]) -> None:
        self._z = z

    def apply(self, expert: int, packed: Packed) -> Any:
        if expert in self._chosen:
            self._held[expert] = packed
            if len(self._held) == min(self._group, len(self._chosen) - len(self._outputs)):
                outputs = stages.experts(self._config, list(self._held.values()), self._z)
                self._outputs.update(zip(self._held, outputs, strict=True))
                self._held = {}
        return self._outputs.get(expert)

    def get_sum(self, place: int) -> Sum:
        route, unused = self._route, next(iter(self._outputs.values()), self._z)  # its share is zero
        outputs = [self._outputs.get(expert, unused) for expert in route.ids[0].tolist()]
        total, norms = stages.blend(outputs, route.shares if route.on_device is None else route.on_device)
        return Sum(total, np.asarray(norms) if route.traced else None)


class _Prompts:
    """Chunks that share a shape, a type of activation and kernels. Their experts must come in ascending order.

    An expert meets its rows in pieces of one shape. All pieces are laid out in a table at the start.
    """

    def __init__(self, config: Config, routes: list[Route], piece_rows: int) -> None:
        self._config, self._routes, self._chunk_rows = config, routes, routes[0].rows
        self._pool_rows = self._chunk_rows << (len(routes) - 1).bit_length()  # few sizes, so few compilations
        experts = np.concatenate([route.ids.ravel() for route in routes])
        shares = np.concatenate([route.shares.ravel() for route in routes])
        rows = [n * self._chunk_rows + np.arange(r.ids.size) // r.ids.shape[1] for n, r in enumerate(routes)]
        live = np.flatnonzero(shares)
        order = live[np.argsort(experts[live].astype(np.min_scalar_type(config.moe.experts)), kind="stable")]
        counts = np.bincount(experts[live], minlength=config.moe.experts)
        self._pieces = -(-counts // piece_rows)
        padding = self._pieces * piece_rows - counts
        # Where each choice of each token lies in the table. The last cell, never used, stands for those not live.
        self._cells = np.full(len(experts), -1)
        self._cells[order] = np.arange(len(order)) + np.repeat(np.cumsum(padding) - padding, counts)
        self._starts = np.cumsum([0, *(route.ids.size for route in routes)])

        most_k = max(route.ids.shape[1] for route in routes)
        shape = (self._pool_rows * most_k // piece_rows + config.moe.experts + 1, piece_rows)
        table = stages.Pieces(np.full(shape, self._pool_rows, np.int32), np.zeros(shape, shares.dtype))
        table.rows.reshape(-1)[self._cells[order]] = np.concatenate(rows)[order]
        table.shares.reshape(-1)[self._cells[order]] = shares[order]
        self._table = jax.device_put(table)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if place == 0:
            self._inputs, self._sums = stages.new_pools(z, self._table, self._pool_rows, self._routes[0].traced)
        else:
            self._inputs = stages.put_rows(self._inputs, z, integers(place * self._chunk_rows))

    def apply(self, expert: int, packed: Packed) -> Any:
        for _ in range(self._pieces[expert]):
            self._sums = stages.add_piece(self._config, packed, self._inputs, self._table, self._sums)
        return self._sums.done

    def get_sum(self, place: int) -> Sum:
        norms = None
        if self._sums.norms is not None:
            cells = self._cells[self._starts[place] : self._starts[place + 1]]
            norms = np.asarray(self._sums.norms).reshape(-1)[cells].reshape(self._routes[place].ids.shape)
        return Sum(stages.get_rows(self._sums.totals, integers(place * self._chunk_rows), self._chunk_rows), norms)
