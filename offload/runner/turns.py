"""A group's calls of `attend`. One is enough, unless a chunk needs the state that another of the group leaves."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax

from kimi_k3.config import Config
from kimi_k3.mixers import State
from kimi_k3.mixers.interface import States
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.memory.footprint import capacity_for, most_in_a_turn, turn_size
from kimi_k3.offload.runner.batch import Chunk, has_queries
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.groups import Group, Member, Members
from kimi_k3.offload.runner.states import Slot, Stack, StateStore, empty_state
from kimi_k3.segments import Segments, Stacked


class Segment(NamedTuple):
    """Consecutive chunks of one sequence, with no padding between them."""

    members: Members

    @property
    def first(self) -> Chunk:
        return self.members[0].chunk

    @property
    def last(self) -> Chunk:
        return self.members[-1].chunk

    @property
    def is_whole(self) -> bool:
        """Whether it needs no state: none comes before it, and none is wanted after it."""
        return self.first.position == 0 and self.last.is_last and not has_queries(self.first.capture)

    @property
    def place(self) -> tuple[int, int]:
        return self.members[0].start, self.last.stop - self.first.position


_LEVELS = weakref.WeakKeyDictionary[Group, list[list[Segment]]]()  # which every layer asks for


class Turn(NamedTuple):
    """Segments that attend in one call."""

    parts: list[Segment]
    segments: Segments  # with empty ones up to one of TURN_SIZES
    states: States | Stacked  # likewise
    slots: tuple[Slot, ...] = ()  # of each part, if its state lies in a stack

    @property
    def members(self) -> Members:
        return tuple(member for part in self.parts for member in part.members)


class Spares:
    """States for the empty segments of a turn. `attend` takes their memory and gives it back, so they are kept."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Hashable, list[State]]] = {}  # for each mixer, of the form that it last asked for

    def take(self, config: Config, call: GroupCall, capacity: int | None, count: int) -> list[State]:
        group, mixer = call.group, config.mixers[call.layer]
        form = capacity, group.spec.dtype, group.device
        if self._kept.get(mixer, (None,))[0] != form:
            self._kept[mixer] = form, []
        _, kept = self._kept[mixer]
        return [kept.pop() if kept else _empty(config, call, capacity or 0) for _ in range(count)]

    def put(self, mixer: str, states: list[State]) -> None:
        self._kept[mixer][1].extend(states)

    def clear(self) -> None:
        self._kept.clear()


class Turns:
    """Takes each turn's states from a store, once the turns before it have put theirs back.

    Without `spares`, a segment that has a state attends alone.
    """

    def __init__(self, config: Config, call: GroupCall, store: StateStore, spares: Spares | None) -> None:
        self._config = config
        self._call = call
        self._store = store
        self._spares = spares

    def __iter__(self) -> Iterator[Turn]:
        live = set(self._call.live)
        for level in _levels(self._call.group):
            parts = [part for part in level if part.members[0] in live]
            whole = [part for part in parts if part.is_whole]
            if whole and (len(whole) == len(parts) or not self._spares):
                yield Turn(whole, self._table(_places(whole), turn_size(len(whole))), None)
                parts = [part for part in parts if not part.is_whole]
            yield from self._with_states(parts)

    def put(self, turn: Turn, states: States | Stacked) -> None:
        """The states after a turn."""
        if states is None:
            return
        if isinstance(states, Stacked):
            turn.slots[0].stack.states = states
            states = list(turn.slots)
        for part, state in zip(turn.parts, states, strict=False):
            if not part.is_whole:
                self._store.put(part.last, self._call.layer, state)
        if self._spares and (unused := states[len(turn.parts) :]):
            self._spares.put(self._config.mixers[self._call.layer], unused)

    def _with_states(self, parts: list[Segment]) -> Iterator[Turn]:
        """The states of a turn have one capacity, or lie in one stack."""
        alike: dict[Any, list[tuple[Segment, State]]] = defaultdict(list)
        stacks: dict[Stack, dict[Slot, Segment]] = defaultdict(dict)
        for part in parts:
            state = self._take(part)
            is_alone = not self._spares or has_queries(part.first.capture)
            if isinstance(state, Slot):
                stacks[state.stack][state] = part
            else:
                alike[part if is_alone else state.capacity].append((part, state))
        for stack, by_slot in stacks.items():
            places = {slot.number: part.place for slot, part in by_slot.items()}
            yield Turn(list(by_slot.values()), self._table(places, stack.size), stack.states, tuple(by_slot))
        for left in alike.values():
            state_bytes = sum(array.nbytes for array in jax.tree.leaves(left[0][1])) if left[1:] else 0
            most = most_in_a_turn(state_bytes)
            while left:
                some, states = map(list, zip(*left[:most], strict=True))
                del left[:most]
                size = turn_size(len(some))
                if self._spares and size > len(some):
                    states += self._spares.take(self._config, self._call, states[0].capacity, size - len(some))
                yield Turn(some, self._table(_places(some), size), states)

    def _take(self, part: Segment) -> State:
        if part.is_whole:
            return _empty(self._config, self._call, capacity_for(part.last.stop))
        return self._store.take(part.first, self._call.layer)

    def _table(self, places: dict[int, tuple[int, int]], size: int) -> Segments:
        return _table(self._call.group, places, size)


def policy_turns(group: Group, members: Members) -> Iterator[tuple[list[Segment], Segments]]:
    """Likewise for these members' routing, if their policy has a state."""
    for level in _levels(group):
        if parts := [part for part in level if part.members[0] in members]:
            yield parts, _table(group, _places(parts), turn_size(len(parts)))


def _table(group: Group, places: dict[int, tuple[int, int]], size: int) -> Segments:
    """The other segments are empty, and their states stay as they are."""
    table = tuple(places.get(number, (0, 0)) for number in range(size))
    return Segments(group.rows, integers(table), group.is_decoding)


def _places(parts: list[Segment]) -> dict[int, tuple[int, int]]:
    return {number: part.place for number, part in enumerate(parts)}


def _empty(config: Config, call: GroupCall, capacity: int) -> State:
    return empty_state(config, call.layer, capacity, call.group.spec.dtype)


def _levels(group: Group) -> list[list[Segment]]:
    """A segment comes a level after the one whose state it goes on from, as a draft's token or a task's choice does."""
    if group in _LEVELS:
        return _LEVELS[group]
    _LEVELS[group] = levels = list[list[Segment]]()
    reached: dict[Any, int] = {}
    for part in _segments(group.members):
        sequence = part.first.sequence
        reached[sequence] = level = 1 + reached.get(sequence, reached.get(sequence.continues, -1))
        if level == len(levels):
            levels.append([])
        levels[level].append(part)
    return levels


def _segments(members: Members) -> Iterator[Segment]:
    run: list[Member] = []
    for member in members:
        if run and not _goes_on(run[-1].chunk, member.chunk):
            yield Segment(tuple(run))
            run = []
        run.append(member)
    yield Segment(tuple(run))


def _goes_on(chunk: Chunk, following: Chunk) -> bool:
    """After a full chunk, the kernels give the same bits whether or not they stop there."""
    is_full = len(chunk.ids) == chunk.rows > 1 and not chunk.is_marked
    if not is_full or following.sequence is not chunk.sequence:
        return False
    return not (has_queries(chunk.capture) or has_queries(following.capture))
