"""What all the layers of a pass work with."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array

from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.activations import Activations
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.states import StateStore
from kimi_k3.offload.runner.turns import Spares

MakeCall = Callable[[int, Group, FiniteCheck], GroupCall]  # for a layer


class Context(NamedTuple):
    weights: LayerSource
    states: StateStore
    spares: Spares
    activations: Activations
    check: FiniteCheck
    make_call: MakeCall
    data_parallel: bool  # whether each device has groups of its own, as in a sweep
    stack_hits: list[Array]  # counts of the experts that were used without the host knowing
