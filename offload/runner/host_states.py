"""States that wait in host memory. A layer's states visit the GPU to attend, while the ones before them compute."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from kimi_k3.config import Config
from kimi_k3.mixers import MIXERS, State
from kimi_k3.offload.disk.buffers import allocate
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.cuda import Copies, Copy, Driver
from kimi_k3.offload.memory.footprint import LOADS_AHEAD, TURN_SIZES, most_in_a_turn
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.offload.runner.states import SequenceState, outline_of_state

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
    """Its arrays are NumPy's, in one pinned buffer. A pass reaches them only through the `Ferry` that is carrying."""

    def __init__(self, ferry: "Ferry", capacity: int, dtype: np.dtype[Any], layers: Iterable[State]) -> None:
        """The `layers` may be on the GPU, and are taken one at a time."""
        self._ferry = ferry
        self.dtype = dtype
        self._fill(capacity, layers)

    def take(self, chunk: Chunk, layer: int) -> State:
        return self._ferry.take(chunk, layer)

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        self._ferry.put(chunk, layer, state)

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._fill(capacity, (state.grown(capacity) for state in self.layers))

    def on_device(self) -> SequenceState:
        return SequenceState(jax.block_until_ready(self._ferry.driver.put(self.layers)))

    def _fill(self, capacity: int, layers: Iterable[State]) -> None:
        driver = self._ferry.driver
        layout = _layout_of(self._ferry.config, capacity, self.dtype)
        buffer = allocate(layout.nbytes)
        driver.pin(buffer)
        filled = []
        for state, outline, extents in zip(layers, layout.outlines, layout.extents, strict=True):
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
        self.layers = filled
        self.capacity = capacity
        self.extents = layout.extents
        self.address = buffer.ctypes.data


class Visitor(NamedTuple):
    """A sequence's part in a pass."""

    sequence: Sequence
    home: HostState
    start: int  # its first position
    stop: int


class Load(NamedTuple):
    """States of one layer that cross the link together."""

    layer: int
    visitors: list[Visitor]
    states: list[State]  # on the GPU
    copies: Copies | None = None  # once they have been started


