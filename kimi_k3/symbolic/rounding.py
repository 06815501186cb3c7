"""Where a float that a program computes from its layer may fall on the other side of a step than Python's does.

Python computes `layer * 0.1` in float64. A program does in float32, and XLA may multiply by a reciprocal to divide.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kimi_k3.symbolic.values import Value, is_integer

STEPS = ("eq", "ne", "lt", "le", "gt", "ge", "floor", "ceil", "round", "rem", "sign")
GRAIN = 2.0**-10  # small multiples of this are the same in both types
NEAR = 1e-5


class Roundings:
    def __init__(self) -> None:
        self.decide_a_step = False
        self._rounded: set[float] = set()  # the known floats that are results of a rounding

    def follow(self, name: str, operands: Sequence[Value], result: Value, dtype: Any) -> None:
        """Take note of an elementwise operation."""
        numbers = [operand.low for operand in operands if _is_known_float(operand)]
        rounded = [array for array in numbers if not self._rounded.isdisjoint(np.unique(array).tolist())]
        if rounded and (name in STEPS or (name == "convert_element_type" and is_integer(dtype))):
            self.decide_a_step |= _is_near_a_step(name, numbers)
        if _is_known_float(result) and name != "convert_element_type":
            is_inexact = (result.low % GRAIN != 0).any() or (name == "div" and (1 / numbers[-1] % GRAIN != 0).any())
            if rounded or is_inexact:
                self._rounded.update(np.unique(result.low).tolist())


def _is_known_float(value: Value) -> bool:
    return value.low is not None and value.low.dtype.kind == "f"


def _is_near_a_step(name: str, numbers: Sequence[Any]) -> bool:
    """Against an operand that is not known, such as a position, the steps are taken to be the whole numbers."""
    if numbers[1:] and name != "rem":
        return bool(np.isclose(numbers[0], numbers[1], rtol=NEAR, atol=NEAR).any())
    number = numbers[0] / numbers[1] if numbers[1:] else numbers[0] + 0.5 * (name == "round")
    return bool((np.isclose(number, np.rint(number), rtol=NEAR, atol=NEAR) & (number != 0)).any())
