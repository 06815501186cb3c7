"""A host that has every expert in memory, for timing what lies beyond the disk."""

import itertools

from kimi_k3.offload.disk.buffers import allocate
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.paging.experts import Experts, Loaded
from kimi_k3.offload.paging.reader import Urgency

HELD_BYTES = 2_000_000_000  # far more than any processor's cache


class PooledExperts(Experts):
    """A few experts are read once and stand for all. Each is a hit here, and still has to cross the link."""

    def arrange(self, plan: Plan) -> None:
        self.stop()
        index, layers = self._index, list(self._cache)
        if self._slots or not layers:
            return
        self._slots = index.config.moe.experts
        count = min(self._slots, max(1, HELD_BYTES // index.expert_capacity))
        reads = [
            self._reader.start(index.expert(layers[0], expert), allocate(index.expert_capacity), Urgency.DEMAND)
            for expert in range(count)
        ]
        held: list[Loaded] = [self._await(read) for read in reads]
        turns = itertools.cycle(held)
        self._cache = {layer: {expert: next(turns) for expert in range(self._slots)} for layer in layers}
