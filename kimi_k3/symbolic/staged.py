"""A user's function as a jaxpr, and symbols or numbers to run it on.

Its arguments are told apart by their types. An integer scalar is the layer, integer vectors are positions and tokens,
an integer matrix has `ids` of experts or of keys, and floats are the model's values. All but the layer have a row for
each token. The positions and the tokens come last, in that order.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from kimi_k3.compat import quiet_callbacks, run_jaxpr, trace_of
from kimi_k3.symbolic.interpreter import Interpreter
from kimi_k3.symbolic.values import Hashes, Value, bounded, combine, is_integer, known, places

MOST_POSITIONS = 2**30  # and tokens' ids
MOST_PROBED_IDS = 4096
TOLERANCE = 1e-3  # of a result's largest magnitude; products of other shapes round otherwise

_ended: weakref.WeakSet[Any] = weakref.WeakSet()  # the traces of `stage`


class Staged(NamedTuple):
    jaxpr: Any
    constants: Sequence[Any]

    @property
    def arguments(self) -> list[Any]:
        return [variable.aval for variable in self.jaxpr.invars]

    @property
    def widest(self) -> int:
        """Of a program for one token: the most elements that an array with that one row has."""
        made = (variable.aval for equation in self.jaxpr.eqns for variable in equation.outvars)
        return max(outline.size for outline in (*self.arguments, *made) if 1 in outline.shape)

    @property
    def reads_kept_value(self) -> bool:
        """Whether it took a tracer that an earlier `stage` left in a user's variable."""
        return any(trace_of(array) in _ended for array in self.constants)

    def symbols(self, ids: range, layer: int | None = None) -> list[Value]:
        """Another for each element. The first rows are the same however many there are."""
        values = []
        for number, outline in enumerate(self.arguments):
            symbols = combine(f"argument {number}", places(outline.shape))
            if not is_integer(outline.dtype):
                values.append(Value(symbols))
            elif layer is not None and not outline.shape:
                values.append(known(layer, outline))
            else:
                low, high = (ids[0], ids[-1]) if outline.shape[1:] else (0, MOST_POSITIONS)
                values.append(bounded(symbols, low, high, outline.shape))
        return values

    def hashes(self, interpreter: Interpreter, symbols: Sequence[Value]) -> list[Hashes]:
        return [value.hashes for value in interpreter.run(self.jaxpr, self.constants, symbols)]

    def probes(self, ids: range, layers: Sequence[int], integers: set[int]) -> Iterator[list[Any]]:
        """Arguments of several kinds. The last has positions and tokens at the `integers` that the program names."""
        rng = np.random.default_rng(0)
        named = sorted({0, *(n + step for n in integers for step in (0, 1) if 0 <= n < MOST_POSITIONS)})
        kinds = [(0, 1, [0]), (0, 1, [0, 1, 2]), (-3, 3, range(128)), (-100, 100, range(128)), (0, 1, named)]
        for number, (low, high, positions) in enumerate(kinds):
            arguments = []
            for outline in self.arguments:
                if not is_integer(outline.dtype):
                    numbers = rng.uniform(low, high, outline.shape)
                elif not outline.shape:
                    numbers = np.array(layers[number * (len(layers) - 1) // (len(kinds) - 1)])
                else:
                    numbers = rng.choice(ids[:MOST_PROBED_IDS] if outline.shape[1:] else positions, outline.shape)
                arguments.append(numbers.astype(outline.dtype))
            yield arguments

    def compiled(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """It gives None where a callback fails, as one may that has no data for those positions or tokens."""
        program = jax.jit(lambda *given: run_jaxpr(self.jaxpr, *given))

        def run(arguments: Sequence[Any]) -> list[Any] | None:
            with quiet_callbacks(), contextlib.suppress(jax.errors.JaxRuntimeError, ValueError, LookupError):
                return jax.device_get(program(list(self.constants), *arguments))
            return None

        return run


def stage(function: Any, *outlines: Any) -> Staged:
    def call(*arguments: Any) -> Any:
        result = function(*arguments)
        _ended.add(trace_of(arguments[0]))
        return result

    closed = jax.make_jaxpr(call)(*outlines)  # a new function, since JAX would remember `function`
    if any(map(trace_of, closed.consts)) or all(isinstance(array, jax.Array) for array in closed.consts):
        return Staged(closed.jaxpr, closed.consts)
    # JAX converts a float64 or int64 array of NumPy's once, and reuses that for as long as any program holds it. It
    # would miss what a user has since written into the array. So we keep a second trace, which holds only views.
    views = [array if isinstance(array, jax.Array) else np.asarray(array)[...] for array in closed.consts]
    jaxpr = closed.jaxpr
    again = jax.make_jaxpr(lambda *arguments: run_jaxpr(jaxpr, views, *arguments))(*closed.in_avals)
    return Staged(again.jaxpr, again.consts)


def are_equal(first: Sequence[Hashes], second: Sequence[Hashes]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def differ(first: Sequence[Any] | None, second: Sequence[Any] | None) -> bool:
    """Whether both results were computed, and are further apart than rounding takes them."""

    def is_close(one: Any, other: Any) -> bool:
        if one.shape != other.shape or is_integer(one.dtype):
            return np.array_equal(one, other)
        one, other = one.astype(np.complex128), other.astype(np.complex128)
        scale = np.abs(one).max(initial=0, where=np.isfinite(one))
        return np.allclose(one, other, rtol=0, atol=TOLERANCE * scale, equal_nan=True)

    return first is not None and second is not None and not all(map(is_close, first, second))
