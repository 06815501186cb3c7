"""Results that are made from what a request's passes capture: all its logits, its prompt's scores, or its trace."""

import functools
import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.generation.logprobs import Scored, Scorer
from kimi_k3.offload.runner import trace
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures


class Recorder:
    """If its request starts again, it is given the same chunks again, with the same values."""

    sites = frozenset[str]()
    wants_all_logits = False

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        """Called for the layers that have its sites."""

    def add_logits(self, chunk: Chunk, first_token: int, logits: NDArray[np.float32]) -> None:
        """Called for each slice of the vocabulary in turn, if it wants all logits."""


class LogitsRecorder(Recorder):
    sites, wants_all_logits = frozenset({"expert_ids", "expert_weights"}), True

    def __init__(self, config: Config, tokens: int, top_k: int) -> None:
        self._layers = config.moe_layers
        self._shapes = (tokens, config.vocabulary), (len(config.moe_layers), tokens, top_k)
        self.nbytes = 4 * (math.prod(self._shapes[0]) + 2 * math.prod(self._shapes[1]))

    @functools.cached_property
    def arrays(self) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.float32]]:
        """The logits, the experts' ids and their weights. They are made once the plan has found room for them."""
        logits, routes = self._shapes
        return np.empty(logits, np.float32), np.empty(routes, np.int32), np.empty(routes, np.float32)

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        ids, weights = chunk.unpadded(captured["expert_ids"]), chunk.unpadded(captured["expert_weights"])
        place, order = (self._layers.index(layer), slice(chunk.position, chunk.stop)), ids.argsort(axis=-1)
        for kept, values in zip(self.arrays[1:], (ids, weights), strict=True):
            kept[place] = np.take_along_axis(values, order, axis=-1)

    def add_logits(self, chunk: Chunk, first_token: int, logits: NDArray[np.float32]) -> None:
        self.arrays[0][chunk.position : chunk.stop, first_token : first_token + logits.shape[1]] = logits


class PromptScorer(Recorder):
    """`scores` has the log-probability of each of the prompt's tokens from the second on."""

    wants_all_logits = True

    def __init__(self, prompt: NDArray[np.int32], best: int, vocabulary: int) -> None:
        self._prompt, self._best, self._vocabulary = prompt, best, vocabulary
        self._scorers: dict[int, Scorer] = {}  # by the position of their chunk
        self.scores: list[Scored] = []

    def add_logits(self, chunk: Chunk, first_token: int, logits: NDArray[np.float32]) -> None:
        if not len(self.scores) <= chunk.position < len(self._prompt) - 1:
            return
        if first_token == 0:
            self._scorers[chunk.position] = Scorer(self._prompt[chunk.position + 1 : chunk.stop + 1], self._best)
        self._scorers[chunk.position].add(first_token, logits)
        if first_token + logits.shape[1] == self._vocabulary:
            self.scores += self._scorers.pop(chunk.position).results()


class TraceRecorder(Recorder):
    sites = trace.SITES

    def __init__(self, document: int) -> None:
        self._document, self._stops = document, dict[int, int]()
        self.batches: dict[int, list[Any]] = {}  # by layer

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        if chunk.position == self._stops.get(layer, 0):
            self._stops[layer], batches = chunk.stop, self.batches.setdefault(layer, [])
            domain = "generated" if chunk.rows == 1 else "prompt"
            batches += trace.trace_rows(layer, chunk, captured, self._document, domain).to_batches()
            if len(batches) > 64:  # a batch of one row is mostly overhead
                batches[:] = pa.Table.from_batches(batches).combine_chunks().to_batches()
