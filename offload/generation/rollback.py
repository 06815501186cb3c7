"""Taking back a draft's rejected tokens, from a snapshot before the draft and the step that each token made."""

from collections import defaultdict
from typing import Any

from kimi_k3.mixers import State
from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.compiling import alone, copied
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.states import SequenceState


class Rollback:
    """Wraps a sequence's state, and records the decoded tokens from position `start` on."""

    def __init__(self, state: SequenceState, start: int, backend: Backend) -> None:
        self._state = state
        self._start = start
        self._kernels = backend.decoding_kernels
        self._snapshots: dict[int, Any] = {}
        self._steps: dict[int, list[Any]] = defaultdict(list)

    def take(self, chunk: Chunk, layer: int) -> State:
        state = self._state.take(chunk, layer)
        if chunk.position == self._start:
            self._snapshots[layer] = copied(state.snapshot())
        return state

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        if chunk.position >= self._start:
            self._steps[layer].append(copied(state.last_step()))
        self._state.put(chunk, layer, state)

    def rewind(self, length: int) -> None:
        """Take back the tokens past `length`, of which there must be at least one."""
        layers = self._state.layers
        for layer, state in enumerate(layers):
            accepted = self._steps.pop(layer)[: length - self._start]
            layers[layer] = state.rewound(length, self._snapshots.pop(layer), accepted, alone, self._kernels)
