"""Bringing each expert the rows that chose it, from every group, and adding up what comes back."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.kernels.names import PLAIN, is_cuda, is_native
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.paging.cache import by_recency
from kimi_k3.offload.paging.forms import simulated_expert
from kimi_k3.offload.runner.experts.in_plain_jax import DecodedToken, PromptChunks
from kimi_k3.offload.runner.experts.on_cpu import GroupedExperts
from kimi_k3.offload.runner.experts.on_gpu import SortedExperts
from kimi_k3.offload.runner.experts.routes import Route, Sum


class SimulatedExperts:
    """Wraps a batch, and gives it each expert rounded. One is held at a time, since it is float32."""

    def __init__(self, batch: "Batch", routes: list[Route]) -> None:
        self._batch, self._format = batch, routes[0].simulated
        self.put_input: Callable[[int, Any], None] = batch.put_input
        self.get_sum: Callable[[int], Sum] = batch.get_sum
        self._chosen = set(np.unique(np.concatenate([route.ids[route.weights != 0] for route in routes])).tolist())

    def apply(self, arrived: dict[int, Packed]) -> None:
        for expert in (expert for expert in arrived if expert in self._chosen):
            jax.block_until_ready(self._batch.apply({expert: simulated_expert(arrived[expert], self._format)}))


Batch = GroupedExperts | DecodedToken | PromptChunks | SortedExperts | SimulatedExperts


class ExpertBatches:
    """A layer's groups on one device, pooled by kind. A group is known by its place in `routes`."""

    def __init__(self, config: Config, routes: list[Route], piece_rows: int) -> None:
        by_kind: dict[object, list[int]] = {}
        for place, route in enumerate(routes):
            by_kind.setdefault(_kind(place, route), []).append(place)
        self._batches: list[Batch] = []
        self._places: dict[int, tuple[Batch, int]] = {}
        for places in by_kind.values():
            batch = _batch(config, own := [routes[place] for place in places], piece_rows)
            self._batches.append(batch := SimulatedExperts(batch, own) if own[0].simulated else batch)
            self._places |= {place: (batch, within) for within, place in enumerate(places)}
        self.any_order = all(route.is_decoding and not is_cuda(route.kernels) for route in routes)
        latest_first: dict[int, None] = {}
        for route in reversed(routes):
            if len(latest_first) < config.moe.experts:
                chosen = by_recency(np.where(route.weights != 0, route.ids, -1))
                latest_first |= dict.fromkeys(expert for expert in chosen[::-1] if expert >= 0)
        self.wanted = list(latest_first)[::-1]  # from the least recent to the most

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        batch, within = self._places[place]
        batch.put_input(within, z)

    def apply(self, arrived: dict[int, Packed]) -> list[Any]:
        """Apply experts to the rows that chose them. Returns what must be ready before their buffers are reused."""
        return [batch.apply(arrived) for batch in self._batches]

    def get_sum(self, place: int) -> Sum:
        batch, within = self._places[place]
        return batch.get_sum(within)

    def sums(self) -> Iterator[Sum]:
        return map(self.get_sum, sorted(self._places))


def _kind(place: int, route: Route) -> object:
    if route.kernels != PLAIN:
        return route.dtype, route.kernels, route.is_decoding, route.simulated
    return place if route.is_decoding else route.kind


def _batch(config: Config, routes: list[Route], piece_rows: int) -> Batch:
    if is_native(routes[0].kernels):
        return GroupedExperts(config, routes)
    if is_cuda(routes[0].kernels):
        return SortedExperts(config, routes)
    return DecodedToken(config, routes[0]) if routes[0].is_decoding else PromptChunks(config, routes, piece_rows)
