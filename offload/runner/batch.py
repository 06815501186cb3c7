"""What the scheduler is given to do: sequences, their new tokens, and the chunks that those are cut into."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.attnres import Stream
from kimi_k3.errors import K3Error
from kimi_k3.model import LayerState
from kimi_k3.offload.generation.rollback import Tape
from kimi_k3.offload.paging.forms import Form
from kimi_k3.router import Policy, Routing
from kimi_k3.vision import BAND

CHUNK_ROWS = 128


@dataclass(eq=False)
class Sequence:
    """A sequence between passes. A pass that fails leaves it unusable."""

    dtype: np.dtype[Any]
    policy: Policy
    state: list[LayerState | None]
    form: Form
    length: int = 0
    transient: bool = False  # it has one feed, so a layer's state lasts only while that layer runs
    traced: bool = False  # whether its chunks get `guess` and `saliency`
    isolated: bool = False  # whether a pass goes on without it when it fails
    failure: K3Error | None = None
    cancelled: Event | None = None
    tape: Tape | None = None
    # A transient sequence may go on from the end of another, whose chunks come before its own.
    parent: "Sequence | None" = None
    heir: "Sequence | None" = None  # the last one that goes on from this
    reach: int = 0  # the position at which the longest of its descendants ends

    @property
    def dropped(self) -> bool:
        return bool(self.failure or (self.cancelled and self.cancelled.is_set()))


@dataclass(frozen=True, eq=False)
class Feed:
    """New tokens for a sequence. The pass fills `logits` with those of its last `len(logits)` positions.

    With None, the logits of every position go to the observers, and are never held whole.
    """

    sequence: Sequence
    ids: NDArray[np.int32]
    logits: NDArray[np.float32] | None
    decoding: bool = False
    vectors: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # of images, by first position
    kept: Mapping[int, dict[int, LayerState]] = field(default_factory=dict)  # the pass copies KDA's states at these


@dataclass(eq=False)
class Chunk:
    """Consecutive tokens of one feed, with their activations during a pass.

    XLA rounds a row differently in arrays of different shapes. So a chunk never mixes sequences, and has
    one size in a prompt and one row in decoding, whatever else is in the batch.
    """

    feed: Feed
    start: int  # within the feed
    position: int  # within the sequence
    rows: int
    count: int  # of its tokens; the other rows are padding
    leader: "Chunk | None" = None  # a chunk before this one in the pass, whose routes this one replays
    stream: Stream = field(init=False)
    x: Float[Array, "rows width"] = field(init=False)
    routing: Routing | None = field(init=False, default=None)
    earlier_x: Float[Array, "rows width"] | None = field(init=False, default=None)  # of the layer before
    guess: Int[Array, "rows k"] | None = field(init=False, default=None)  # this layer's route for `earlier_x`
    saliency: NDArray[np.float32] | None = field(init=False)  # [tokens, k]: the norm of each expert's weighted output

    @property
    def sequence(self) -> Sequence:
        return self.feed.sequence

    @property
    def ids(self) -> NDArray[np.int32]:
        return self.feed.ids[self.start : self.start + self.count]

    @property
    def stop(self) -> int:
        return self.position + self.count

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

    def rows_of(self, other: "Chunk", values: Any) -> NDArray[Any]:
        """This chunk's tokens among `values`, which has a row for each row of a chunk that covers it."""
        return np.asarray(values)[self.position - other.position :][: len(self.ids)]


def capacity_for(length: int) -> int:
    """A cache's capacity from a short list, so that few programs are compiled. A long one wastes a quarter at most."""
    power = max(4 * CHUNK_ROWS, 1 << (length - 1).bit_length())
    return length + -length % (power // 8) if power > 4096 else power


def padded_patches(count: int) -> int:
    """Likewise for an image."""
    return count + -count % max(BAND, (1 << (count - 1).bit_length()) // 8)


def edges(start: int, stop: int, rows: int, cuts: tuple[int, ...] = ()) -> list[int]:
    """Where chunks begin and end: at fixed multiples from the sequence's start, and at `cuts`."""
    return sorted({start, stop, *range(start + -start % rows, stop, rows), *(at for at in cuts if start < at < stop)})


def cut(feed: Feed, chunk_rows: int, cuts: tuple[int, ...] = ()) -> Iterator[Chunk]:
    rows, first = 1 if feed.decoding else chunk_rows, feed.sequence.length
    for start, stop in itertools.pairwise(edges(first, first + len(feed.ids), rows, cuts)):
        yield Chunk(feed, start - first, start, rows, stop - start)
