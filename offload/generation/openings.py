"""Tokens that several prompts of a call begin with. They are computed once, and each prompt keeps its own bits."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.edits import needs_lengths
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Opening, Request

LEAST_TOKENS = 32  # of an opening, beyond the one that it goes on from
LEAST_SAVED = 64  # tokens that it spares all its prompts together
LEAST_STEPS = 8  # of a request. It waits a pass for its opening, which a shorter one would notice


def with_openings(requests: list[Request], chunk_rows: int) -> list[Request]:
    """The queue for these requests. Those that share an opening stand together, after a request that computes it."""
    keys = {request: _key(request.prompt) for request in requests if _may_share(request)}
    ordered = sorted(keys, key=lambda request: keys[request].tobytes())
    by_spec: dict[Any, list[Request]] = {}
    for request in ordered:
        by_spec.setdefault(request.spec, []).append(request)
    before: dict[Request, list[Request]] = {}  # the openings' requests, under the first request that needs them
    for alike in by_spec.values():
        pairs = pairwise(alike)
        shared = [_shared_length(first, keys[first], keys[second], chunk_rows) for first, second in pairs]
        for first, computing in _openings(alike, shared, None):
            before.setdefault(first, []).append(computing)
    if not before:
        return requests
    queue = [queued for request in ordered for queued in (*before.get(request, ()), request)]
    return queue + [request for request in requests if request not in keys]


def _may_share(request: Request) -> bool:
    """A recorder wants every position, and an edit that counts from the prompt's end differs from prompt to prompt."""
    if request.recorder or request.reuse or request.prompt.images or needs_lengths(request.spec.edits.given):
        return False
    return request.max_tokens >= LEAST_STEPS and len(request.prompt.ids) >= LEAST_TOKENS


def _key(prompt: Prompt) -> NDArray[np.int64]:
    """The ids, and where the prompt is cut."""
    key = 2 * prompt.ids.astype(np.int64)
    key[[at for at in prompt.landmarks if at < len(key)]] += 1
    return key


def _shared_length(request: Request, key: NDArray[np.int64], other: NDArray[np.int64], chunk_rows: int) -> int:
    """Up to a place where a cut changes no bit of either prompt."""
    if np.array_equal(key, other):
        return len(key)
    common = min(len(key), len(other)) - 1
    length = int(np.append(key[:common] == other[:common], False).argmin())
    chunk_start = max([length - length % chunk_rows, *(at for at in request.prompt.landmarks if at < length)])
    return length - (length - chunk_start) % request.spec.backend.cut_step


def _openings(requests: list[Request], shared: list[int], parent: Opening | None) -> Iterator[tuple[Request, Request]]:
    """Gives each request the longest opening that is worth its while. `shared` has the tokens that each two neighbours
    have in common. Yields each opening's first request and the request that computes it, parents first.
    """
    known = parent.length if parent else 0
    least = min(shared, default=0)
    if least - known >= LEAST_TOKENS and (least - known) * len(shared) >= LEAST_SAVED:
        prompt = requests[0].prompt
        beginning = Prompt(prompt.ids[:least], landmarks=tuple(at for at in prompt.landmarks if at < least))
        computing = Request(beginning, requests[0].spec, 0, opens=Opening(least))
        computing.follow(parent)
        parent = computing.opens
        known = least
        yield requests[0], computing
    edges = [0, *(n + 1 for n, length in enumerate(shared) if length < max(least + 1, known + LEAST_TOKENS))]
    for start, stop in pairwise([*edges, len(requests)]):
        if stop - start == 1:
            requests[start].follow(parent)
        else:
            yield from _openings(requests[start:stop], shared[start : stop - 1], parent)
