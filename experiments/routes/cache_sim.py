"""Hit rates of expert caches, from routes alone. A request is an integer that stands for a layer and an expert."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.paging.cache import by_recency, retain

UNUSED = -1  # in a route, the place of an expert that has no weight and so is not read


class Requests(NamedTuple):
    routes: NDArray[np.int32]  # [layers, tokens, k]
    halves: NDArray[np.intp]  # [tokens]: the half of the trace that each token is from
    loads: NDArray[np.int64]  # [2, layers, experts]: of each half of the whole trace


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


def pinned_hits(keys: NDArray[np.int64], requests: Requests, slots: Sequence[int]) -> list[int]:
    """Each half's `keys` [tokens, requests] meet a fixed cache of the experts that the other half uses most."""
    hits = np.zeros(len(slots), np.int64)
    for half, other_loads in enumerate(requests.loads[::-1]):
        ranked = np.argsort(-other_loads.ravel(), kind="stable")
        hits += [np.isin(keys[requests.halves == half], ranked[:count]).sum() for count in slots]
    return hits.tolist()


def hits_by_policy(requests: Requests, slots: Sequence[int]) -> dict[str, list[int]]:
    """The routes are decoded token by token, with a cache of each of `slots` a layer."""
    routes = requests.routes
    _, layers, experts = requests.loads.shape
    keys = np.where(routes == UNUSED, UNUSED, routes + experts * np.arange(layers)[:, None, None])
    keys = keys.swapaxes(0, 1).reshape(routes.shape[1], -1)
    in_order = keys[keys != UNUSED].tolist()
    all_slots = [layers * count for count in slots]
    real = np.zeros(len(slots), np.int64)
    for layer in routes:
        passes = [by_recency(route[route != UNUSED][None]) for route in layer]
        real += [real_cache_hits(passes, count) for count in slots]
    hits = {
        "scheduler": real.tolist(),
        "one LRU": [lru_hits(in_order, count) for count in all_slots],
        "pinned": pinned_hits(keys, requests, all_slots),
        "Belady": [belady_hits(in_order, count) for count in all_slots],
    }
    if not requests.loads.any(axis=(1, 2)).all():  # a single token leaves nothing to fit on
        del hits["pinned"]
    return hits
