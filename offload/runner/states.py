"""Where a sequence's attention state lives while other chunks and other layers run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np

from kimi_k3.config import Config
from kimi_k3.mla import MLAState
from kimi_k3.model import LayerState
from kimi_k3.offload.memory.footprint import capacity_for
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Chunk, Sequence


class StateStore(Protocol):
    def take(self, chunk: Chunk, layer: int) -> LayerState:
        """The state before a chunk. The pass overwrites its arrays, so a store copies what it wants to keep."""

    def put(self, chunk: Chunk, layer: int, state: LayerState) -> None:
        """The state after the chunk."""


def empty_state(config: Config, layer: int, capacity: int, dtype: np.dtype[Any]) -> LayerState:
    return stages.init_layer_state(config, layer in config.kda_layers, capacity, dtype)


@dataclass
class SequenceState:
    """One sequence's state in every layer, kept from pass to pass. A pass that fails leaves it unusable."""

    layers: list[Any]

    @classmethod
    def empty(cls, config: Config, capacity: int, dtype: np.dtype[Any]) -> Self:
        return cls([empty_state(config, layer, capacity, dtype) for layer in range(config.layers)])

    def take(self, chunk: Chunk, layer: int) -> LayerState:
        return self.layers[layer]

    def put(self, chunk: Chunk, layer: int, state: LayerState) -> None:
        self.layers[layer] = state

    def grow(self, capacity: int) -> None:
        for layer, state in enumerate(self.layers):
            if isinstance(state, MLAState) and len(state.cache) < capacity:
                cache = jnp.pad(state.cache, ((0, capacity - len(state.cache)), (0, 0)))
                self.layers[layer] = replace(state, cache=cache.block_until_ready())


class BatchStates(dict[Sequence, StateStore]):
    """A store for each sequence of a batch."""

    def take(self, chunk: Chunk, layer: int) -> LayerState:
        return self[chunk.sequence].take(chunk, layer)

    def put(self, chunk: Chunk, layer: int, state: LayerState) -> None:
        self[chunk.sequence].put(chunk, layer, state)


class ScratchStates:
    """For sequences that are whole in one pass. A layer's state is dropped as soon as its sequence has ended."""

    def __init__(self, config: Config, lengths: Mapping[Sequence, int]) -> None:
        self._config, self._lengths = config, lengths
        self.unfinished: dict[Sequence, LayerState] = {}

    def take(self, chunk: Chunk, layer: int) -> LayerState:
        if chunk.position:
            return self.unfinished.pop(chunk.sequence)
        return empty_state(self._config, layer, capacity_for(self._lengths[chunk.sequence]), chunk.sequence.spec.dtype)

    def put(self, chunk: Chunk, layer: int, state: LayerState) -> None:
        if chunk.stop < self._lengths[chunk.sequence]:
            self.unfinished[chunk.sequence] = state
