"""How chunks are laid end to end in groups. It is a function of their lengths, so the memory plan can count with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

MOST_MEMBERS = 32  # of a group. It bounds the states that are in use at once


class Filled(NamedTuple):
    """A group."""

    members: int
    rows: int  # with its padding


@dataclass(frozen=True)
class Packing:
    sizes: tuple[int, ...]  # the rows that a group may have. There are few, so that few programs compile
    step: int = 1  # a chunk begins at a multiple of this

    def rows_of(self, tokens: int) -> int:
        """That a chunk takes up."""
        return tokens + -tokens % self.step

    def fill(self, lengths: Iterable[int]) -> Iterator[Filled]:
        """Chunks of these lengths keep their order, since one may go on from the state of the one before."""
        members = used = 0
        for rows in map(self.rows_of, lengths):
            if members == MOST_MEMBERS or used + rows > self.sizes[-1]:
                yield Filled(members, self._size_for(used))
                members = used = 0
            members += 1
            used += rows
        if members:
            yield Filled(members, self._size_for(used))

    def rows_for(self, lengths: Iterable[int]) -> int:
        return sum(group.rows for group in self.fill(lengths))

    def _size_for(self, used: int) -> int:
        return next(size for size in self.sizes if size >= used)


def chunk_lengths(tokens: int, chunk_rows: int) -> list[int]:
    """Of a sequence that is cut from its beginning."""
    whole, rest = divmod(tokens, chunk_rows)
    return [chunk_rows] * whole + [rest] * bool(rest)
