"""Operations on each element by itself. What is known of their operands is carried to the result."""

import itertools
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from kimi_k3.symbolic.values import Value, bounded, combine, is_integer, known, limits, moved, one_of, unknown

Arithmetic = dict[str, Callable[..., Any]]

# These take their extremes at their operands' bounds.
MONOTONE: Arithmetic = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "convert_element_type": np.positive,
}
LOGICAL: Arithmetic = {"and": np.minimum, "or": np.maximum, "not": lambda x: 1 - x}
OF_KNOWN: Arithmetic = MONOTONE | {"eq": np.equal, "ne": np.not_equal, "div": np.divide, "rem": np.fmod}
OF_KNOWN |= {"abs": np.abs, "pow": np.float_power, "integer_pow": np.float_power, "round": np.rint}
OTHERS = """
    acos acosh add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clz complex conj cos cosh digamma erf
    erf_inv erfc exp exp2 expm1 floor igamma igammac imag is_finite le_to lgamma log log1p log2 logistic lt_to nextafter
    polygamma population_count random_fold_in random_gamma random_seed real reduce_precision rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sin sinh sqrt square tan tanh xor
"""
NAMES = {*OF_KNOWN, *LOGICAL, *OTHERS.split()}


def without_hashing(equation: Any, operands: list[Value]) -> Value | None:
    """The result, if it is known or is one of the operands."""
    name = equation.primitive.name
    outline = equation.outvars[0].aval
    if name == "convert_element_type" and equation.invars[0].aval.dtype == outline.dtype:
        return operands[0]
    if name == "select_n" and operands[0].is_known:
        return moved(lambda *cases: np.choose(operands[0].low, cases), *operands[1:])
    if name not in OF_KNOWN or not all(operand.is_known for operand in operands):
        return None
    exponent = [equation.params["y"]] if name == "integer_pow" else []
    numbers = OF_KNOWN[name](*(operand.low.astype(np.float64) for operand in operands), *exponent)
    if outline.dtype == np.bool_:
        return known(numbers != 0, outline)
    return known(numbers, outline) if _fits(numbers, numbers, outline.dtype) else None


def hashed(equation: Any, operands: list[Value]) -> Value:
    name = equation.primitive.name
    outline = equation.outvars[0].aval
    hashes = [operand.hashes for operand in operands]
    symbols = combine(f"{name} {outline.dtype} {equation.params.get('y')}", *hashes)
    if name == "select_n":
        return one_of(symbols, operands[1:], outline)
    if name == "mul":  # so that a diagonal mask hides the other rows
        symbols = np.where((hashes[0] == 0) | (hashes[1] == 0), np.uint32(0), symbols)
    if not all(is_integer(variable.aval.dtype) for variable in (*equation.invars, *equation.outvars)):
        return unknown(symbols, outline)
    bounds = _bounds(name, operands, outline.dtype)
    if bounds is None or not _fits(*bounds, outline.dtype):
        return unknown(symbols, outline)
    if name == "add" and any(operand.is_known for operand in operands):
        symbols = operands[0].symbols + operands[1].symbols
    return bounded(symbols, *bounds, outline.shape)


def _bounds(name: str, operands: list[Value], dtype: Any) -> tuple[Any, Any] | None:
    first = operands[0]
    last = operands[-1]
    if name in ("eq", "ne"):
        may_be_equal = (first.low <= last.high) & (last.low <= first.high)
        must_be_equal = (first.low == last.high) & (last.low == first.high)
        return (must_be_equal, may_be_equal) if name == "eq" else (~may_be_equal, ~must_be_equal)
    if name == "rem" and (last.low > 0).all():
        return np.where(first.low < 0, 1 - last.high, 0), last.high - 1
    if name == "convert_element_type" and dtype == np.bool_:
        return None
    if not (function := (MONOTONE | LOGICAL if dtype == np.bool_ else MONOTONE).get(name)):
        return None
    ends = ((operand.low.astype(np.float64), operand.high.astype(np.float64)) for operand in operands)
    corners = [function(*corner) for corner in itertools.product(*ends)]
    return reduce(np.minimum, corners), reduce(np.maximum, corners)


def _fits(low: Any, high: Any, dtype: Any) -> bool:
    if not is_integer(dtype):
        return np.dtype(dtype).kind != "c"
    least, most = limits(dtype)
    return bool(np.all(least <= low) and np.all(high <= most))
