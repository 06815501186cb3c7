"""What a pass works on: sequences, the chunks that their tokens are cut into, and groups of chunks."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.attnres import Stream
from kimi_k3.errors import K3Error
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.router import Routing


@dataclass(eq=False)
class Sequence:
    """The owner of some chunks. A subclass may fail by itself, and let the pass go on without it."""

    spec: RunSpec
    device: Any = None  # where it attends, if that is not the first device

    @property
    def dropped(self) -> bool:
        return False

    def fail(self, error: K3Error) -> None:
        raise error


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive tokens of one sequence.

    XLA rounds a row differently in arrays of different shapes. So a chunk never mixes sequences, and it has a fixed
    number of rows in a prompt and one row in decoding, whatever else is in the batch.
    """

    sequence: Sequence
    position: int  # of its first token
    ids: NDArray[np.int32]
    rows: int  # those past its tokens are padding
    logit_rows: int = 0  # how many of its last tokens need logits
    capture: frozenset[str] = frozenset()  # the sites whose values the pass returns for it
    images: Mapping[int, NDArray[np.float32]] = field(default_factory=dict)  # their vectors, by first position
    routes_from: "Chunk | None" = None  # an earlier chunk of the same tokens, whose choice of experts it takes

    @property
    def stop(self) -> int:
        return self.position + len(self.ids)

    def unpadded(self, values: Any) -> NDArray[Any]:
        """A copy of its tokens' rows, on the host."""
        return np.asarray(values)[: len(self.ids)].copy()

    def rows_within(self, other: "Chunk", values: Any) -> NDArray[Any]:
        """Its tokens' rows of `values`, which belong to another chunk that covers the same positions."""
        return np.asarray(values)[self.position - other.position :][: len(self.ids)]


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


@dataclass(eq=False)
class Activations:
    """A chunk on its way through the layers. All but the stream describe the layer that it is in."""

    chunk: Chunk
    stream: Stream
    mlp_in: Float[Array, "rows width"] | None = None
    previous_mlp_in: Float[Array, "rows width"] | None = None  # only for the site `lookahead_ids`
    routing: Routing | None = None
    shared_out: Float[Array, "rows width"] | None = None
    expert_norms: NDArray[np.float32] | None = None
    lookahead_ids: Int[Array, "rows k"] | None = None
    final: Float[Array, "rows width"] | None = None  # the head's input


@dataclass(frozen=True)
class Group:
    """Consecutive chunks of a pass that have one shape and type, and so can meet the same form of a weight together.

    Their routing policies may differ.
    """

    members: list[Activations]

    def weights(self, block: LeasedBlock) -> Any:
        sequence = self.members[0].chunk.sequence
        return block.weights(sequence.spec.kernels, sequence.spec.int8, sequence.device)


def grouped(batch: list[Activations]) -> list[Group]:
    """The order stays, since a chunk may go on from the state of the one before."""

    def kind(own: Activations) -> tuple[Any, ...]:
        sequence = own.chunk.sequence
        return own.chunk.rows, sequence.spec.numerics, sequence.spec.kernels, sequence.spec.int8, sequence.device

    return [Group(list(members)) for _, members in itertools.groupby(batch, kind)]
