"""What a pass works on: sequences, and the chunks that their tokens are cut into."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.sites import OF_QUERIES, Lengths


@dataclass(eq=False)
class Sequence:
    """The owner of some chunks. A subclass may fail by itself, and let the pass go on without it."""

    spec: RunSpec
    device: Any = None  # where it attends, if that is not the first device
    lengths: Lengths | None = None  # which edits that count from the prompt's end need
    continues: "Sequence | None" = None  # another, whose last state is its first

    @property
    def dropped(self) -> bool:
        return False

    def fail(self, error: K3Error) -> None:
        raise error


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive tokens of one sequence: up to a fixed number of a prompt's, or one that is decoded.

    The two kinds have kernels of their own, which round differently. A user's function is traced for `rows` tokens.
    """

    sequence: Sequence
    position: int  # of its first token
    ids: NDArray[np.int32]
    rows: int  # the most tokens that it could have
    logit_rows: int = 0  # how many of its last tokens need logits
    capture: frozenset[str] = frozenset()  # the sites whose values the pass returns for it: NAME, or NAME@LAYER
    queries: NDArray[np.intp] | None = None  # its rows that the sites in OF_QUERIES are to have, if not all
    images: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # their vectors, by first position
    routes_from: "Chunk | None" = None  # an earlier chunk of the same tokens, whose choice of experts it takes
    is_last: bool = False  # whether nothing has a use for the state after it
    is_marked: bool = False  # whether the store wants that state, and not only the next chunk
    begins_group: bool = False  # even if the group before has room for it

    @property
    def stop(self) -> int:
        return self.position + len(self.ids)

    @property
    def is_decoding(self) -> bool:
        return self.rows == 1

    def wants(self, site: str, layer: int) -> bool:
        return site in self.capture or f"{site}@{layer}" in self.capture

    def captured_in(self, layer: int) -> frozenset[str]:
        return sites_in(self.capture, layer)

    def unpadded(self, values: Any) -> NDArray[Any]:
        """A copy of its tokens' rows, on the host."""
        return np.asarray(values)[: len(self.ids)].copy()

    def rows_within(self, other: "Chunk", values: Any) -> NDArray[Any]:
        """Its tokens' rows of `values`, which belong to another chunk that covers the same positions."""
        return np.asarray(values)[self.position - other.position :][: len(self.ids)]


@functools.lru_cache(1024)
def sites_in(capture: frozenset[str], layer: int) -> frozenset[str]:
    names = (name.partition("@") for name in capture)
    return frozenset(site for site, _, where in names if where in ("", str(layer)))


@functools.lru_cache(1024)
def has_queries(capture: frozenset[str]) -> bool:
    """Such a chunk attends alone, since the site is of one sequence's state."""
    return any(site.partition("@")[0] in OF_QUERIES for site in capture)


def edges(start: int, stop: int, step: int) -> list[int]:
    """`start`, `stop`, and the multiples of `step` between them."""
    return [start, *range(start + step - start % step, stop, step), stop] if start < stop else []


def cut(
    sequence: Sequence,
    ids: NDArray[np.int32],
    position: int,
    rows: int,
    logits_from: int = 0,
    ends: bool = False,
    **rest: Any,
) -> Iterator[Chunk]:
    """Chunks of `rows` rows for tokens that begin at `position`. With one row each, the tokens are decoded.

    Positions from `logits_from` on get logits. If the sequence `ends` with these tokens, its last state is dropped.
    """
    end = position + len(ids)
    for start, stop in itertools.pairwise(edges(position, end, rows)):
        tokens, logit_rows = ids[start - position : stop - position], max(0, stop - max(start, logits_from))
        yield Chunk(sequence, start, tokens, rows, logit_rows, is_last=ends and stop == end, **rest)
