"""The logits of a pass up, where its groups have them. Each sequence's are replaced by the gradient of its metric."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from kimi_k3.offload.backends.pools import get_rows, put_rows
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner.batch import Sequence
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.reverse.tape import Keeper

Pieces = list[list[Any]]  # of a sequence's [tokens, vocabulary]: for each run of tokens, each slice of the vocabulary


class PackedLogits:
    """Those of padding are zeros, as its gradient must be."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._slices: dict[Group, list[Any]] = {}
        self._rows: dict[Sequence, dict[Group, range]] = defaultdict(dict)

    def add_slice(self, group: Group, logits: Float[Array, "rows tokens"]) -> None:
        if group not in self._slices:
            self._slices[group] = []
            for member in group.members:  # a sequence's are consecutive, since all but its last chunk are full
                rows = self._rows[member.chunk.sequence]
                rows[group] = range(rows[group].start if group in rows else member.start, member.tokens.stop)
        self._slices[group].append(self._keeper.keep(logits))

    def replace(self, sequence: Sequence, function: Callable[[Pieces], Pieces]) -> None:
        places = self._rows[sequence].items()
        found = function([[_take(array, rows) for array in self._slices[group]] for group, rows in places])
        for (group, rows), pieces in zip(places, found, strict=True):
            pairs = zip(self._slices[group], pieces, strict=True)
            self._slices[group] = [_put(array, rows, piece) for array, piece in pairs]

    def pop_slice(self) -> list[Any]:
        """Each group's first."""
        return [slices.pop(0) for slices in self._slices.values()]


def _take(array: Any, rows: range) -> Any:
    if isinstance(array, np.ndarray):
        return array[rows.start : rows.stop]
    return array if len(rows) == len(array) else get_rows(array, integers(rows.start), len(rows))


def _put(array: Any, rows: range, piece: Array) -> Any:
    if isinstance(array, np.ndarray):
        array[rows.start : rows.stop] = piece
        return array
    return piece if len(rows) == len(array) else put_rows(array, piece, integers(rows.start))
