"""Taking back a draft's rejected tokens.

MLA's cache is only cut short. KDA's memory cannot be rewound, so one copy is kept from before the draft, with the few
vectors that each later token brought. The accepted tokens' steps are then repeated, which needs no weights.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from kimi_k3.kda import KDAState
from kimi_k3.model import LayerState
from kimi_k3.offload.runner import stages


class Tape:
    """Records the one-row chunks from position `start` on."""

    def __init__(self, start: int) -> None:
        self.start = start
        self._before: dict[int, KDAState] = {}
        self._steps: dict[int, list[Any]] = defaultdict(list)

    def before_step(self, layer: int, position: int, state: LayerState) -> None:
        if isinstance(state, KDAState) and position == self.start:
            self._before[layer] = stages.copy(state)

    def after_step(self, layer: int, position: int, state: LayerState) -> None:
        if isinstance(state, KDAState) and position >= self.start:
            self._steps[layer].append(stages.copy((state.history, state.latest)))

    def rewind(self, layer: int, state: LayerState, length: int) -> LayerState:
        if not isinstance(state, KDAState):
            return replace(state, length=jnp.int32(length))
        state = self._before.pop(layer)
        for history, latest in self._steps.pop(layer)[: length - self.start]:
            state = KDAState(stages.repeat_step(state.memory, latest), history, latest)
        return state
