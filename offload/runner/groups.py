"""Chunks that go through the layers together. Their rows are stacked, so they meet each weight in one product."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from kimi_k3.attention import Segments
from kimi_k3.kernels import Kernels
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.spec import RunSpec


@dataclass(frozen=True, eq=False)
class Member:
    """A chunk's place in its group."""

    chunk: Chunk
    start: int
    rows: int

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + len(self.chunk.ids))

    def k_in(self, layer: int) -> int:
        """How many experts each of its tokens chooses."""
        k = (self.chunk.routes_from or self.chunk).sequence.spec.policy_in(layer).k
        assert k
        return k


@dataclass(frozen=True, eq=False)
class Group:
    """Which rows belong to which chunk. The chunks are consecutive and of one kind; their policies may differ."""

    members: tuple[Member, ...]
    rows: int
    spec: RunSpec  # the first member's
    is_decoding: bool
    device: Any

    @property
    def backend(self) -> Backend:
        return self.spec.backend

    @property
    def kernels(self) -> Kernels:
        return self.backend.kernels_for(self.is_decoding)

    @property
    def cpu(self) -> CPUShare:
        return self.spec.cpu_in_decoding if self.is_decoding else NO_SHARE

    def live(self) -> list[Member]:
        """The members whose sequences have not been dropped. The others' rows stay, and nothing is made of them."""
        return [member for member in self.members if not member.chunk.sequence.dropped]

    def wanting_logits(self) -> list[Member]:
        return [member for member in self.live() if member.chunk.logit_rows]

    def captures(self, site: str) -> bool:
        """In every layer."""
        return any(site in member.chunk.capture for member in self.members)

    def weights(self, block: LeasedBlock) -> Any:
        return block.weights(self.kernels, self.spec.rounded, self.device, self.spec.simulated)

    def flags_of(self, members: Iterable[Member]) -> Int[Array, "rows"]:
        """1 for each row that holds a token of these members."""
        flags = [0] * self.rows
        for member in members:
            flags[member.tokens] = [1] * len(member.chunk.ids)
        return integers(tuple(flags))

    def stack(self, arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
        """One array from each member's, on the host. Tokens are the axis before the last."""
        stacked = None
        for member, array in zip(self.members, arrays, strict=True):
            if stacked is None:
                stacked = np.zeros((*array.shape[:-2], self.rows, array.shape[-1]), self.spec.dtype)
            stacked[..., member.tokens, :] = array[..., : len(member.chunk.ids), :]
        assert stacked is not None
        return stacked

    def rows_of(self, member: Member, stacked: Any, axis: int = 0) -> Any:
        """A member's rows, with its padding. Nothing is copied."""
        if len(self.members) == 1:
            return stacked
        return np.asarray(stacked)[(slice(None),) * axis + (slice(member.start, member.start + member.rows),)]


def segments_of(members: Sequence[Member]) -> Segments:
    """Of members that have equally many rows."""
    return Segments(integers(tuple((member.start, len(member.chunk.ids)) for member in members)), members[0].rows)


def grouped(chunks: Iterable[Chunk]) -> Iterator[Group]:
    """The order stays, since a chunk may go on from the state of the one before."""
    members: list[Member] = []
    for chunk in chunks:
        rows = min(chunk.rows, _stacked_rows(chunk, len(chunk.ids)))
        start = members[-1].start + members[-1].rows if members else 0
        if members and (_kind(chunk) != _kind(members[0].chunk) or start + rows > _sizes(chunk)[-1]):
            yield _group_of(members)
            members = []
            start = 0
        members.append(Member(chunk, start, rows))
    if members:
        yield _group_of(members)


def _group_of(members: list[Member]) -> Group:
    first = members[0].chunk
    rows = _stacked_rows(first, members[-1].start + members[-1].rows)
    return Group(tuple(members), rows, first.sequence.spec, first.is_decoding, first.sequence.device)


def _kind(chunk: Chunk) -> tuple[Any, ...]:
    spec = chunk.sequence.spec
    return _sizes(chunk), spec.numerics, spec.backend, spec.rounded, spec.simulated, spec.cpu, chunk.sequence.device


def _sizes(chunk: Chunk) -> tuple[int, ...]:
    """The rows that its group may have. An edit need not keep a row's bits among other rows, so its chunk is alone."""
    spec = chunk.sequence.spec
    stacks = () if spec.edits else spec.backend.stacks_for(chunk.is_decoding)
    return stacks or (chunk.rows,)


def _stacked_rows(chunk: Chunk, rows: int) -> int:
    return next(size for size in _sizes(chunk) if size >= rows)
