"""Comparing a function's programs for two numbers of rows, at a cost that does not grow with the rows."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from kimi_k3.compat import as_numpy, is_literal
from kimi_k3.symbolic import elementwise
from kimi_k3.symbolic.staged import Staged
from kimi_k3.symbolic.values import is_integer

NUMBER = re.compile(r"(?<![\w.])\d+(?![\w.])")
ADDRESS = re.compile(r"0x[0-9a-f]+")
# These come and go with the number of rows, as when `lax.map` has a last, shorter batch.
MOVES = """
    broadcast_in_dim concatenate convert_element_type copy dynamic_slice dynamic_update_slice empty iota pad reshape
    slice split squeeze stack tile transpose unstack
"""


class Form(NamedTuple):
    rows: int
    text: str  # of the program, without its integers
    integers: list[int]
    contents: list[str]  # digests of its arrays and its scalars
    computed: list[str]  # the operations and the data that it has, in no order and without what follows the rows
    primitives: list[str]

    @classmethod
    def of(cls, staged: Staged, rows: int) -> "Form":
        text = ADDRESS.sub("", str(staged.jaxpr))
        contents, computed = [], set()
        for array in _data(staged.jaxpr, staged.constants):
            contents.append(hashlib.sha256(array.tobytes()).hexdigest())
            if array.dtype == np.bool_ or not is_integer(array.dtype):
                is_repeated = array.ndim and (array[:1] == array[-1:]).all()  # as by `np.tile`
                computed.add(hashlib.sha256(array[:1].tobytes()).hexdigest() if is_repeated else contents[-1])
        for equation in _equations(staged.jaxpr):
            name, params = equation.primitive.name, equation.params
            is_index = all(is_integer(result.aval.dtype) for result in equation.outvars) and name in elementwise.NAMES
            if not (name in MOVES.split() or is_index or any(_programs(params))):
                computed.add(name)
        integers = list(map(int, NUMBER.findall(text)))
        primitives = {equation.primitive.name for equation in _equations(staged.jaxpr)}
        return cls(rows, NUMBER.sub("#", text), integers, contents, sorted(computed), sorted(primitives))

    def is_like(self, other: "Form") -> bool:
        """Whether only their sizes differ, and those in proportion to the rows."""
        return (self.text, self.contents) == (other.text, other.contents) and all(
            ours == theirs or ours * other.rows == theirs * self.rows
            for ours, theirs in zip(self.integers, other.integers, strict=True)
        )

    def follows(self, first: "Form", second: "Form | None") -> bool:
        """Whether it computes what the `first` does, and keeps all that is the same in both. They have other rows."""
        if self.computed != first.computed:
            return False
        if second is None:
            return True
        if not (self.text == first.text == second.text and len(self.contents) == len(first.contents)):
            is_fixed = first.text == second.text and "scan" not in self.primitives  # a loop's batches come and go
            return not is_fixed or self.primitives == first.primitives
        parts = ([*form.integers, *form.contents] for form in (self, first, second))
        return all(ours == one for ours, one, other in zip(*parts, strict=False) if one == other)


def calls_back(staged: Staged) -> bool:
    """Whether it takes a result from Python."""
    return any("callback" in equation.primitive.name for equation in _equations(staged.jaxpr))


def largest(staged: Staged) -> int:
    """The most elements that one of its arrays has."""
    equations = [*staged.jaxpr.eqns, *_equations(staged.jaxpr)]
    made = (variable.aval for equation in equations for variable in equation.outvars)
    return max(getattr(outline, "size", 0) for outline in (*staged.arguments, *made))


def _programs(params: dict[str, Any]) -> Iterator[Any]:
    return (leaf for leaf in jax.tree.leaves(list(params.values())) if hasattr(getattr(leaf, "jaxpr", leaf), "eqns"))


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that its result depends on. What is only printed may be anything."""
    wanted, needed = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in _needed(jaxpr):
        yield equation
        for program in _programs(equation.params):
            yield from _equations(getattr(program, "jaxpr", program))


def _data(jaxpr: Any, constants: Any) -> Iterator[Any]:
    yield from map(as_numpy, constants)
    needed = _needed(jaxpr)
    operands = [variable for equation in needed for variable in equation.invars]
    yield from (as_numpy(variable.val) for variable in (*operands, *jaxpr.outvars) if is_literal(variable))
    for equation in needed:
        for program in _programs(equation.params):
            yield from _data(getattr(program, "jaxpr", program), getattr(program, "consts", ()))
