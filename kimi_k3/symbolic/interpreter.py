"""Going through a jaxpr's equations, and into its calls, branches and loops."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from kimi_k3.compat import inner_jaxpr, is_literal, scan_counts
from kimi_k3.symbolic import elementwise
from kimi_k3.symbolic.rounding import Roundings
from kimi_k3.symbolic.rules import RULES
from kimi_k3.symbolic.values import Value, combine, constant, is_integer, known, moved, one_of, unknown

MOST_WORK = 40_000  # equations, which take about two seconds
ELEMENTS_OF_AN_EQUATION = 100_000  # so many count as one more
MOST_STEPS = 2000  # of a counted loop that is followed to its end
UNKNOWN_STEPS = 3  # that stand for a longer one, or one whose end depends on the data


class TooMuchWork(Exception):
    """The program's loops are too long to follow."""


class Interpreter:
    """With `floats_apart`, the known floats that meet symbols are listed in `floats`, and left out of the hashes."""

    def __init__(self, floats_apart: bool = False) -> None:
        self.is_complete = True  # until it meets a callback, or another primitive whose result it cannot tell
        self.floats: list[Any] = []
        self.integers: set[int] = set()  # that the program spells out
        self.arithmetic: set[tuple[Any, ...]] = set()  # each kind of operation on floats, with its known scalars
        self.roundings = Roundings()  # followed only with `floats_apart`
        self._floats_apart = floats_apart
        self.work = 0

    def run(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Value]) -> list[Value]:
        def read(variable: Any) -> Value:
            if not is_literal(variable):
                return values[variable]
            if variable.aval.shape:
                return constant(variable.val)
            if is_integer(variable.aval.dtype):
                self.integers.add(int(variable.val))
            return constant(np.asarray(variable.val, variable.aval.dtype))

        users = [*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]
        last_use = {id(variable): number for number, variables in enumerate(users) for variable in variables}
        with np.errstate(all="ignore"):
            given = [*map(constant, constants), *arguments]
            values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
            for number, equation in enumerate(jaxpr.eqns):
                if equation.outvars:
                    results = self._apply(equation, list(map(read, equation.invars)))
                    values.update(zip(equation.outvars, results, strict=True))
                values = {
                    variable: value for variable, value in values.items() if last_use.get(id(variable), 0) > number
                }
            return list(map(read, jaxpr.outvars))

    def _call(self, program: Any, arguments: Sequence[Value]) -> list[Value]:
        return self.run(getattr(program, "jaxpr", program), getattr(program, "consts", ()), arguments)

    def _apply(self, equation: Any, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name.replace("-", "_")
        params = equation.params
        outlines = [variable.aval for variable in equation.outvars]
        self.work += 1 + outlines[0].size // ELEMENTS_OF_AN_EQUATION
        if self.work > MOST_WORK:
            raise TooMuchWork
        if name in elementwise.NAMES:
            result = elementwise.without_hashing(equation, operands) or self._hashed(equation, operands)
            if self._floats_apart:
                self.roundings.follow(name, operands, result, outlines[0].dtype)
            return [result]
        if name in RULES:
            results = RULES[name](*operands, **{**params, "name": name, "outline": outlines[0], "outlines": outlines})
            if results is not None:
                return [results] if isinstance(results, Value) else results
        if name == "cond":
            return self._cond(operands[0], operands[1:], params["branches"], outlines)
        if name == "scan":
            return self._scan(operands, params, outlines)
        if name == "while":
            return self._while(operands, params, outlines)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            constants = operands[counts.matvec + counts.vecmat :][: counts.solve]
            return self._call(params["jaxprs"].solve, constants + operands[sum(counts) :])
        if (program := inner_jaxpr(name, params)) is not None:
            return self._call(program, operands)
        self.is_complete = False
        return [unknown(combine(name), outline) for outline in outlines]

    def _hashed(self, equation: Any, operands: list[Value]) -> Value:
        if not is_integer(equation.outvars[0].aval.dtype):
            scalars = (float(operand.low) for operand in operands if operand.is_known and not operand.shape)
            self.arithmetic.add((equation.primitive.name, *scalars))
        return elementwise.hashed(equation, list(map(self._without_floats, operands)))

    def _without_floats(self, value: Value) -> Value:
        if not self._floats_apart or value.low is None or value.low.dtype.kind != "f":
            return value
        self.floats.append(value.low)
        return Value(combine("float"))

    def _cond(self, index: Value, operands: list[Value], branches: Sequence[Any], outlines: list[Any]) -> list[Value]:
        if index.is_known:
            return self._call(branches[np.clip(index.low, 0, len(branches) - 1)], operands)
        by_result = zip(*(self._call(branch, operands) for branch in branches), strict=True)
        return [
            one_of(combine("cond", index.hashes, *(case.hashes for case in cases)), cases, outline)
            for cases, outline in zip(by_result, outlines, strict=True)
        ]

    def _scan(self, operands: list[Value], params: dict[str, Any], outlines: list[Any]) -> list[Value]:
        constant_count, carry_count = scan_counts(params)
        constants = operands[:constant_count]
        carry = operands[constant_count:][:carry_count]
        sequences = operands[constant_count + carry_count :]
        if params["length"] > MOST_STEPS and not sequences and len(outlines) == carry_count:
            for _ in range(UNKNOWN_STEPS):
                carried = zip(self._call(params["jaxpr"], constants + carry), outlines, strict=True)
                carry = [unknown(combine(str(params["length"]), value.hashes), outline) for value, outline in carried]
            return carry
        steps = {}
        for step in range(params["length"])[:: -1 if params["reverse"] else 1]:
            items = map(partial(moved, operator.itemgetter(step)), sequences)
            results = self._call(params["jaxpr"], [*constants, *carry, *items])
            carry = results[:carry_count]
            steps[step] = results[carry_count:]
        if not steps:
            return [*carry, *(known(0, outline) for outline in outlines[carry_count:])]
        by_result = zip(*(steps[step] for step in sorted(steps)), strict=True)
        return [*carry, *(moved(lambda *parts: np.stack(parts), *items) for items in by_result)]

    def _while(self, operands: list[Value], params: dict[str, Any], outlines: list[Any]) -> list[Value]:
        """Under `vmap` the test has a flag for each element of the carry's first axes."""
        test_constants = operands[: params["cond_nconsts"]]
        body_constants = operands[len(test_constants) :][: params["body_nconsts"]]
        carry = operands[len(test_constants) + len(body_constants) :]
        steps_left = UNKNOWN_STEPS
        while steps_left:
            [goes_on] = self._call(params["cond_jaxpr"], test_constants + carry)
            if not goes_on.high.any():
                break
            carry = self._call(params["body_jaxpr"], body_constants + carry)
            if not goes_on.low.all():
                steps_left -= 1
                carry = [_perhaps(goes_on, value, outline) for value, outline in zip(carry, outlines, strict=True)]
        return carry


def _perhaps(flags: Value, value: Value, outline: Any) -> Value:
    new_axes = tuple(range(len(flags.shape), len(value.shape)))
    return unknown(combine("while", np.expand_dims(flags.hashes, new_axes), value.hashes), outline)
