"""The numbers and arrays that a user's program names, without those that JAX put there."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from kimi_k3.compat import as_numpy, is_literal
from kimi_k3.symbolic.staged import Staged
from kimi_k3.traced import digest_of_array

# Indexing, masking and reducing bring these in, and each version of JAX does so in its own way.
COMMON = {0, 1, -1, 2**31 - 1, -(2**31)}
JAX_FOLDER = str(Path(jax.__file__).parent)


class Constants(NamedTuple):
    numbers: list[float]
    arrays: list[str]  # their digests


def constants_of(programs: Sequence[Staged]) -> Constants:
    """Sorted, and each once, since their order and count follow the operations."""
    found = {id(value): value for program in programs for value in _values(*program)}
    sizes = {size for program in programs for size in _sizes(program.jaxpr)}
    numbers, arrays = set[float](), set[str]()
    for value in map(as_numpy, found.values()):
        if value.size > 1 or np.iscomplexobj(value):
            arrays.add(digest_of_array(value.ravel()))
        elif value.size and np.isfinite(number := _as_number(value)):
            numbers.add(number)
    return Constants(sorted(numbers - COMMON - sizes - {size - 1 for size in sizes}), sorted(arrays))


def _as_number(value: Any) -> float:
    """Some versions keep a Python float as it is until the program is lowered."""
    with np.errstate(over="ignore"):
        return float(value.astype(jax.dtypes.canonicalize_dtype(value.dtype)).item())


def _values(jaxpr: Any, constants: Sequence[Any]) -> Iterator[Any]:
    yield from constants
    operands = [variable for equation in jaxpr.eqns for variable in equation.invars]
    yield from (variable.val for variable in (*operands, *jaxpr.outvars) if is_literal(variable))
    for inner in _inner_programs(jaxpr):
        yield from _values(*inner)


def _sizes(jaxpr: Any) -> Iterator[int]:
    """Of its arrays' axes. A negative index is counted from one of them."""
    operands = [variable for equation in jaxpr.eqns for variable in equation.invars]
    for variable in (*jaxpr.invars, *operands):
        yield from getattr(variable.aval, "shape", ())
    for inner in _inner_programs(jaxpr):
        yield from _sizes(inner.jaxpr)


def _inner_programs(jaxpr: Any) -> Iterator[Staged]:
    """The user's loops, branches and compiled functions. One of JAX's own gets the user's numbers as operands."""
    for equation in jaxpr.eqns:
        for parameter in jax.tree.leaves(list(equation.params.values())):
            inner = getattr(parameter, "jaxpr", parameter)
            if hasattr(inner, "eqns") and not _is_from_jax(equation, inner):
                yield Staged(inner, getattr(parameter, "consts", ()))


def _is_from_jax(equation: Any, inner: Any) -> bool:
    if equation.primitive.name not in ("jit", "pjit"):
        return False
    if source := getattr(inner.debug_info, "func_src_info", None):
        return f" at {JAX_FOLDER}/" in source
    return equation.params["name"].startswith("_")  # jax 0.5 loses the source under `vmap`
