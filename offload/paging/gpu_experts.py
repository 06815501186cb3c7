"""The routed experts on a GPU: cached there for each layer, or copied from the host's tier ahead of their turn."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import jax

from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import COPIES_AHEAD, Plan
from kimi_k3.offload.paging.cache import retain
from kimi_k3.offload.paging.expert_stack import ExpertStack
from kimi_k3.offload.paging.experts import MAX_LEASED, Experts
from kimi_k3.offload.paging.link import Link, Staged
from kimi_k3.offload.paging.reader import Urgency
from kimi_k3.offload.paging.traffic import Traffic

MOST_QUEUED = 32  # copies that have not finished; with more, the computation beside them is held up
MOST_GUESSES = 6  # about what the link carries between two layers' experts. They take buffers that are free by then


class GPUExperts:
    """The GPU's expert cache. It works as `Experts` does, and asks the host's for its misses."""

    def __init__(self, host: Experts, link: Link, traffic: Traffic, layers: Sequence[int]) -> None:
        self.host, self._link, self._traffic = host, link, traffic
        self._slots, self.most_ahead = 0, COPIES_AHEAD
        self._lag = 0  # copies from the host's read buffers that may be under way while more experts arrive
        self._cache: dict[int, dict[int, Packed]] = {layer: {} for layer in layers}
        self.stacks: dict[int, ExpertStack] = {}  # in the place of a layer's cache
        self._guessed: dict[tuple[int, int], tuple[Packed, int]] = {}  # copied ahead of their routes, with their bytes
        self._for_cpu: list[int]
        self._forget()

    def arrange(self, plan: Plan) -> None:
        assert plan.gpu
        self.stop()
        self.host.arrange(plan)
        self._slots, self.most_ahead = plan.gpu.cache_slots, COPIES_AHEAD + plan.gpu.early_copies
        self._lag = min(MOST_QUEUED, plan.early_copies // 2)
        self.stacks = self.stacks if self._slots == plan.gpu.needs.experts > 0 else {}
        for layer, cached in self._cache.items():
            self._cache[layer] = {expert: cached[expert] for expert in retain(list(cached), [], self._slots)}

    @property
    def held_bytes(self) -> Bytes:
        on_gpu = sum(packed.buffer.nbytes for cached in self._cache.values() for packed in cached.values())
        return Bytes(self.host.held_bytes.host, on_gpu + sum(stack.nbytes for stack in self.stacks.values()))

    def preload(self, layer: int, best: Sequence[int]) -> None:
        if layer not in self.stacks:
            self.host.preload(layer, best)

    def load_stack(self, layer: int, experts: int, places: int) -> None:
        """Bring in all the layer's experts, for good. The plan must have room for `places`, which every stack has."""
        if layer in self.stacks:
            return
        self._cache[layer], stack = {}, None
        self.host.request(layer, range(experts), any_order=True)
        for arrived in self.host.take(layer, most=MAX_LEASED):
            for expert, packed in zip(arrived, self._link.send_experts(list(arrived.values())), strict=True):
                stack = stack or ExpertStack(packed, places)
                stack[expert] = packed
        assert stack
        self.stacks[layer] = stack

    def send_early(self, layer: int, experts: Sequence[int]) -> None:
        """In decoding, start copying the experts that are in host memory even before `request`: the link is idle."""
        missed = [expert for expert in sorted(set(experts)) if expert not in self._cache[layer]]
        self._settle_guesses(layer, missed)
        if layer not in self.stacks:
            room = max(0, min(COPIES_AHEAD, self.most_ahead - len(self._sent)))
            self._send(dict(islice(self._on_host(layer, missed, self._sent), room)))

    def prefetch(self, layer: int, likely: Sequence[int]) -> None:
        """Copy a few of the next layer's likely experts behind this one's, if all of those are under way."""
        if not self._unsent:
            self._guess(layer, iter(likely), MOST_GUESSES)

    def keep_link_busy(self, layer: int, likely: Iterator[int]) -> None:
        """Copy more of a layer's likely experts ahead of its routes, as far as the plan has room. Nothing waits."""
        latest: list[Any] = [copy.buffer for copy, _ in islice(reversed(self._guessed.values()), COPIES_AHEAD)]
        under_way = sum(not buffer.is_ready() for buffer in latest)
        if under_way <= COPIES_AHEAD // 2 and not self._link.is_bringing_states:
            self._guess(layer, likely, min(COPIES_AHEAD - under_way, self.most_ahead - len(self._guessed)))

    def request(self, layer: int, wanted: Sequence[int], any_order: bool, urgency: Urgency = Urgency.DEMAND) -> None:
        cached = self._cache[layer]
        missed = [expert for expert in wanted if expert not in cached and layer not in self.stacks]
        self._settle_guesses(layer, missed)
        self._recency = [] if layer in self.stacks else retain(list(cached), wanted, self._slots)
        for expert in cached.keys() - self._recency:
            del cached[expert]
        self._traffic.expert_hits += len(wanted) - len(missed)
        self._traffic.expert_card_hits += len(wanted) - len(missed)
        self._left, self._any_order, self._unsent = sorted(wanted), any_order, set(missed) - self._sent.keys()
        self._for_cpu_unread = {expert for expert in self._for_cpu if not self.host.cached(layer, expert)}
        self.host.request(layer, list(dict.fromkeys([*self._for_cpu, *missed])), any_order, urgency)
        self._arrivals = self.host.take(layer, most=MAX_LEASED, lag=self._lag)

    def share(self, experts: Sequence[int], multiply: Callable[[dict[int, Staged]], None]) -> None:
        """Before `request`: have the host's tier bring these in too, and give those that it reads to `multiply`."""
        self._for_cpu += experts
        self._engines.append(multiply)

    def send_ready(self, layer: int, most: int) -> None:
        """Copy requested experts that the host has, until so many are ahead. This waits for nothing."""
        while self._unsent and len(self._sent) < most and next(self.host.ready(layer), None) is not None:
            earlier = list(islice(reversed(self._sent.values()), MOST_QUEUED, MOST_QUEUED + 1))
            if not all(array.is_ready() for array in jax.tree.leaves([self._due(), earlier])):
                return
            self._receive(layer)

    def take(self, layer: int) -> Iterator[dict[int, Packed]]:
        if stack := self.stacks.get(layer):
            yield {expert: stack[expert] for expert in self._left}
            self._left = []
        cached, kept = self._cache[layer], set(self._recency)
        while self._left:
            self.send_ready(layer, COPIES_AHEAD)
            candidates = self._left if self._any_order else self._left[:1]
            if (expert := next((e for e in candidates if e in cached or e in self._sent), None)) is None:
                self._receive(layer)
                continue
            self._left.remove(expert)
            weights = cached[expert] if expert in cached else self._sent.pop(expert)
            if self._unsent:  # or the host would run ahead of the GPU, and fill it with copies
                jax.block_until_ready(weights)
                self.send_ready(layer, min(self.most_ahead, len(self._sent) + 2 * MAX_LEASED))
            yield {expert: weights}
            if expert in kept:
                cached[expert] = weights
        while self._receive(layer):  # those that were sent early, and the CPU's
            pass
        self._cache[layer] = {expert: cached[expert] for expert in self._recency}
        self._forget()

    @property
    def is_reading(self) -> bool:
        """Any expert may be a copy that takes memory until its computation has finished."""
        return True

    def stop(self) -> None:
        self._forget()
        self._drop_guesses()
        self.host.stop()

    def _on_host(self, layer: int, experts: Iterable[int], but: Container[int]) -> Iterator[tuple[int, Staged]]:
        return (
            (expert, staged) for expert in experts if expert not in but and (staged := self.host.cached(layer, expert))
        )

    def _guess(self, layer: int, likely: Iterator[int], count: int) -> None:
        if guessed := dict(islice(self._on_host(layer, likely, self._cache[layer]), count)):
            copies = self._link.send_experts(list(guessed.values()))
            for (expert, staged), copy in zip(guessed.items(), copies, strict=True):
                self._guessed[layer, expert] = copy, staged.block.nbytes

    def _settle_guesses(self, layer: int, missed: list[int]) -> None:
        self._sent |= {
            expert: self._guessed.pop((layer, expert))[0] for expert in missed if (layer, expert) in self._guessed
        }
        self._drop_guesses()

    def _drop_guesses(self) -> None:
        self._traffic.link_wasted_bytes += sum(size for _, size in self._guessed.values())
        self._guessed = {}

    def _forget(self) -> None:
        self._sent: dict[int, Packed] = {}  # copied to the GPU, and not yet used
        self._unsent = set[int]()
        self._arrivals = iter(list[dict[int, Staged]]())
        self._leased: list[Any] = []  # for each arrival, its copy if the host's tier will take its buffer back
        self._for_cpu, self._engines = list[int](), list[Callable[[dict[int, Staged]], None]]()

    def _due(self) -> list[Any]:
        """The copies whose buffers the host's tier takes back at its next arrival."""
        return self._leased[: max(0, len(self._leased) - self._lag)] if self.host.has_more else self._leased

    def _receive(self, layer: int) -> bool:
        due = jax.block_until_ready(self._due())
        del self._leased[: len(due)]
        arrived = next(self._arrivals, {})
        self._send(own := {expert: staged for expert, staged in arrived.items() if expert in self._unsent})
        is_lent = {expert for expert in own if not self.host.cached(layer, expert)}
        self._leased += [self._sent[expert] if expert in is_lent else None for expert in arrived]
        if read := {expert: own for expert, own in arrived.items() if expert in self._for_cpu_unread}:
            for multiply in self._engines:
                multiply(read)
        return bool(arrived)

    def _send(self, experts: dict[int, Staged]) -> None:
        if experts:
            self._sent.update(zip(experts, self._link.send_experts(list(experts.values())), strict=True))
            self._unsent -= experts.keys()
