"""States that wait in host memory. A layer's states visit the GPU to attend, while the ones before them compute."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.config import Config
from kimi_k3.mixers import MIXERS, State
from kimi_k3.offload.disk.buffers import allocate
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.cuda import Copies, Copy
from kimi_k3.offload.machine.packing import MOST_MEMBERS
from kimi_k3.offload.memory.footprint import LOADS_AHEAD, LOADS_BEHIND, most_in_a_turn, turn_size
from kimi_k3.offload.paging.link import Link
from kimi_k3.offload.runner.batch import Chunk, Sequence, has_queries
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.states import SequenceState, Slot, Stack, outline_of_state
from kimi_k3.segments import Stacked

ALIGNMENT = 256  # of each array in a sequence's buffer


class Extent(NamedTuple):
    """Where one of a state's arrays lies in its sequence's buffer."""

    offset: int
    nbytes: int
    row_bytes: int  # if it has a row for each position; otherwise 0


class Layout(NamedTuple):
    outlines: list[State]  # for each layer
    extents: list[list[Extent]]  # likewise
    nbytes: int


class HostState(SequenceState):
    """Its arrays are NumPy's, in one pinned buffer. A pass reaches them only through the `Ferry` that is carrying.

    The states of a routing policy are small, and stay on the GPU.
    """

    def __init__(self, ferry: "Ferry", capacity: int, dtype: np.dtype[Any], layers: Iterable[State]) -> None:
        """The `layers` may be on the GPU, and are taken one at a time."""
        self._ferry = ferry
        self.dtype = dtype
        self._fill(capacity, layers)

    def take(self, chunk: Chunk, layer: int) -> State:
        return self._ferry.take(chunk, layer) if layer < len(self.extents) else self.layers[layer]

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        """A stack has changed in place."""
        if layer >= len(self.extents):
            self.layers[layer] = state

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._fill(capacity, (state.grown(capacity) for state in self.layers))

    def on_device(self) -> SequenceState:
        return SequenceState(jax.block_until_ready(self._ferry.link.put(self.layers)))

    def _fill(self, capacity: int, layers: Iterable[State]) -> None:
        driver = self._ferry.link.driver
        assert driver
        layout = _layout_of(self._ferry.config, capacity, self.dtype)
        buffer = allocate(layout.nbytes)
        driver.pin(buffer)
        filled, left = [], iter(layers)
        for outline, extents, state in zip(layout.outlines, layout.extents, left, strict=False):
            leaves, structure = jax.tree.flatten(outline)
            views = [
                buffer[extent.offset :][: extent.nbytes].view(leaf.dtype).reshape(leaf.shape)
                for leaf, extent in zip(leaves, extents, strict=True)
            ]
            for array, view in zip(jax.tree.leaves(state), views, strict=True):
                if isinstance(array, np.ndarray):
                    view[...] = array
                elif view.size:
                    driver.read(array, view)
            filled.append(jax.tree.unflatten(structure, views))
        self.layers = [*filled, *left]
        self.capacity = capacity
        self.extents = layout.extents
        self.address = buffer.ctypes.data


class Visitor(NamedTuple):
    """A sequence's part in a pass."""

    sequence: Sequence
    home: HostState
    start: int  # its first position
    stop: int
    first_group: int  # by their numbers in the pass
    last_group: int


@dataclass(eq=False)
class Load(Stack):
    """States of one layer that cross the link together."""

    layer: int
    visitors: list[Visitor]
    copies: Copies | None = None  # the latest that were started

    @property
    def end(self) -> tuple[int, int]:
        """The last layer and group that need it."""
        return self.layer, max(visitor.last_group for visitor in self.visitors)


