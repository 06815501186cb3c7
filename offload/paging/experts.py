"""The routed experts: cached for each layer, read on demand, or prefetched."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, takewhile
from typing import Any, NamedTuple

from kimi_k3.offload.checkpoint.blocks import Bind
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import Buffer, allocate
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import EXPERT_BUFFERS, Plan
from kimi_k3.offload.paging.cache import retain
from kimi_k3.offload.paging.reader import Read, Reader, Urgency
from kimi_k3.offload.paging.traffic import Traffic

DEMAND_BUFFERS = EXPERT_BUFFERS // 2  # that prefetches leave, so that they can never starve a demand
MAX_LEASED = EXPERT_BUFFERS // 2  # so that the disk has buffers to fill while these are in use

Key = tuple[int, int]  # layer, expert


class Loaded(NamedTuple):
    weights: Any
    buffer: Buffer


class Experts:
    def __init__(self, index: WeightIndex, reader: Reader, traffic: Traffic, bind: Bind) -> None:
        self._index, self._reader, self._traffic, self._bind = index, reader, traffic, bind
        self._slots = 0
        self.buffers = EXPERT_BUFFERS  # for reads that are under way, have arrived, or are leased
        self._cache: dict[int, dict[int, Loaded]] = {layer: {} for layer in index.moe_layers}
        self._recency: list[int] = []  # what the current layer will keep
        self._left: list[int] = []  # what it has yet to take, ascending
        self._any_order = self._was_full = False
        self._free: list[Buffer] = []
        self._waiting: deque[tuple[Key, Urgency]] = deque()  # for a buffer
        self._reads: dict[Key, Read] = {}
        self._wasted: list[Read] = []  # useless prefetches whose buffers are still being written

    def arrange(self, plan: Plan) -> None:
        self.stop()
        self._slots = plan.cache_slots
        self.buffers = EXPERT_BUFFERS + plan.early_copies
        for layer, cached in self._cache.items():
            self._cache[layer] = {expert: cached[expert] for expert in retain(list(cached), [], self._slots)}
        del self._free[self.buffers :]

    @property
    def held_bytes(self) -> Bytes:
        return Bytes(sum(map(len, self._cache.values())) * self._index.expert_capacity)

    def preload(self, layer: int, best: Sequence[int]) -> None:
        """Fill the cache's free slots with those of `best` that are on the disk. They are the first to be evicted."""
        cached, capacity = self._cache[layer], self._index.expert_capacity
        blocks = ((expert, self._index.expert(layer, expert)) for expert in best if expert not in cached)
        chosen = islice(((expert, block) for expert, block in blocks if block.on_disk()), self._slots - len(cached))
        reads = {expert: self._reader.start(block, allocate(capacity), Urgency.DEMAND) for expert, block in chosen}
        self._cache[layer] = {expert: self._await(reads[expert]) for expert in reversed(reads)} | cached

    def request(self, layer: int, wanted: Sequence[int], any_order: bool, urgency: Urgency = Urgency.DEMAND) -> None:
        """Start reading those of `wanted`, given from the least recent to the most, that are not cached."""
        cached, needed = self._cache[layer], set(wanted)
        self._left, self._any_order = sorted(needed), any_order
        self._was_full = self.is_full(layer)  # then nothing comes or goes, so the order need not be kept
        self._recency = [] if self._was_full else retain(list(cached), wanted, self._slots)
        for expert in () if self._was_full else cached.keys() - self._recency:
            self._free.append(cached.pop(expert).buffer)
        self._settle_prefetches({(layer, expert) for expert in needed})
        missed = sorted(expert for expert in needed if expert not in cached and (layer, expert) not in self._reads)
        self._traffic.expert_hits += sum(expert in cached for expert in needed)
        self._traffic.expert_demand_reads += len(missed)
        self._waiting = deque(((layer, expert), urgency) for expert in missed)
        self._start_reads()

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Read experts that the next layer is likely to want, when the disk has nothing better to do."""
        missing = [expert for expert in likely if expert not in self._cache[layer]]
        most = max(0, self.buffers - DEMAND_BUFFERS)
        self._waiting.extend(((layer, expert), Urgency.PREFETCH) for expert in missing[:most])
        self._start_reads()

    def ready(self, layer: int) -> Iterator[int]:
        """The experts that `take` can give next without waiting for the disk."""
        keep = filter if self._any_order else takewhile
        return keep(partial(self._is_ready, layer), self._left)

    def cached(self, layer: int, expert: int) -> Any:
        loaded = self._cache[layer].get(expert)
        return loaded and loaded.weights

    def take(self, layer: int, most: int | None = None, lag: int = 0) -> Iterator[dict[int, Any]]:
        """Lease the requested experts, all that have arrived at a time: ascending, unless any order will do.

        While it `is_reading`, every computation on them must have finished before the next are asked for. The
        latest `lag` are excepted, until the last has been given.
        """
        cached, kept = self._cache[layer], set(self._recency)
        leased = deque[tuple[int, Loaded | None]]()
        while self._left:
            taken, loaded = dict[int, Any](), dict[int, Loaded]()
            for expert in list(islice(self.ready(layer), most)) or self._left[:1]:
                if expert not in cached:
                    if len(loaded) == MAX_LEASED:
                        break
                    loaded[expert] = self._await(self._reads[layer, expert])
                taken[expert] = (cached.get(expert) or loaded[expert]).weights
            self._left = [expert for expert in self._left if expert not in taken]
            cached |= {expert: own for expert, own in loaded.items() if expert in kept}
            yield taken
            leased.extend((expert, loaded.get(expert)) for expert in taken)
            while len(leased) > (lag if self._left else 0):
                expert, own = leased.popleft()
                if own:
                    del self._reads[layer, expert]
                if own and expert not in kept:
                    self._free.append(own.buffer)
            self._start_reads()
        if not self._was_full:
            self._cache[layer] = {expert: cached[expert] for expert in self._recency}

    @property
    def has_more(self) -> bool:
        """Whether `take` has yet to give some of the requested experts."""
        return bool(self._left)

    @property
    def is_reading(self) -> bool:
        """If not, the leased experts are all in the cache, where they stay until the next pass."""
        return bool(self._reads)

    def is_full(self, layer: int) -> bool:
        """Whether every expert of the layer is cached."""
        return len(self._cache[layer]) == self._index.config.moe.experts_in(layer)

    def stop(self) -> None:
        """End all reads. Their buffers are dropped, not reused: after an error, a computation may still hold one."""
        reads, self._reads, self._wasted = [*self._reads.values(), *self._wasted], {}, []
        self._waiting.clear()
        for read in reads:
            read.cancel()
        for read in reads:
            read.abandon()

    def _is_ready(self, layer: int, expert: int) -> bool:
        return expert in self._cache[layer] or ((layer, expert) in self._reads and self._reads[layer, expert].done())

    def _await(self, read: Read) -> Loaded:
        start = time.perf_counter()
        read.wait()
        self._traffic.expert_wait_seconds += time.perf_counter() - start
        self._traffic.expert_bytes += read.block.nbytes
        self._traffic.fetched_bytes += read.fetched_bytes
        return Loaded(self._bind(read.block, read.buffer), read.buffer)

    def _settle_prefetches(self, needed: set[Key]) -> None:
        """Keep the useful prefetches that are under way. One that has not begun is asked for again, as a demand."""
        for key, read in list(self._reads.items()):
            if key in needed and any(piece.running() or piece.done() for piece in read.pieces):
                self._traffic.expert_read_ahead += 1
                continue
            wasted_bytes = self._reads.pop(key).cancel()
            self._traffic.expert_bytes += wasted_bytes
            self._traffic.expert_read_ahead_wasted += wasted_bytes > 0
            self._wasted.append(read)

    def _start_reads(self) -> None:
        for read in [read for read in self._wasted if read.done()]:
            self._wasted.remove(read)
            self._free.append(read.buffer)
        while self._waiting and len(self._reads) + len(self._wasted) < self.buffers:
            key, urgency = self._waiting.popleft()
            block = self._index.expert(*key)
            if urgency != Urgency.PREFETCH or block.on_disk():  # a prefetch is not worth the network's time
                buffer = self._free.pop() if self._free else allocate(self._index.expert_capacity)
                self._reads[key] = self._reader.start(block, buffer, urgency)
