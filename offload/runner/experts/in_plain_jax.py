"""Applying routed experts one at a time, in programs of a fixed shape: the way of plain JAX."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.experts.routes import Route, Sum, sorted_choices


class DecodedToken:
    """One decoded token. Its experts may come in any order, since they are added in the order of its route."""

    def __init__(self, config: Config, route: Route) -> None:
        self._config, self._route = config, route
        self._chosen = set(route.ids[route.weights != 0].tolist())
        self._outputs: dict[int, Float[Array, "1 latent"]] = {}

    def put_input(self, place: int, z: Float[Array, "1 latent"]) -> None:
        self._z = z

    def apply(self, arrived: dict[int, Packed]) -> Any:
        for expert in (expert for expert in arrived if expert in self._chosen):
            self._outputs[expert] = stages.expert(self._config, _on(self._route.kernels, arrived[expert]), self._z)
        return [self._outputs.get(expert) for expert in arrived]

    def get_sum(self, place: int) -> Sum:
        route, unused = self._route, next(iter(self._outputs.values()), self._z)  # its weight is zero
        outputs = [self._outputs.get(expert, unused) for expert in route.ids[0].tolist()]
        total, norms = stages.weighted_sum(outputs, route.weights)
        return Sum(total, np.asarray(norms) if route.with_norms else None)


class PromptChunks:
    """Chunks that share a shape, a type of activation and kernels. Their experts must come in ascending order.

    An expert meets its rows in pieces of one shape. All pieces are laid out in a table at the start.
    """

    def __init__(self, config: Config, routes: list[Route], piece_rows: int) -> None:
        self._config, self._routes, self._chunk_rows = config, routes, routes[0].rows
        self._pool_rows = self._chunk_rows << (len(routes) - 1).bit_length()  # few sizes, so few compilations
        weights = np.concatenate([route.weights.ravel() for route in routes])
        rows = [n * self._chunk_rows + np.arange(r.ids.size) // r.ids.shape[1] for n, r in enumerate(routes)]
        order, counts = sorted_choices(routes, config.moe.experts)
        self._pieces = -(-counts // piece_rows)
        padding = self._pieces * piece_rows - counts
        # Where each choice of each token lies in the table. The last cell, never used, stands for those not live.
        self._cells = np.full(len(weights), -1)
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

    def apply(self, arrived: dict[int, Packed]) -> Any:
        for expert in arrived:
            packed = _on(self._routes[0].kernels, arrived[expert])
            for _ in range(self._pieces[expert]):
                self._sums = stages.add_piece(self._config, packed, self._inputs, self._table, self._sums)
        return self._sums.done

    def get_sum(self, place: int) -> Sum:
        norms = None
        if self._sums.norms is not None:
            cells = self._cells[self._starts[place] : self._starts[place + 1]]
            norms = np.asarray(self._sums.norms).reshape(-1)[cells].reshape(self._routes[place].ids.shape)
        return Sum(stages.get_rows(self._sums.totals, integers(place * self._chunk_rows), self._chunk_rows), norms)


def _on(kernels: str, packed: Packed) -> Packed:
    return packed if packed.kernels == kernels else replace(packed, kernels=kernels)
