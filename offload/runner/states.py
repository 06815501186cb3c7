"""Where a sequence's attention state lives while other chunks and other layers run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
import numpy as np

from kimi_k3.config import Config
from kimi_k3.mixers import MIXERS, State
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.footprint import capacity_for
from kimi_k3.offload.runner.batch import Chunk, Sequence
from kimi_k3.segments import Stacked


class StateStore(Protocol):
    """The states of a routing policy count as further layers; see `policy_slot`."""

    def take(self, chunk: Chunk, layer: int) -> State:
        """The state before a chunk. The pass overwrites its arrays, so a store copies what it wants to keep."""

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        """The state after the chunk."""


@dataclass(eq=False)
class Stack:
    """Several sequences' states in one layer. They attend in one turn, which replaces `states`."""

    states: Stacked
    size: int


@dataclass(frozen=True)
class Slot(State):
    """Stands for a state that lies in a stack."""

    stack: Stack
    number: int

    def snapshot(self) -> Any:
        return jax.tree.map(lambda array: array[self.number], self.stack.states.states.snapshot())


def policy_slot(config: Config, layer: int) -> int:
    """The number under which a store has the state of that layer's policy. `config` has only the open layers."""
    return config.layers + config.moe_layers.index(layer)


def empty_state(config: Config, layer: int, capacity: int, dtype: np.dtype[Any]) -> State:
    return init_state(config, config.mixers[layer], capacity, dtype)


def outline_of_state(config: Config, layer: int, capacity: int, dtype: np.dtype[Any]) -> State:
    """With only the shapes and types of its arrays."""
    return init_state.jitted.eval_shape(config, config.mixers[layer], capacity, dtype)


@compiled(static_argnums=(0, 1, 2, 3))
def init_state(config: Config, mixer: str, capacity: int, dtype: np.dtype[Any]) -> State:
    return MIXERS[mixer].init_state(config, capacity, dtype)


@dataclass
class SequenceState:
    """One sequence's state in every layer, kept from pass to pass. A pass that fails leaves it unusable."""

    layers: list[Any]

    @classmethod
    def empty(cls, config: Config, capacity: int, dtype: np.dtype[Any]) -> Self:
        return cls([empty_state(config, layer, capacity, dtype) for layer in range(config.layers)])

    def take(self, chunk: Chunk, layer: int) -> State:
        return self.layers[layer]

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        self.layers[layer] = state

    def grow(self, capacity: int) -> None:
        """A layer at a time, so that only one is held twice."""
        for layer, state in enumerate(self.layers):
            if (grown := state.grown(capacity)) is not state:
                self.layers[layer] = jax.block_until_ready(grown)


class BatchStates(dict[Sequence, StateStore]):
    """A store for each sequence of a batch."""

    def take(self, chunk: Chunk, layer: int) -> State:
        return self[chunk.sequence].take(chunk, layer)

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        self[chunk.sequence].put(chunk, layer, state)


class ScratchStates:
    """For sequences that are whole in one pass. A layer's state is dropped as soon as its sequence has ended."""

    def __init__(self, config: Config, lengths: Mapping[Sequence, int]) -> None:
        self._config, self._lengths = config, lengths
        self.unfinished: dict[Sequence, State] = {}

    def take(self, chunk: Chunk, layer: int) -> State:
        if chunk.position:
            return self.unfinished.pop(chunk.sequence)
        return empty_state(self._config, layer, capacity_for(self._lengths[chunk.sequence]), chunk.sequence.spec.dtype)

    def put(self, chunk: Chunk, layer: int, state: State) -> None:
        if chunk.stop < self._lengths[chunk.sequence]:
            self.unfinished[chunk.sequence] = state
