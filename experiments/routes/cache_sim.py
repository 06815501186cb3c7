"""Hit rates of expert caches, from routes alone. A request is an integer that stands for a layer and an expert."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.paging.cache import by_recency, retain


def real_cache_hits(passes: Iterable[Sequence[int]], slots: int) -> int:
    """One layer's hits under the real cache's policy, given each pass's experts in the order of `by_recency`."""
    cached: list[int] = []
    hits = 0
    for wanted in passes:
        hits += len(set(wanted).intersection(cached))
        cached = retain(cached, wanted, slots)
    return hits


def lru_hits(requests: Sequence[int], slots: int) -> int:
    cache: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for request in requests:
        if request in cache:
            hits += 1
            cache.move_to_end(request)
        else:
            cache[request] = None
            if len(cache) > slots:
                cache.popitem(last=False)
    return hits


def belady_hits(requests: Sequence[int], slots: int) -> int:
    """The bound for a cache that starts empty: drop whichever is needed furthest ahead, the newcomer included."""
    never = len(requests)
    later: dict[int, int] = {}
    next_use = [0] * never
    for now in range(never - 1, -1, -1):
        next_use[now], later[requests[now]] = later.get(requests[now], never + now), now
    due: set[int] = set()  # the cache, as the times at which its entries are next needed
    furthest: list[int] = []
    hits = 0
    for now, then in enumerate(next_use):
        if now in due:
            hits += 1
            due.remove(now)
        due.add(then)
        heapq.heappush(furthest, -then)
        if len(due) > slots:
            due.remove(-heapq.heappop(furthest))
    return hits


def most_used(requests: Sequence[int], slots: int) -> set[int]:
    return {request for request, _ in Counter(requests).most_common(slots)}


def pinned_lru_hits(requests: Sequence[int], slots: int) -> int:
    """Half of the slots hold the most used of these very requests, each after a first miss; the rest are an LRU."""
    pinned = most_used(requests, slots // 2)
    others = [request for request in requests if request not in pinned]
    return len(requests) - len(others) - len(pinned) + lru_hits(others, slots - len(pinned))


def curves(routes: NDArray[np.int32], experts: int, slots: Sequence[int]) -> dict[str, list[float | None]]:
    """Hit rates for `routes` [layers, tokens, k], decoded token by token from an empty cache of `slots` a layer."""
    layers, tokens, _ = routes.shape
    keys = (routes + experts * np.arange(layers)[:, None, None]).swapaxes(0, 1)
    requests, earlier, later = keys.ravel().tolist(), keys[: tokens // 2].ravel(), keys[tokens // 2 :].ravel()
    ranked = np.argsort(-np.bincount(earlier, minlength=layers * experts), kind="stable")
    own = np.zeros(len(slots))
    for layer in routes:
        passes = [by_recency(token[None]) for token in layer]
        own += [real_cache_hits(passes, count) for count in slots]
    return {
        "scheduler": (own / len(requests)).tolist(),
        "one LRU": [lru_hits(requests, layers * count) / len(requests) for count in slots],
        "pinned": [float(np.isin(later, ranked[: layers * count]).mean()) if len(earlier) else None for count in slots],
        "Belady": [belady_hits(requests, layers * count) / len(requests) for count in slots],
    }
