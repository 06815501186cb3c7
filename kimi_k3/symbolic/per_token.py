"""Whether a function treats each token by itself, as it must where its rows are a padded chunk or one decoded token.

It does if the rows of its result move along with those of its arguments, and the first is what that row gives alone.
On symbols, which differ in every element, that is a proof. Numbers decide only what symbols cannot follow.
"""

import contextlib
import functools
import hashlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.symbolic.interpreter import Interpreter, TooMuchWork
from kimi_k3.symbolic.staged import Staged, are_equal, differ
from kimi_k3.symbolic.values import Hashes, moved

MOST_ELEMENTS = 1 << 22  # of a symbolic array; a wider value gets fewer rows
WIDEST = 1 << 30  # bytes of a token's result. A chunk of wider ones takes over 128 GB, and is left to the memory plan
LONG_ROWS = 1031  # more than a chunk has, for what begins only at a later row, as `value.at[600:]` does
MOST_WORK_FOR_LONG = 500
PROBED_ROWS = 8  # that are also run alone

_passed: deque[str] = deque(maxlen=4096)


def require_per_token(
    stage: Callable[[int], Staged], rows: int, digest: str, ids: range, layers: Sequence[int], name: str, cure: str
) -> None:
    """`stage` traces the function for a number of rows. `digest` is of its program for `rows`, with the arrays."""
    stage = functools.cache(stage)
    if is_too_wide(stage(1)):
        return
    check = _Check(stage, rows, ids, layers)
    if (key := check.key(digest)) in _passed:
        return
    if not check.passes():
        raise refusal(name, cure)
    _passed.append(key)


def passes_at(stage: Callable[[int], Staged], rows: int, digest: str | None, ids: range, layers: Sequence[int]) -> bool:
    """For just that number of rows. Without a `digest` of the programs, the verdict is not kept."""
    if (key := f"{digest} {ids}") in _passed:
        return True
    passes = _Check(functools.cache(stage), rows, ids, layers, long_rows=0).passes()
    if passes and digest:
        _passed.append(key)
    return passes


def refusal(name: str, cure: str) -> K3Error:
    return K3Error(
        f"{name} does not treat each token by itself: its result for a token depends on the other rows, on the "
        "index of its row, or on how many rows there are. The paged model gives it a padded chunk of the prompt, "
        f"or one decoded token, so the result would be wrong. {cure} `forward`, for a model that fits in memory, "
        "gives a function all the rows at once."
    )


def is_too_wide(one_row: Staged) -> bool:
    return any(variable.aval.size * variable.aval.dtype.itemsize > WIDEST for variable in one_row.jaxpr.outvars)


def most_rows(one_row: Staged) -> int:
    """That can be followed on symbols."""
    return max(4, MOST_ELEMENTS // one_row.widest)


class _Check:
    def __init__(
        self, stage: Callable[[int], Staged], rows: int, ids: range, layers: Sequence[int], long_rows: int = LONG_ROWS
    ) -> None:
        self._stage = stage
        self._ids = ids
        self._layers = layers
        self._rows = min(rows, most_rows(stage(1)))
        self._long_rows = min(long_rows, most_rows(stage(1)))
        self._integers: set[int] = set()
        self._arithmetic: dict[int, set[Any]] = {}  # by rows
        self._is_complete = True
        self._work = 0

    def key(self, digest: str) -> str:
        """Of all that `passes` looks at."""
        key = hashlib.sha256(f"{digest} {self._ids} {self._long_rows}".encode())
        with contextlib.suppress(TooMuchWork):
            key.update(b"".join(hashes.tobytes() for hashes in self._hashes(1)))
        if self._can_trace(self._long_rows):
            key.update(str(self._stage(self._long_rows).jaxpr).encode())
        return key.hexdigest()

    def passes(self) -> bool:
        try:
            first = self._first_of_like_rows(self._rows)
            if first is None:
                return False
            is_long = self._long_rows > self._rows and self._work < MOST_WORK_FOR_LONG
            if is_long and self._can_trace(self._long_rows) and self._first_of_like_rows(self._long_rows) is None:
                return False
            if are_equal(first, self._hashes(1)):
                return self._is_complete or self._passes_on_numbers()
            # One row may get the same arithmetic in another order, as from `einsum`. Nearly as many rows do not.
            if self._arithmetic[1] != self._arithmetic[self._rows]:
                return False
            nearby = filter(self._can_trace, (self._rows - 1, self._rows + 1))
            if not any(are_equal(first, [hashes[:1] for hashes in self._hashes(rows)]) for rows in nearby):
                return False
        except TooMuchWork:
            pass
        return self._passes_on_numbers()

    def _can_trace(self, rows: int) -> bool:
        with contextlib.suppress(Exception):
            return bool(self._stage(rows))
        return False

    def _hashes(self, rows: int, shift: int = 0) -> list[Hashes]:
        """Of the result, for arguments whose rows are rolled by `shift`."""
        interpreter = Interpreter()
        staged = self._stage(rows)
        symbols = [moved(functools.partial(_rolled, shift), value) for value in staged.symbols(self._ids)]
        hashes = staged.hashes(interpreter, symbols)
        self._integers |= interpreter.integers
        self._arithmetic[rows] = interpreter.arithmetic
        self._is_complete &= interpreter.is_complete
        self._work = interpreter.work
        return hashes

    def _first_of_like_rows(self, rows: int) -> list[Hashes] | None:
        """The result's first row, if each of the others is the same function of the rows at and around it."""
        result = self._hashes(rows)
        are_alike = are_equal([_rolled(1, hashes) for hashes in result], self._hashes(rows, shift=1))
        return [hashes[:1].copy() for hashes in result] if are_alike else None

    def _passes_on_numbers(self) -> bool:
        staged = self._stage(self._rows)
        together = staged.compiled()
        alone = self._stage(1).compiled()
        for arguments in staged.probes(self._ids, self._layers, self._integers):
            if (result := together(arguments)) is None:
                continue
            if differ([_rolled(1, part) for part in result], together([_rolled(1, part) for part in arguments])):
                return False
            for row in np.linspace(0, self._rows - 1, PROBED_ROWS, dtype=int):
                if differ(rows_of([row], result), alone(rows_of([row], arguments))):
                    return False
        return True


def rows_of(rows: Any, arrays: Sequence[Any]) -> list[Any]:
    return [array[rows] if array.shape else array for array in arrays]


def _rolled(shift: int, array: Any) -> Any:
    return np.roll(array, shift, axis=0) if shift and array.shape else array
