"""Bringing each expert the rows that chose it, from every group on one device, and adding up what comes back."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.kernels.simulated import grid_named
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.machine.backend import ExpertBatch, ExpertWork, Sum
from kimi_k3.offload.paging.cache import by_recency
from kimi_k3.offload.paging.forms import simulated_expert
from kimi_k3.offload.runner.experts.reverse_pieces import ReversePieces


class SimulatedExperts:
    """Wraps a batch, and gives it each expert rounded. One is held at a time, since it is float32.

    This is for a user's function, and for a back end that does not round experts itself.
    """

    def __init__(self, batch: ExpertBatch, works: list[ExpertWork]) -> None:
        self.any_order = batch.any_order
        self._batch = batch
        self._format = works[0].simulated
        self._chosen = set(np.unique(np.concatenate([work.ids[work.weights != 0] for work in works])).tolist())

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        self._batch.put_input(place, z)

    def apply(self, arrived: dict[int, Packed]) -> None:
        for expert in (expert for expert in arrived if expert in self._chosen):
            jax.block_until_ready(self._batch.apply({expert: simulated_expert(arrived[expert], self._format)}))

    def get_sum(self, place: int) -> Sum:
        return self._batch.get_sum(place)


class ExpertBatches:
    """A layer's groups on one device, pooled as their back ends say. A group is known by its place in `works`."""

    def __init__(self, config: Config, works: list[ExpertWork], piece_rows: int) -> None:
        pools: dict[Hashable, list[int]] = {}
        for place, work in enumerate(works):
            pools.setdefault((work.backend, work.backend.pool_of(work, place)), []).append(place)
        self._batches: list[ExpertBatch] = []
        self._places: dict[int, tuple[ExpertBatch, int]] = {}
        for places in pools.values():
            pooled = [works[place] for place in places]
            backend, simulated = pooled[0].backend, pooled[0].simulated
            if pooled[0].is_reverse:
                batch = backend.reverse_batch(config, pooled) or ReversePieces(config, pooled)
            else:
                batch = backend.batch(config, pooled, piece_rows)
            if simulated and not (backend.rounds_experts and grid_named(simulated)):
                batch = SimulatedExperts(batch, pooled)
            self._batches.append(batch)
            self._places |= {place: (batch, within) for within, place in enumerate(places)}
        self.any_order = all(batch.any_order for batch in self._batches)
        self.wanted = _least_recent_first(works, config.moe.experts)
        self._missing = set(self.wanted)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        batch, within = self._places[place]
        batch.put_input(within, z)

    def apply(self, arrived: dict[int, Packed]) -> list[Any]:
        """Apply experts to the rows that chose them. Returns what must be ready before their buffers are reused."""
        self._missing -= arrived.keys()
        return [batch.apply(arrived) for batch in self._batches]

    def sums(self) -> Iterator[Sum]:
        assert not self._missing, "a sum without one of its experts would look like any other"
        return (batch.get_sum(within) for _, (batch, within) in sorted(self._places.items()))


class OneDevice:
    """What `ExpertExchange` does, where a single device has all the rows and all the experts."""

    def __init__(self, config: Config, works: list[ExpertWork], piece_rows: int) -> None:
        self.batches = [ExpertBatches(config, works, piece_rows)]

    def put_inputs(self, inputs: Iterable[Float[Array, "rows latent"]]) -> None:
        for place, z in enumerate(inputs):
            self.batches[0].put_input(place, z)

    def sums(self) -> Iterator[Sum]:
        return self.batches[0].sums()


def _least_recent_first(works: list[ExpertWork], experts: int) -> list[int]:
    latest_first: dict[int, None] = {}
    for work in reversed(works):
        if len(latest_first) < experts:
            chosen = by_recency(np.where(work.weights != 0, work.ids, -1))
            latest_first |= dict.fromkeys(expert for expert in chosen[::-1] if expert >= 0)
    return list(latest_first)[::-1]
