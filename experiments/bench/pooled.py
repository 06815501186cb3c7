"""A host that has every expert in memory, for timing what lies beyond the disk."""

import itertools

from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.buffers import allocate
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.paging.experts import Experts, Loaded
from kimi_k3.offload.paging.reader import Urgency

HELD_BYTES = 2_000_000_000  # far more than any processor's cache


def serve_from_memory(runtime: Runtime) -> None:
    runtime.make_room_for(Demand(host_bytes=HELD_BYTES))
    runtime.runner.weights.cache_experts_in(PooledExperts)


class PooledExperts(Experts):
    """A few experts are read once and stand in for all. Every request hits, and on a GPU still crosses the link."""

    @property
    def held_bytes(self) -> Bytes:
        return Bytes()

    def arrange(self, plan: Plan) -> None:
        self.stop()
        index, layers = self._index, list(self._cache)
        if self._slots or not layers:
            return
        self._slots = index.config.moe.experts
        count = min(self._slots, max(1, HELD_BYTES // index.expert_capacity))
        blocks = (index.expert(layers[0], expert) for expert in range(count))
        reads = [self._reader.start(block, allocate(index.expert_capacity), Urgency.DEMAND) for block in blocks]
        held: list[Loaded] = [self._await(read) for read in reads]
        turns = itertools.cycle(held)
        self._cache = {layer: {expert: next(turns) for expert in range(self._slots)} for layer in layers}
