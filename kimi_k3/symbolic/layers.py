"""Whether a function does with a traced layer what it does with the Python number.

If so, one program serves all layers. It does not if it puts the layer into a text, or asks for its type.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from kimi_k3.sites import At, Values
from kimi_k3.symbolic.interpreter import Interpreter, TooMuchWork
from kimi_k3.symbolic.staged import Staged, are_equal, differ

FOLDING_TOLERANCE = 1e-6  # Python multiplies the layer by a float in float64, and a program in float32


class _ReadingAt(At):
    """It has the values of the sites that an edit reads."""

    values: Any = Values()


class _NumberAt(_ReadingAt):
    """Its layer is a Python number, and stays one inside a user's `jit` or `vmap`."""


def _made(kind: type[_ReadingAt], layer: Any, positions: Any, tokens: Any, values: Mapping[str, Any]) -> Any:
    at = kind(layer, positions, tokens)
    at.values = Values(values)
    return at


jax.tree_util.register_pytree_node(
    _ReadingAt, lambda at: ((*at, dict(at.values)), None), lambda _, parts: _made(_ReadingAt, *parts)
)
jax.tree_util.register_pytree_node(
    _NumberAt, lambda at: ((*at[1:], dict(at.values)), at.layer), lambda layer, rows: _made(_NumberAt, layer, *rows)
)


class _Touched(BaseException):
    """A user's `except Exception` lets it through."""


class _Untouchable:
    def _touch(self, *_: Any) -> NoReturn:
        raise _Touched

    __getattribute__ = __repr__ = __format__ = __hash__ = __eq__ = __bool__ = __index__ = __float__ = _touch
    __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _touch


class _UntouchableAt(_ReadingAt):
    layer = property(_Untouchable._touch)


def at_of(layer: Any, positions: Any, tokens: Any, values: Mapping[str, Any] | None = None) -> At:
    """What a user's function gets as `at`."""
    kinds: dict[type, type[_ReadingAt]] = {int: _NumberAt, _Untouchable: _UntouchableAt}
    kind = kinds.get(type(layer), _ReadingAt if values else None)
    return _made(kind, layer, positions, tokens, values or {}) if kind else At(layer, positions, tokens)


def staged_without_layer(stage: Callable[[Any], Staged]) -> Staged | None:
    """`stage` traces the function for a layer, or for a weight's name. None if it has a use for that, or fails."""
    with contextlib.suppress(Exception, _Touched):
        return stage(_Untouchable())
    return None


def are_one_expression(first: Staged, second: Staged, ids: range, layer: int) -> bool:
    """Whether symbols prove them the same in that layer, but for a rounding of their constants that decides nothing."""
    interpreters = Interpreter(floats_apart=True), Interpreter(floats_apart=True)
    symbols = first.symbols(ids, layer)
    try:
        is_equal = are_equal(first.hashes(interpreters[0], symbols), second.hashes(interpreters[1], symbols))
    except TooMuchWork:
        return False
    if interpreters[0].roundings.decide_a_step:
        return False
    ours, theirs = (interpreter.floats for interpreter in interpreters)
    if not (is_equal and len(ours) == len(theirs) and all(interpreter.is_complete for interpreter in interpreters)):
        return False
    return all(_are_one_constant(one, other) for one, other in zip(ours, theirs, strict=True))


def differ_on_numbers(first: Staged, second: Staged, ids: range, layer: int) -> bool:
    interpreter = Interpreter()
    with contextlib.suppress(TooMuchWork):
        first.hashes(interpreter, first.symbols(ids, layer))
    probes = first.probes(ids, [layer], interpreter.integers)
    one, other = (staged.compiled() for staged in (first, second))
    return any(differ(one(arguments), other(arguments)) for arguments in probes)


def _are_one_constant(one: Any, other: Any) -> bool:
    try:
        return np.allclose(one, other, rtol=FOLDING_TOLERANCE, atol=0, equal_nan=True)
    except ValueError:  # of shapes that do not broadcast
        return False
