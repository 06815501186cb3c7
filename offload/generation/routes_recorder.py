"""The routes of a prompt, without its logits."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures


class RoutesRecorder(Recorder):
    sites = frozenset({"expert_ids", "expert_weights"})

    def __init__(self, moe_layers: tuple[int, ...], tokens: int, top_k: int) -> None:
        self._layers = moe_layers
        self._shape = len(moe_layers), tokens, top_k
        self.nbytes = 8 * math.prod(self._shape)

    @functools.cached_property
    def arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The experts' ids and their weights. They are made once the plan has found room for them."""
        return np.empty(self._shape, np.int32), np.empty(self._shape, np.float32)

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        for kept, site in zip(self.arrays, ("expert_ids", "expert_weights"), strict=True):
            kept[self._layers.index(layer), chunk.position : chunk.stop] = chunk.unpadded(captured[site])
