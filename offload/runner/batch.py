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
from kimi_k3.sites import At, Lengths


@dataclass(eq=False)
class Sequence:
    """The owner of some chunks. A subclass may fail by itself, and let the pass go on without it."""

    spec: RunSpec
    device: Any = None  # where it attends, if that is not the first device
    lengths: Lengths | None = None  # which edits that count from the prompt's end need

    @property
    def dropped(self) -> bool:
        return False

    def fail(self, error: K3Error) -> None:
        raise error


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive tokens of one sequence.

    XLA rounds a row differently in arrays of different shapes. So a chunk has a fixed number of rows in a prompt and
    one row in decoding, whatever else is in the batch. The CPU's kernels leave most of the padding out.
    """

    sequence: Sequence
    position: int  # of its first token
    ids: NDArray[np.int32]
    rows: int  # those past its tokens are padding
    logit_rows: int = 0  # how many of its last tokens need logits
    capture: frozenset[str] = frozenset()  # the sites whose values the pass returns for it: NAME, or NAME@LAYER
    queries: NDArray[np.intp] | None = None  # its rows that `mla_pattern` is to have, if not all
    images: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # their vectors, by first position
    routes_from: "Chunk | None" = None  # an earlier chunk of the same tokens, whose choice of experts it takes

    @property
    def stop(self) -> int:
        return self.position + len(self.ids)

    @property
    def is_decoding(self) -> bool:
        return self.rows == 1

    @functools.cached_property
    def tokens_and_positions(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """For each of its rows. Padding repeats the last token's."""
        order = np.minimum(np.arange(self.rows, dtype=np.int32), len(self.ids) - 1)
        return self.ids[order], self.position + order

    def at(self, layer: Any) -> At:
        return At(layer, *self.tokens_and_positions[::-1])

    def wants(self, site: str, layer: int) -> bool:
        return site in self.capture or f"{site}@{layer}" in self.capture

    def captured_in(self, layer: int) -> frozenset[str]:
        return _sites_in(self.capture, layer)

    def unpadded(self, values: Any) -> NDArray[Any]:
        """A copy of its tokens' rows, on the host."""
        return np.asarray(values)[: len(self.ids)].copy()

    def rows_within(self, other: "Chunk", values: Any) -> NDArray[Any]:
        """Its tokens' rows of `values`, which belong to another chunk that covers the same positions."""
        return np.asarray(values)[self.position - other.position :][: len(self.ids)]


@functools.lru_cache(1024)
def _sites_in(capture: frozenset[str], layer: int) -> frozenset[str]:
    names = (name.partition("@") for name in capture)
    return frozenset(site for site, _, where in names if where in ("", str(layer)))


def edges(start: int, stop: int, step: int) -> list[int]:
    """`start`, `stop`, and the multiples of `step` between them."""
    return [start, *range(start + step - start % step, stop, step), stop] if start < stop else []


def cut(
    sequence: Sequence, ids: NDArray[np.int32], position: int, rows: int, logits_from: int = 0, **rest: Any
) -> Iterator[Chunk]:
    """Chunks of `rows` rows for tokens that begin at `position`. With one row each, the tokens are decoded.

    Positions from `logits_from` on get logits.
    """
    for start, stop in itertools.pairwise(edges(position, position + len(ids), rows)):
        own, logit_rows = ids[start - position : stop - position], max(0, stop - max(start, logits_from))
        yield Chunk(sequence, start, own, rows, logit_rows, **rest)
