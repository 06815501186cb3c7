"""The routed experts on a GPU: cached there for each layer, or copied from the host's tier ahead of their turn."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import jax

from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import COPIES_AHEAD, Plan
from kimi_k3.offload.paging.cache import retain
from kimi_k3.offload.paging.experts import Experts
from kimi_k3.offload.paging.link import Link
from kimi_k3.offload.paging.traffic import Traffic

FIRST_COPIES = 2  # these keep the link busy while the call for the others is prepared


class GPUExperts:
    """The GPU's expert cache. It works as `Experts` does, without prefetching, and asks the host's for its misses."""

    def __init__(self, host: Experts, link: Link, traffic: Traffic, layers: Sequence[int]) -> None:
        self._host, self._link, self._traffic = host, link, traffic
        self._slots = 0
        self._cache: dict[int, dict[int, Packed]] = {layer: {} for layer in layers}
        self._sent: dict[int, Packed] = {}  # copied to the GPU, and not yet used
        self._arrivals: Iterator[dict[int, Any]] = iter(())

    def arrange(self, plan: Plan) -> None:
        assert plan.gpu
        self.stop()
        self._host.arrange(plan)
        self._slots = plan.gpu.cache_slots
        for layer, cached in self._cache.items():
            self._cache[layer] = {expert: cached[expert] for expert in retain(list(cached), [], self._slots)}

    @property
    def held_bytes(self) -> Bytes:
        on_gpu = sum(packed.buffer.nbytes for cached in self._cache.values() for packed in cached.values())
        return Bytes(self._host.held_bytes.host, on_gpu)

    def preload(self, layer: int, best: Sequence[int]) -> None:
        self._host.preload(layer, best)

    def send_early(self, layer: int, experts: Sequence[int]) -> None:
        """In decoding, start copying the experts that are in host memory even before `request`: the link is idle."""
        missed = (expert for expert in sorted(set(experts)) if expert not in self._cache[layer])
        held = ((expert, staged) for expert in missed if (staged := self._host.cached(layer, expert)))
        for count in FIRST_COPIES, COPIES_AHEAD - FIRST_COPIES:
            if batch := dict(islice(held, count)):
                self._sent.update(zip(batch, self._link.send_experts(list(batch.values()), reused=False), strict=True))

    def request(self, layer: int, wanted: Sequence[int], any_order: bool) -> None:
        cached = self._cache[layer]
        self._recency = retain(list(cached), wanted, self._slots)
        for expert in cached.keys() - self._recency:
            del cached[expert]
        missed = [expert for expert in wanted if expert not in cached]
        self._traffic.expert_hits += len(wanted) - len(missed)
        self._traffic.expert_card_hits += len(wanted) - len(missed)
        self._left, self._any_order, self._unsent = sorted(wanted), any_order, len(missed) - len(self._sent)
        self._sent_early = set(self._sent)
        self._host.request(layer, missed, any_order)
        self._arrivals = self._host.take(layer, most=1)
        self._send_ready(layer)

    def take(self, layer: int) -> Iterator[dict[int, Packed]]:
        cached, kept = self._cache[layer], set(self._recency)
        while self._left:
            self._send_ready(layer)
            candidates = self._left if self._any_order else self._left[:1]
            expert = next((e for e in candidates if e in cached or e in self._sent), None)
            if expert is None:
                self._send_next(layer)
                continue
            self._left.remove(expert)
            weights = cached[expert] if expert in cached else self._sent.pop(expert)
            if self._unsent:  # or the host would run ahead of the GPU, and fill it with copies
                jax.block_until_ready(weights)
            yield {expert: weights}
            if expert in kept:
                cached[expert] = weights
        for _ in self._arrivals:  # those that were sent early
            pass
        self._cache[layer] = {expert: cached[expert] for expert in self._recency}

    @property
    def is_reading(self) -> bool:
        """Any expert may be a copy that takes memory until its computation has finished."""
        return True

    def stop(self) -> None:
        self._sent, self._arrivals = {}, iter(())
        self._host.stop()

    def _send_ready(self, layer: int) -> None:
        while len(self._sent) < COPIES_AHEAD and next(self._host.ready(layer), None) is not None:
            self._send_next(layer)

    def _send_next(self, layer: int) -> None:
        [(expert, staged)] = next(self._arrivals).items()
        if expert not in self._sent_early:
            self._unsent -= 1
            [self._sent[expert]] = self._link.send_experts([staged], reused=self._host.cached(layer, expert) is None)