class Ferry:
    """Brings states to the GPU in the order in which a pass will ask for them, and takes them back.

    The driver copies straight into and out of the arrays that `attend` takes, so no program differs from a plain one.
    """

    def __init__(self, config: Config, driver: Driver, traffic: Traffic) -> None:
        """`config` has only the layers that are open."""
        self.config = config
        self.driver = driver
        self._traffic = traffic

    @contextlib.contextmanager
    def carrying(self, chunks: Iterable[Chunk], homes: dict[Any, HostState]) -> Iterator[None]:
        """For one pass over these chunks. Afterwards the states of the sequences in `homes` are back there."""
        self._visitors: dict[Sequence, Visitor] = {}
        for chunk in (chunk for chunk in chunks if chunk.sequence in homes):
            first = Visitor(chunk.sequence, homes[chunk.sequence], chunk.position, chunk.stop)
            self._visitors[chunk.sequence] = self._visitors.get(chunk.sequence, first)._replace(stop=chunk.stop)
        self._unsent = self._empty_loads()
        self._empty: Load | None = None  # made a step before it is filled, so that nobody waits for its zeros
        self._coming: deque[Load] = deque()
        self._arrived: deque[tuple[Sequence, int, State]] = deque()
        self._between_chunks: dict[tuple[Sequence, int], State] = {}
        self._leaving: deque[Load] = deque()  # the last is still being gathered
        try:
            yield
            self._send_home(keep=0)
        finally:
            for load in (*self._coming, *self._leaving):
                if load.copies:
                    load.copies.wait()
            del self._visitors, self._unsent, self._empty, self._coming, self._arrived, self._leaving
            del self._between_chunks

    def take(self, chunk: Chunk, layer: int) -> State:
        """The states of sequences that have been dropped are passed over."""
        if chunk.position > self._visitors[chunk.sequence].start:
            return self._between_chunks.pop((chunk.sequence, layer))
        while True:
            if not self._arrived:
                self._receive()
            sequence, of_layer, state = self._arrived.popleft()
            if sequence is chunk.sequence and of_layer == layer:
                return state

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        visitor = self._visitors[chunk.sequence]
        if chunk.stop < visitor.stop:
            self._between_chunks[chunk.sequence, layer] = state
            return
        last = self._leaving[-1] if self._leaving else None
        if not (last and last.layer == layer and self._has_room(last.visitors, visitor, layer)):
            self._send_home(keep=1)
            self._leaving.append(last := Load(layer, [], []))
        last.visitors.append(visitor)
        last.states.append(state)

    def _has_room(self, load: list[Visitor], visitor: Visitor, layer: int) -> bool:
        """The states of a load have one size."""
        size = _bytes_of(visitor, layer)
        return size == _bytes_of(load[0], layer) and len(load) < most_in_a_turn(size)

    def _empty_loads(self) -> Iterator[Load]:
        for layer in range(self.config.layers):
            together: list[Visitor] = []
            for visitor in self._visitors.values():
                if together and not self._has_room(together, visitor, layer):
                    yield self._empty_load(layer, together)
                    together = []
                together.append(visitor)
            if together:
                yield self._empty_load(layer, together)

    def _empty_load(self, layer: int, visitors: list[Visitor]) -> Load:
        home = visitors[0].home
        count = next(size for size in TURN_SIZES if size >= len(visitors))
        capacity = home.layers[layer].capacity or 0
        states = empty_states(self.config, self.config.mixers[layer], capacity, home.dtype, count)
        return Load(layer, visitors, states[: len(visitors)])

    def _receive(self) -> None:
        while len(self._coming) <= LOADS_AHEAD and (load := self._empty or next(self._unsent, None)):
            self._empty = next(self._unsent, None)
            self._coming.append(self._started(load, to_gpu=True))
        load = self._coming[0]
        assert load.copies
        load.copies.wait()
        self._coming.popleft()
        sequences = (visitor.sequence for visitor in load.visitors)
        self._arrived.extend(zip(sequences, itertools.repeat(load.layer), load.states))

    def _send_home(self, keep: int) -> None:
        """Start the load that has been gathered, and wait until only so many are under way."""
        if self._leaving:
            self._leaving[-1] = self._started(self._leaving[-1], to_gpu=False)
        while len(self._leaving) > keep:
            assert self._leaving[0].copies
            self._leaving[0].copies.wait()
            self._leaving.popleft()

    def _started(self, load: Load, to_gpu: bool) -> Load:
        """Of an array with a row for each position, only the earlier rows come, and only the new ones go back."""
        copies = []
        for visitor, state in zip(load.visitors, load.states, strict=True):
            first, stop = (0, visitor.start) if to_gpu else (visitor.start, visitor.stop)
            for array, extent in zip(jax.tree.leaves(state), visitor.home.extents[load.layer], strict=True):
                skipped = first * extent.row_bytes
                size = min(extent.nbytes, stop * extent.row_bytes) - skipped if extent.row_bytes else extent.nbytes
                if size > 0:
                    copies.append(Copy(array, skipped, visitor.home.address + extent.offset + skipped, size))
        self._traffic.state_link_bytes += sum(copy.nbytes for copy in copies)
        return load._replace(copies=self.driver.start_copies(copies, to_gpu))


@compiled(static_argnums=(0, 1, 2, 3, 4))
def empty_states(config: Config, mixer: str, capacity: int, dtype: np.dtype[Any], count: int) -> list[State]:
    return [MIXERS[mixer].init_state(config, capacity, dtype) for _ in range(count)]


def _bytes_of(visitor: Visitor, layer: int) -> int:
    return sum(extent.nbytes for extent in visitor.home.extents[layer])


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
