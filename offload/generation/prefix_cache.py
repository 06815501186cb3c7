"""The prefix cache: sequences' states in host memory, so that a prefix is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.mixers.interface import State, Stored
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.runner.states import StateStore

MAX_PREFIXES = 64


class Span(NamedTuple):
    """Tokens from the end of the span before, up to `stop`. No chunk crosses from one span into another."""

    stop: int
    decoded: bool  # one row each; otherwise they were read as a prompt


# How a sequence was cut into chunks, which decides how it was rounded. A request that has to start again follows its
# layout, and so gets the same bits.
Layout = tuple[Span, ...]


def first_tokens(layout: Layout, length: int) -> Layout:
    last = next(number for number, span in enumerate(layout) if span.stop >= length)
    return (*layout[:last], layout[last]._replace(stop=length))


@dataclass(eq=False)
class Prefix:
    key: NDArray[np.int64]
    spec: RunSpec
    layout: Layout
    layers: list[Stored]  # which may share arrays with a parent's
    logits: NDArray[np.float32] | None  # for the token after it


def snapshot_on_host(state: State) -> Any:
    return jax.tree.map(np.array, state.snapshot())


def arrays_of(prefixes: Iterable[Prefix]) -> dict[int, NDArray[Any]]:
    """The prefixes' distinct arrays, by `id`: a prefix shares some with its parent."""
    return {id(array): array for p in prefixes for array in jax.tree.leaves((p.key, p.layers, p.logits))}


class Snapshots:
    """Wraps a store, and copies each layer's snapshot to the host after some positions."""

    def __init__(self, inner: StateStore, positions: list[int]) -> None:
        self._inner = inner
        self.taken: dict[int, dict[int, Any]] = {position: {} for position in sorted(positions)}

    def take(self, chunk: Chunk, layer: int) -> State:
        return self._inner.take(chunk, layer)

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        if chunk.stop in self.taken:
            self.taken[chunk.stop][layer] = snapshot_on_host(state)
        self._inner.put(chunk, layer, state)


class PrefixCache:
    """The least recently used prefix is evicted first."""

    def __init__(self) -> None:
        self.kept: list[Prefix] = []  # the most recently used last
        self.nbytes = 0

    def find(self, key: NDArray[np.int64], spec: RunSpec, layout: Layout | None) -> Prefix | None:
        """The longest that `key` can go on from. With a `layout`, only one that was computed in that way."""
        usable = [
            prefix
            for prefix in self.kept
            if prefix.spec == spec
            and np.array_equal(prefix.key, key[: len(prefix.key)])
            and (len(prefix.key) < len(key) or prefix.logits is not None)
            and (layout is None or prefix.layout == first_tokens(layout, len(prefix.key)))
        ]
        if (best := max(usable, key=lambda prefix: len(prefix.key), default=None)) is not None:
            self.touch(best)
        return best

    def touch(self, prefix: Prefix) -> None:
        self.kept.remove(prefix)
        self.kept.append(prefix)

    def discard(self, prefix: Prefix) -> None:
        self.hold([other for other in self.kept if other is not prefix])

    def shared_length(self, key: NDArray[np.int64], spec: RunSpec) -> int:
        """How far `key` agrees with any cached prefix."""
        agreements = (p.key[: len(key)] == key[: len(p.key)] for p in self.kept if p.spec == spec)
        return max((int(np.append(same, False).argmin()) for same in agreements), default=0)

    def add(self, prefix: Prefix) -> None:
        others = [p for p in self.kept if p.spec != prefix.spec or not np.array_equal(p.key, prefix.key)]
        self.hold([*others, prefix][-MAX_PREFIXES:])

    def trim(self, limit_bytes: int) -> None:
        while self.kept and self.nbytes > limit_bytes:
            self.hold(self.kept[1:])

    def hold(self, kept: list[Prefix]) -> None:
        self.kept, self.nbytes = kept, sum(array.nbytes for array in arrays_of(kept).values())
