"""Bringing each expert the rows that chose it, from every group on one device, and adding up what comes back."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.machine.backend import WHOLE, ExpertBatch, ExpertWork, Sum
from kimi_k3.offload.paging.cache import by_recency
from kimi_k3.offload.runner.experts.changed import with_changes
from kimi_k3.offload.runner.experts.pieces import ExpertPieces


class ExpertBatches:
    """A layer's groups on one device, pooled as their back ends say. A group is known by its place in `works`."""

    def __init__(self, config: Config, works: list[ExpertWork], piece_rows: int) -> None:
        pools: dict[Hashable, list[int]] = {}
        for place, work in enumerate(works):
            pools.setdefault((work.backend, work.step, work.backend.pool_of(work, place)), []).append(place)
        self._batches: list[ExpertBatch] = []
        self._places: dict[int, tuple[ExpertBatch, int]] = {}
        for places in pools.values():
            batch = _batch_for(config, [works[place] for place in places], piece_rows)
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
        self.works = works
        self.batches = [ExpertBatches(config, works, piece_rows)]

    def put_inputs(self, inputs: Iterable[Float[Array, "rows latent"]]) -> None:
        for place, z in enumerate(inputs):
            self.batches[0].put_input(place, z)

    def sums(self) -> Iterator[Sum]:
        return self.batches[0].sums()


def _batch_for(config: Config, works: list[ExpertWork], piece_rows: int) -> ExpertBatch:
    """The back end's own, wherever it can do the work."""
    first = works[0]
    if first.step != WHOLE:
        return ExpertPieces(config, works, first.step)
    if first.is_reverse:
        batch = first.backend.reverse_batch(config, works) if first.grid or not first.changes else None
        return batch or ExpertPieces(config, works, WHOLE)
    batch = first.backend.batch(config, works, piece_rows)
    return with_changes(config, batch, works, first.changes) if first.changes else batch


def _least_recent_first(works: list[ExpertWork], experts: int) -> list[int]:
    latest_first: dict[int, None] = {}
    for work in reversed(works):
        if len(latest_first) < experts:
            chosen = by_recency(np.where(work.weights != 0, work.ids, -1))
            latest_first |= dict.fromkeys(expert for expert in chosen[::-1] if expert >= 0)
    return list(latest_first)[::-1]
