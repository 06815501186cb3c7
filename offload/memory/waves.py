"""Dividing work that is too large for one pass into waves, each as long as the memory holds."""

import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kimi_k3.errors import K3Error
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.memory.fit import Refuse, Spend, fit, require_fit
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.memory.plan import Plan, plan_memory


class Wave(NamedTuple):
    items: range  # their numbers
    plan: Plan


def waves(
    items: range,
    demand_of: Callable[[range], Demand],
    machine: Machine,
    spend: Spend = plan_memory,
    refuse: Callable[[int], Refuse] = lambda item: K3Error,
) -> Iterator[Wave]:
    """The items in their order. `demand_of` gives what some of them ask if they share a pass, and grows with them.

    An item that does not fit even alone is refused when its turn comes.
    """

    def fits(together: range) -> bool:
        return fit(demand_of(together), machine, spend) is not None

    while items:
        together = _longest_beginning(items, fits)
        yield Wave(together, require_fit(demand_of(together), machine, spend, refuse(together.start)))
        items = items[len(together) :]


def _longest_beginning(items: range, fits: Callable[[range], bool]) -> range:
    """At least one item. It doubles and then bisects: a demand takes time for each item, so adding them singly would
    make a wave quadratic.
    """
    count = 1
    while count < len(items) and fits(items[: 2 * count]):
        count *= 2
    unsure = range(count + 1, min(2 * count, len(items)))
    count += bisect.bisect_left(unsure, True, key=lambda longer: not fits(items[:longer]))
    return items[:count]
