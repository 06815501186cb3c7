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
    weights: NDArray[np.floating]  # likewise; an expert with a weight of 0 is not applied
    rows: int  # with the padding
    dtype: str
    kernels: str
    with_norms: bool  # whether the norm of each expert's weighted output is wanted
    on_device: Float[Array, "rows k"] | None = None  # the weights, if they are there already


class Sum(NamedTuple):
    total: Float[Array, "rows latent"]
    norms: NDArray[np.float32] | None  # [tokens, k], of each term, if they are wanted


class ExpertBatches:
    """A layer's chunks on one device, stacked by kind. A chunk is known by its place in `routes`."""

    def __init__(self, config: Config, routes: list[Route], piece_rows: int, per_call: int) -> None:
        by_kind: dict[object, list[int]] = {}
        for place, route in enumerate(routes):
            by_kind.setdefault(place if route.rows == 1 else route[2:-1], []).append(place)
        self._kernels: dict[_DecodedToken | _PromptChunks, str] = {}
        self._places: dict[int, tuple[_DecodedToken | _PromptChunks, int]] = {}
        for places in by_kind.values():
            own = [routes[place] for place in places]
            decoded = own[0].rows == 1
            batch = _DecodedToken(config, own[0], per_call) if decoded else _PromptChunks(config, own, piece_rows)
            self._kernels[batch] = own[0].kernels
            self._places |= {place: (batch, within) for within, place in enumerate(places)}
        self.any_order = all(route.rows == 1 for route in routes)
        latest_first: dict[int, None] = {}
        for route in reversed(routes):
            if len(latest_first) < config.moe.experts:
                chosen = by_recency(np.where(route.weights != 0, route.ids, -1))
                latest_first |= dict.fromkeys(expert for expert in chosen[::-1] if expert >= 0)
        self.wanted = list(latest_first)[::-1]  # from the least recent to the most

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        batch, within = self._places[place]
        batch.put_input(within, z)

    def apply(self, expert: int, packed: Packed) -> list[Any]:
        """Apply an expert to the rows that chose it. Returns what must be ready before its buffer is reused."""
        return [
            batch.apply(expert, packed if packed.kernels == kernels else replace(packed, kernels=kernels))
            for batch, kernels in self._kernels.items()
        ]

    def sums(self) -> Iterator[Sum]:
        return (batch.get_sum(within) for _, (batch, within) in sorted(self._places.items()))


class _DecodedToken:
    """One decoded token. Its experts may come in any order, since they are added in the order of its route."""

    def __init__(self, config: Config, route: Route, per_call: int) -> None:
        """Experts are held until there are `per_call` of them, and then applied in one call."""
        self._config, self._route, self._per_call = config, route, per_call
        self._chosen = set(route.ids[route.weights != 0].tolist())
        self._held: dict[int, Packed] = {}
        self._outputs: dict[int, Float[Array, "1 latent"]] = {}

    def put_input(self, place: int, z: Float[Array, "1 latent"]) -> None:
        self._z = z

    def apply(self, expert: int, packed: Packed) -> Any:
        if expert in self._chosen:
            self._held[expert] = packed
            if len(self._held) == min(self._per_call, len(self._chosen) - len(self._outputs)):
                outputs = stages.experts(self._config, list(self._held.values()), self._z)
                self._outputs.update(zip(self._held, outputs, strict=True))
                self._held = {}
        return self._outputs.get(expert)

    def get_sum(self, place: int) -> Sum:
        route, unused = self._route, next(iter(self._outputs.values()), self._z)  # its weight is zero
        outputs = [self._outputs.get(expert, unused) for expert in route.ids[0].tolist()]
        total, norms = stages.weighted_sum(outputs, route.weights if route.on_device is None else route.on_device)
        return Sum(total, np.asarray(norms) if route.with_norms else None)


class _PromptChunks:
    """Chunks that share a shape, a type of activation and kernels. Their experts must come in ascending order.

    An expert meets its rows in pieces of one shape. All pieces are laid out in a table at the start.
    """

    def __init__(self, config: Config, routes: list[Route], piece_rows: int) -> None:
        self._config, self._routes, self._chunk_rows = config, routes, routes[0].rows
        self._pool_rows = self._chunk_rows << (len(routes) - 1).bit_length()  # few sizes, so few compilations
        experts = np.concatenate([route.ids.ravel() for route in routes])
        weights = np.concatenate([route.weights.ravel() for route in routes])
        rows = [n * self._chunk_rows + np.arange(r.ids.size) // r.ids.shape[1] for n, r in enumerate(routes)]
        live = np.flatnonzero(weights)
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
        table = stages.Pieces(np.full(shape, self._pool_rows, np.int32), np.zeros(shape, weights.dtype))
        table.rows.reshape(-1)[self._cells[order]] = np.concatenate(rows)[order]
        table.weights.reshape(-1)[self._cells[order]] = weights[order]
        self._table = jax.device_put(table)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if place == 0:
            self._inputs, self._sums = stages.new_pools(z, self._table, self._pool_rows, self._routes[0].with_norms)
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
