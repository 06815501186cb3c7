"""Taking back a draft's rejected tokens.

MLA's cache is only cut short. KDA's memory cannot be rewound, so one copy is kept from before the draft, with the few
vectors that each later token brought. The accepted tokens' steps are then repeated, which needs no weights.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from kimi_k3.kda import KDAState
from kimi_k3.kernels.names import for_decoding
from kimi_k3.model import LayerState
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.states import SequenceState


class Rollback:
    """Wraps a sequence's state, and records the decoded tokens from position `start` on."""

    def __init__(self, state: SequenceState, start: int, kernels: str) -> None:
        self._state, self._start, self._kernels = state, start, for_decoding(kernels)
        self._before: dict[int, KDAState] = {}
        self._steps: dict[int, list[Any]] = defaultdict(list)

    def take(self, chunk: Chunk, layer: int) -> LayerState:
        if isinstance(state := self._state.take(chunk, layer), KDAState) and chunk.position == self._start:
            self._before[layer] = stages.copy(state)
        return state

    def put(self, chunk: Chunk, layer: int, state: LayerState) -> None:
        if isinstance(state, KDAState) and chunk.position >= self._start:
            self._steps[layer].append(stages.copy((state.history, state.latest)))
        self._state.put(chunk, layer, state)

    def rewind(self, length: int) -> None:
        """Take back the tokens past `length`, of which there must be at least one."""
        for layer, state in enumerate(layers := self._state.layers):
            if not isinstance(state, KDAState):
                layers[layer] = replace(state, length=jnp.int32(length))
                continue
            state = self._before.pop(layer)
            for history, latest in self._steps.pop(layer)[: length - self._start]:
                state = KDAState(stages.repeat_step(state.memory, latest, self._kernels), history, latest)
            layers[layer] = state
