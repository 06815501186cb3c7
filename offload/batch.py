"""What the scheduler is given to do: sequences, their new tokens, and the tiles that those are cut into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.attnres import Stream
from kimi_k3.model import LayerState
from kimi_k3.router import Policy, Routing

TILE = 128


@dataclass(eq=False)
class Sequence:
    """A sequence between passes. A pass that fails leaves it unusable."""

    dtype: np.dtype[Any]
    policy: Policy
    state: list[LayerState]
    length: int = 0


@dataclass(frozen=True, eq=False)
class Feed:
    """New tokens for a sequence. The pass fills `logits` with those of its last `len(logits)` positions."""

    sequence: Sequence
    ids: NDArray[np.int32]
    logits: NDArray[np.float32]
    decoding: bool = False


@dataclass(eq=False)
class Tile:
    """Consecutive tokens of one feed, with their activations during a pass.

    XLA rounds a row differently in arrays of different shapes. So a tile never mixes sequences, and has
    TILE rows in a prompt and one in decoding, whatever else is in the batch.
    """

    feed: Feed
    start: int  # within the feed
    position: int  # within the sequence
    rows: int
    stream: Stream = field(init=False)
    x: Float[Array, "rows width"] = field(init=False)
    routing: Routing | None = field(init=False, default=None)

    @property
    def sequence(self) -> Sequence:
        return self.feed.sequence

    @property
    def ids(self) -> NDArray[np.int32]:
        return self.feed.ids[self.start : self.start + self.rows]

    @property
    def logits(self) -> NDArray[np.float32]:
        """The rows of the feed's logits that fall in this tile. They belong to its last tokens."""
        first = self.start - (len(self.feed.ids) - len(self.feed.logits))
        return self.feed.logits[max(0, first) : max(0, first + len(self.ids))]


def cut(feed: Feed) -> Iterator[Tile]:
    rows = 1 if feed.decoding else TILE
    return (Tile(feed, start, feed.sequence.length + start, rows) for start in range(0, len(feed.ids), rows))