class Ferry:
    """Brings states to the GPU in the order in which a pass will ask for them, and takes them back.

    They are stacked there, since the host's time goes by the number of arrays. The driver copies each state straight
    into its place in a stack, and out of it.
    """

    def __init__(self, config: Config, link: Link) -> None:
        """`config` has only the layers that are open."""
        self.config = config
        self.link = link

    @contextlib.contextmanager
    def carrying(self, groups: list[Group], homes: dict[Any, HostState]) -> Iterator[None]:
        """For one pass over these groups. Afterwards the states of the sequences in `homes` are back there."""
        self._group_of = {member.chunk: number for number, group in enumerate(groups) for member in group.members}
        self._unsent = self._empty_loads(list(_parties(self._group_of, homes)))
        self._empty: Load | None = None  # made a step before it is filled, so that nobody waits for its zeros
        self._coming: deque[Load] = deque()
        self._in_use: dict[Load, tuple[int, int]] = {}  # each with its end
        self._slots: dict[tuple[Sequence, int], Slot] = {}
        self._done: deque[Load] = deque()
        self._leaving: deque[Load] = deque()
        try:
            yield
            self._done += self._in_use
            self._send_home(computing=0, leaving=0)
        finally:
            for load in (*self._coming, *self._leaving):
                _wait_for(load)
            del self._group_of, self._unsent, self._empty, self._coming, self._in_use, self._slots, self._done
            del self._leaving

    def take(self, chunk: Chunk, layer: int) -> Slot:
        while (chunk.sequence, layer) not in self._slots:
            self._let_go(before=(layer, self._group_of[chunk]))
            self._receive()
        return self._slots[chunk.sequence, layer]

    def _empty_loads(self, parties: list[list[Visitor]]) -> Iterator[Load]:
        """The states of a load have one capacity, and make one turn."""
        config = self.config
        for layer, party in itertools.product(range(config.layers), parties):
            alike: dict[int | None, list[Visitor]] = {}
            for visitor in party:
                alike.setdefault(visitor.home.layers[layer].capacity, []).append(visitor)
            for capacity, visitors in alike.items():
                home = visitors[0].home
                most = most_in_a_turn(sum(extent.nbytes for extent in home.extents[layer]))
                for some in (visitors[start : start + most] for start in range(0, len(visitors), most)):
                    size = turn_size(len(some))
                    states = empty_stack(config, config.mixers[layer], capacity or 0, home.dtype, size)
                    yield Load(states, size, layer, some)

    def _receive(self) -> None:
        while len(self._coming) <= LOADS_AHEAD and (load := self._empty or next(self._unsent, None)):
            self._empty = next(self._unsent, None)
            self._start(load, to_gpu=True)
            self._coming.append(load)
        _wait_for(self._coming[0])
        load = self._coming.popleft()
        self._in_use[load] = load.end
        self._slots |= {(visitor.sequence, load.layer): Slot(load, n) for n, visitor in enumerate(load.visitors)}

    def _let_go(self, before: tuple[int, int]) -> None:
        for load in [load for load, end in self._in_use.items() if end < before]:
            del self._in_use[load]
            self._done.append(load)
            for visitor in load.visitors:
                del self._slots[visitor.sequence, load.layer]
        self._send_home(computing=1, leaving=LOADS_BEHIND)

    def _send_home(self, computing: int, leaving: int) -> None:
        """Until only so many of the loads that are done with stay for now, and so many are under way."""
        while len(self._done) > computing:
            self._start(self._done[0], to_gpu=False)
            self._leaving.append(self._done.popleft())
        while len(self._leaving) > leaving:
            _wait_for(self._leaving[0])
            self._leaving.popleft()

    def _start(self, load: Load, to_gpu: bool) -> None:
        """Of an array with a row for each position, only the earlier rows come, and only the new ones go back."""
        copies = []
        for place, array in enumerate(jax.tree.leaves(load.states)):
            pieces = []
            for number, (_, home, start, stop, _, _) in enumerate(load.visitors):
                offset, size, row_bytes = home.extents[load.layer][place]
                first = 0 if to_gpu else start * row_bytes
                end = min(size, (start if to_gpu else stop) * row_bytes) if row_bytes else size
                if first < end:
                    pieces.append((number * size + first, home.address + offset + first, end - first))
            copies.append(Copy(array, pieces))
        load.copies = self.link.copy_states(copies, to_gpu)


def _parties(group_of: dict[Chunk, int], homes: dict[Any, HostState]) -> Iterator[list[Visitor]]:
    """Sequences that may attend together. A party ends with a group, unless some of it go on in the next."""
    visitors: dict[Sequence, Visitor] = {}
    for chunk, number in group_of.items():
        if home := homes.get(chunk.sequence):
            first = visitors.get(chunk.sequence) or Visitor(chunk.sequence, home, chunk.position, 0, number, 0)
            visitors[chunk.sequence] = first._replace(stop=chunk.stop, last_group=number)
    loners = {chunk.sequence for chunk in group_of if has_queries(chunk.capture)}
    party: list[Visitor] = []
    for visitor in visitors.values():
        is_over = len(party) == MOST_MEMBERS or all(other.last_group < visitor.first_group for other in party[::-1])
        if party and (is_over or visitor.sequence in loners or party[0].sequence in loners):
            yield party
            party = []
        party.append(visitor)
    yield party


def _wait_for(load: Load) -> None:
    assert load.copies
    load.copies.wait()


@compiled(static_argnums=(0, 1, 2, 3, 4))
def empty_stack(config: Config, mixer: str, capacity: int, dtype: np.dtype[Any], size: int) -> Stacked:
    state = MIXERS[mixer].init_state(config, capacity, dtype)
    return Stacked(jax.tree.map(lambda array: jnp.broadcast_to(array, (size, *array.shape)), state))


@functools.lru_cache(64)
def _layout_of(config: Config, capacity: int, dtype: np.dtype[Any]) -> Layout:
    outlines = [outline_of_state(config, layer, capacity, dtype) for layer in range(config.layers)]
    extents: list[list[Extent]] = []
    offset = 0
    for outline in outlines:
        by_position = set(map(id, outline.by_position()))
        extents.append([])
        for leaf in jax.tree.leaves(outline):
            size = leaf.size * leaf.dtype.itemsize
            extents[-1].append(Extent(offset, size, size // leaf.shape[0] if id(leaf) in by_position else 0))
            offset += size + -size % ALIGNMENT
    return Layout(outlines, extents, offset)
