"""Which experts a layer keeps: a pure function, so that it can be tested and simulated without a disk."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def by_recency(ids: NDArray[np.integer]) -> list[int]:
    """The distinct experts of routes `[tokens, k]`, ending with the last token's best."""
    return list(dict.fromkeys(ids[::-1].ravel().tolist()))[::-1]


def retain(cached: Sequence[int], wanted: Sequence[int], slots: int) -> list[int]:
    """The cache after a pass that wants `wanted`. All three lists run from the least recent to the most.

    This is LRU, but for one thing: a newcomer never displaces an expert that the same pass hits. That
    expert's buffer is still to be read, and in a cache smaller than k it has just proved its worth.
    """
    held, needed = set(cached), set(wanted)
    missed = [expert for expert in wanted if expert not in held]
    refused = set(missed[: max(0, len(wanted) - slots)])
    order = [*itertools.filterfalse(needed.__contains__, cached)] + [e for e in wanted if e not in refused]
    return order[max(0, len(order) - slots) :]
