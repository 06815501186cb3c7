"""A long text as rows of bounded size: a text file, or the rows that `--join` makes into one.

The slices end where the tokenizer cuts a text anyway, so they have the ids of the whole.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.conversations import Chat
from kimi_k3.experiments.corpus.rows import Row
from kimi_k3.text.tokenizer import MAX_SLICE

SEPARATOR = "\n\n"  # between joined texts. Ids have nothing between them


class Slicer:
    """Takes pieces of text, or of ids, and gives rows like `first`."""

    def __init__(self, first: Row) -> None:
        self.first = first
        self._pieces: list[Any] = []
        self._size = 0
        self._goes_on = False

    def add(self, piece: Any) -> list[Row]:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size <= MAX_SLICE:
            return []
        held = self._held()
        *starts, last = range(0, len(held), MAX_SLICE)
        self._pieces = [held[last:]]
        self._size = len(held) - last
        return [self._row(held[start : start + MAX_SLICE], has_more=True) for start in starts]

    def last(self) -> Row:
        return self._row(self._held(), has_more=False)

    def _held(self) -> Any:
        return "".join(self._pieces) if isinstance(self.first.content, str) else np.concatenate(self._pieces)

    def _row(self, content: Any, has_more: bool) -> Row:
        row = replace(self.first, content=content, goes_on=self._goes_on, has_more=has_more)
        self._goes_on = True
        return row


def sliced(like: Row, pieces: Iterable[str]) -> Iterator[Row]:
    slicer = Slicer(like)
    for piece in pieces:
        yield from slicer.add(piece)
    yield slicer.last()


def joined(rows: Iterable[Row]) -> Iterator[Row]:
    """Each domain's rows as one text, the empty ones too. Another group begins another text."""
    slicers: dict[str, Slicer] = {}
    for row in rows:
        if isinstance(row.content, Chat) or row.images or row.prompt or row.scored is not None:
            raise K3Error(
                f"{row.source}: --join is for plain texts or ids, and this row has turns, a prompt, a mask or images."
            )
        slicer = slicers.get(row.domain)
        if slicer and (type(row.content), row.group) != (type(slicer.first.content), slicer.first.group):
            if row.is_blank and row.group is None:
                continue
            yield slicers.pop(row.domain).last()
        if row.domain not in slicers:
            slicers[row.domain] = Slicer(replace(row, source=f"{row.source} and on"))
        elif isinstance(row.content, str) and not row.goes_on:
            yield from slicers[row.domain].add(SEPARATOR)
        yield from slicers[row.domain].add(row.content)
    for slicer in slicers.values():
        yield slicer.last()
