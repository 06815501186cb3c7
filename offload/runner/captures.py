"""The values of a layer that a pass can return, by the names of their sites.

Beside the model's sites there are some for our own studies:

- `block_bank`: the embedding, and then the sums of the finished blocks.
- `router_selection`: what the experts were ranked by.
- `expert_norms`: of each chosen expert's weighted output.
- `index_kept`: `index_ids` after any edit, cut to the keys that there are.
- `lookahead_ids`: this layer's choice for the previous layer's `mlp_in`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.hooks import Visit
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.sites import OF_QUERIES

Captures = dict[str, Any]  # a chunk's `Rows` at each site
Fetch = Callable[[list[Any]], list[Any]]

# These have a place for each choice. Another member of the group may have a larger k.
BY_CHOICE = ("expert_ids", "expert_weights", "expert_hidden", "expert_out", "expert_norms")


class Value:
    """An array of a whole group. It comes to the host once, when some member's rows are first read."""

    def __init__(self, array: Any, group: Group, fetch: Fetch) -> None:
        self.array = array
        self.group = group
        self.fetch = fetch
        self.reduced: dict[Any, Value] = {}  # by the reduction

    @functools.cached_property
    def on_host(self) -> NDArray[Any]:
        return self.array if isinstance(self.array, np.ndarray) else self.fetch([self.array])[0]


class Rows:
    """A chunk's part of a `Value`. NumPy takes it for an array."""

    def __init__(self, value: Value, member: Member, index: tuple[slice, ...]) -> None:
        self.value = value
        self.member = member
        self._index = index

    @property
    def shape(self) -> tuple[int, ...]:
        whole = self.value.array.shape
        return (
            *(len(range(size)[part]) for size, part in zip(whole, self._index, strict=False)),
            *whole[len(self._index) :],
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.array.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.value.on_host[self._index], dtype, copy=copy)


def by_chunk(call: GroupCall, found: Callable[[Visit], dict[str, Any]], fetch: Fetch) -> dict[Chunk, Captures]:
    """What each chunk asked for, of the arrays that are `found` in the call's visits."""

    @functools.cache
    def values_in(visit: Visit) -> dict[str, Value]:
        return {site: Value(array, call.group, fetch) for site, array in found(visit).items()}

    captured: dict[Chunk, Captures] = {}
    for member in call.group.live():
        captured[member.chunk] = rows = {}
        wanted = member.chunk.captured_in(call.layer)
        for visit in call.visits_of(member) if wanted else ():
            for site, value in values_in(visit).items():
                if site in wanted:
                    rows[site] = Rows(value, member, _index(site, member, call.layer))
    return captured


def _index(site: str, member: Member, layer: int) -> tuple[slice, ...]:
    if site in BY_CHOICE:
        return member.tokens, slice(member.k_in(layer))
    if site == "block_bank":
        return slice(None), member.tokens
    return () if site in OF_QUERIES else (member.tokens,)  # which has a row for each of the chunk's queries
