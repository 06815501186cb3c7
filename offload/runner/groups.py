"""Chunks that go through the layers together. Their rows are packed, so they meet each weight in one product."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from kimi_k3.fixed_shape import FixedShape
from kimi_k3.kernels import Kernels
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.frozen_edits import FrozenEdits
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.sites import At, ForRows, Lengths


@dataclass(frozen=True, eq=False)
class Member:
    """A chunk's place in its group."""

    chunk: Chunk
    start: int

    @cached_property
    def tokens(self) -> slice:
        return slice(self.start, self.start + len(self.chunk.ids))

    def k_in(self, layer: int) -> int:
        """How many experts each of its tokens chooses."""
        k = (self.chunk.routes_from or self.chunk).sequence.spec.policy_in(layer).k
        assert k
        return k


Members = tuple[Member, ...]


@dataclass(frozen=True, eq=False)
class Group:
    """Which rows belong to which chunk. The chunks are consecutive and of one kind; their policies may differ."""

    members: Members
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

    @property
    def chunk_rows(self) -> int:
        """That a user's function is given."""
        return self.members[0].chunk.rows

    def shape(self, calls_back: bool = False) -> FixedShape:
        """In which a function that treats each token by itself meets its rows. A callback cannot be mapped."""
        return FixedShape(self.chunk_rows, self.backend.decoding_copies if self.is_decoding and not calls_back else 1)

    def live(self) -> Members:
        """The members whose sequences have not been dropped. The others' rows stay, and nothing is made of them."""
        return tuple(member for member in self.members if not member.chunk.sequence.dropped)

    def wanting_logits(self) -> list[Member]:
        return [member for member in self.live() if member.chunk.logit_rows]

    @cached_property
    def captures(self) -> set[frozenset[str]]:
        """The members' distinct sets of sites."""
        return {member.chunk.capture for member in self.members if member.chunk.capture}

    def weights(self, block: LeasedBlock) -> Any:
        return block.weights(self.kernels, self.spec.changes, self.device)

    @cached_property
    def by_edits(self) -> dict[FrozenEdits, Members]:
        """The members that have any."""
        found: dict[FrozenEdits, Members] = {}
        for member in self.members:
            if edits := member.chunk.sequence.spec.edits:
                found[edits] = (*found.get(edits, ()), member)
        return found

    def edits_in(self, layer: int) -> dict[str, tuple[Any, ...]]:
        """By site. If the members differ, each has its edits in its own rows, in few lengths so that few programs
        compile.
        """
        if self.by_edits.get(self.spec.edits) == self.members:
            return self.spec.edits.by_rows[self.chunk_rows].get(layer, {})
        by_site = defaultdict(list)
        for edits, members in self.by_edits.items():
            for site, functions in edits.by_rows[self.chunk_rows].get(layer, {}).items():
                by_site[site].append(ForRows(self.flags_of(members), functions))
        for each in by_site.values():
            each.sort(key=lambda edit: [function.program.digest for function in edit.functions])
            each += [each[-1]._replace(flags=self.flags_of(()))] * (power_of_two(len(each)) - len(each))
        return {site: tuple(each) for site, each in by_site.items()}

    def flags_of(self, members: Members) -> Int[Array, "rows"]:
        """1 for each row that holds a token of these members."""
        if members not in self._flags:
            self._flags[members] = self.on_device(self.by_row(member in members for member in self.members))
        return self._flags[members]

    def on_device(self, column: NDArray[np.int32]) -> Int[Array, "rows"]:
        """A decoding group's are the same step after step, so they are kept."""
        return integers(tuple(column.tolist())) if self.is_decoding else jax.device_put(column)

    def at(self, layer: int) -> At:
        return At(integers(layer), *self._positions_and_tokens)

    @cached_property
    def lengths(self) -> Lengths:
        """Of each row's sequence."""
        each = [member.chunk.sequence.lengths or Lengths(0, 0) for member in self.members]
        return Lengths(*jax.device_put([self.by_row(column) for column in zip(*each, strict=True)]))

    def by_row(self, values: Iterable[Any], padding: int = 0) -> NDArray[np.int32]:
        """From an integer for each member, or one for each of its tokens."""
        column = np.full(self.rows, padding, np.int32)
        for member, value in zip(self.members, values, strict=True):
            column[member.tokens] = value
        return column

    def stack(self, arrays: Iterable[Any]) -> NDArray[Any]:
        """One array from each member's, on the host. Tokens are the axis before the last."""
        stacked = None
        for member, array in zip(self.members, map(np.asarray, arrays), strict=True):
            if stacked is None:
                stacked = np.zeros((*array.shape[:-2], self.rows, array.shape[-1]), self.spec.dtype)
            stacked[..., member.tokens, :] = array[..., : len(member.chunk.ids), :]
        assert stacked is not None
        return stacked

    @cached_property
    def _flags(self) -> dict[Members, Array]:
        return {}

    @cached_property
    def _positions_and_tokens(self) -> list[Int[Array, "rows"]]:
        chunks = [member.chunk for member in self.members]
        positions = self.by_row(np.arange(chunk.position, chunk.stop) for chunk in chunks)
        return jax.device_put([positions, self.by_row(chunk.ids for chunk in chunks)])


def grouped(chunks: Iterable[Chunk], most_rows: int) -> Iterator[Group]:
    """In their order."""
    for run in _of_one_kind(chunks):
        first, left = run[0], iter(run)
        spec = first.sequence.spec
        packing = spec.backend.packing(first.rows, most_rows)
        for count, rows in packing.fill(len(chunk.ids) for chunk in run):
            taken = list(islice(left, count))
            starts = accumulate((packing.rows_of(len(chunk.ids)) for chunk in taken), initial=0)
            members = tuple(map(Member, taken, starts))
            yield Group(members, rows, taken[0].sequence.spec, first.is_decoding, first.sequence.device)


def kind_of(spec: RunSpec) -> Hashable:
    """Sequences of one kind can share a group. An edit's shape may follow k."""
    edits: Hashable = (spec.edits.digest, spec.top_k) if spec.edits else None
    if spec.edits_vary and not spec.edits.calls_back:  # a callback would be called for other prompts' tokens
        edits = spec.top_k
    return spec.numerics, spec.backend, spec.changes, spec.cpu_in_decoding, spec.index_k, edits


def _of_one_kind(chunks: Iterable[Chunk]) -> Iterator[Sequence[Chunk]]:
    run: list[Chunk] = []
    last_kind = None
    for chunk in chunks:
        kind = kind_of(chunk.sequence.spec), chunk.rows, chunk.sequence.device
        if run and (kind != last_kind or chunk.begins_group):
            yield run
            run = []
        run.append(chunk)
        last_kind = kind
    if run:
        yield run
