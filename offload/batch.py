"""What the scheduler is given to do: sequences, their new tokens, and the tiles that those are cut into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.attnres import Stream
from kimi_k3.model import LayerState
from kimi_k3.offload.forms import Form
from kimi_k3.router import Policy, Routing

TILE = 128


@dataclass(eq=False)
class Sequence:
    """A sequence between passes. A pass that fails leaves it unusable."""

    dtype: np.dtype[Any]
    policy: Policy
    state: list[LayerState | None]
    form: Form
    length: int = 0
    transient: bool = False  # it has one feed, so a layer's state lasts only while that layer runs
    traced: bool = False  # whether its tiles get `guess` and `saliency`


@dataclass(frozen=True, eq=False)
class Feed:
    """New tokens for a sequence. The pass fills `logits` with those of its last `len(logits)` positions.

    With None, the logits of every position go to the observers, and are never held whole.
    """

    sequence: Sequence
    ids: NDArray[np.int32]
    logits: NDArray[np.float32] | None
    decoding: bool = False


@dataclass(eq=False)
class Tile:
    """Consecutive tokens of one feed, with their activations during a pass.

    XLA rounds a row differently in arrays of different shapes. So a tile never mixes sequences, and has
    one size in a prompt and one row in decoding, whatever else is in the batch.
    """

    feed: Feed
    start: int  # within the feed
    position: int  # within the sequence
    rows: int
    leader: "Tile | None" = None  # a tile before this one in the pass, whose routes this one replays
    stream: Stream = field(init=False)
    x: Float[Array, "rows width"] = field(init=False)
    routing: Routing | None = field(init=False, default=None)
    earlier_x: Float[Array, "rows width"] | None = field(init=False, default=None)  # of the layer before
    guess: Int[Array, "rows k"] | None = field(init=False, default=None)  # this layer's route for `earlier_x`
    saliency: NDArray[np.float32] = field(init=False)  # [tokens, k]: the norm of each expert's weighted output

    @property
    def sequence(self) -> Sequence:
        return self.feed.sequence

    @property
    def ids(self) -> NDArray[np.int32]:
        return self.feed.ids[self.start : self.start + self.rows]

    @property
    def logit_rows(self) -> int:
        """How many of its last tokens need logits."""
        skipped = 0 if self.feed.logits is None else len(self.feed.ids) - len(self.feed.logits)
        return max(0, min(len(self.ids), self.start + len(self.ids) - skipped))

    def store_logits(self, first_token: int, padded: Float[Array, "rows tokens"]) -> None:
        if self.feed.logits is not None:
            logits = np.asarray(padded)[: self.logit_rows]
            stop = self.start + len(self.ids) - len(self.feed.ids) + len(self.feed.logits)
            self.feed.logits[stop - len(logits) : stop, first_token : first_token + logits.shape[1]] = logits

    def rows_of(self, other: "Tile", values: Any) -> NDArray[Any]:
        """This tile's tokens among `values`, which has a row for each row of a tile that covers it."""
        return np.asarray(values)[self.position - other.position :][: len(self.ids)]


def capacity_for(length: int) -> int:
    """A cache's capacity from a short list, so that few programs are compiled: a power of two, or 1.5 times one."""
    power = max(4 * TILE, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power > 4096 and length <= power * 3 // 4 else power


def cut(feed: Feed, tile_rows: int) -> Iterator[Tile]:
    rows = 1 if feed.decoding else tile_rows
    return (Tile(feed, start, feed.sequence.length + start, rows) for start in range(0, len(feed.ids), rows))
