"""Results that are made from what a request's passes capture: routes, logits, a prompt's scores, a trace, any sites."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.generation.logprobs import Scored, Scorer
from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.offload.runner import trace
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.selection import Selection, as_slice
from kimi_k3.sites import OF_KEYS, OF_QUERIES

MOST_KNOWN_PARTS = 256


class Recorder:
    """If its request starts again, it is given the same chunks again, with the same values."""

    sites = frozenset[str]()
    wants_all_logits = False
    nbytes = 0  # of its results
    row_bytes = held_bytes = 0  # on the device: for each row of a pass, and beside those

    def ask(self, chunk: Chunk) -> Chunk:
        """The chunk with what is to be captured of it."""
        return replace(chunk, capture=chunk.capture | self.sites) if self.sites else chunk

    def begin_layer(self, layer: int, captured: Captures) -> None:
        """Before `add_layer`. It may give the device work on the values, and waits for nothing."""

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        """Called for the layers that have its sites."""

    def add_logits(self, chunk: Chunk, first_token: int, logits: NDArray[np.float32]) -> None:
        """Called for each slice of the vocabulary in turn, if it wants all logits."""


class RoutesRecorder(Recorder):
    sites = frozenset({"expert_ids", "expert_weights"})

    def __init__(self, moe_layers: tuple[int, ...], tokens: int, top_k: int) -> None:
        self._layers = moe_layers
        self._routes_shape = len(moe_layers), tokens, top_k
        self.nbytes = 8 * math.prod(self._routes_shape)

    @functools.cached_property
    def routes(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The experts' ids and their weights. They are made once the plan has found room for them."""
        return np.empty(self._routes_shape, np.int32), np.empty(self._routes_shape, np.float32)

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        for kept, site in zip(self.routes, ("expert_ids", "expert_weights"), strict=True):
            kept[self._layers.index(layer), chunk.position : chunk.stop] = chunk.unpadded(captured[site])


class LogitsRecorder(RoutesRecorder):
    wants_all_logits = True

    def __init__(self, config: Config, tokens: int, top_k: int) -> None:
        super().__init__(config.moe_layers, tokens, top_k)
        self._logits_shape = tokens, config.vocabulary
        self.nbytes += 4 * math.prod(self._logits_shape)

    @functools.cached_property
    def logits(self) -> NDArray[np.float32]:
        """Made as late as the routes."""
        return np.empty(self._logits_shape, np.float32)

    def add_logits(self, chunk: Chunk, first_token: int, logits: NDArray[np.float32]) -> None:
        self.logits[chunk.position : chunk.stop, first_token : first_token + logits.shape[1]] = logits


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


class _Part(NamedTuple):
    """What a chunk has of a capture."""

    places: Any  # in the result
    rows: NDArray[np.intp]  # of the chunk, each once
    order: Any  # for each place, which of those rows it takes

    @staticmethod
    def of(places: NDArray[np.intp], rows: NDArray[np.intp]) -> "_Part":
        """The rows are in order. Slices spare a copy."""
        if len(rows) == 1 or np.diff(rows).all():
            return _Part(as_slice(places), rows, slice(None))
        return _Part(places, *np.unique(rows, return_inverse=True))


class CaptureRecorder(Recorder):
    """A user's captures. A rejected draft token's values are overwritten, or lie past the end."""

    def __init__(self, selection: Selection, prompt: int, total: int) -> None:
        self._selection, wanted = selection, selection.wanted
        by_capture = {id(own.capture): own.capture for own in wanted}
        self._positions = {key: capture.rows(prompt, total) for key, capture in by_capture.items()}
        self._orders = {key: np.argsort(positions) for key, positions in self._positions.items()}
        self._of_patterns = {id(one.capture) for one in wanted if one.site in OF_QUERIES}
        self._known_parts: dict[tuple[int, int], dict[int, _Part]] = {}
        counts = [len(self._positions[id(own.capture)]) for own in wanted]
        self.nbytes = sum(count * selection.token_bytes(own) for count, own in zip(counts, wanted, strict=True))
        queries = sum(
            {id(own.capture): n for n, own in zip(counts, wanted, strict=True) if own.site in OF_QUERIES}.values()
        )
        self.row_bytes, self.held_bytes = selection.row_bytes, 2 * min(queries, prompt) * selection.pattern_bytes

    def ask(self, chunk: Chunk) -> Chunk:
        parts = self._parts(chunk.position, chunk.stop)
        queries = None
        if patterns := [part.rows for key, part in parts.items() if key in self._of_patterns]:
            rows = np.unique(np.concatenate(patterns))
            queries = np.pad(rows, (0, power_of_two(len(rows)) - len(rows)), mode="edge")
        sites = self._selection.sites_of(tuple(parts))
        return replace(chunk, capture=chunk.capture | sites if chunk.capture else sites, queries=queries)

    def begin_layer(self, layer: int, captured: Captures) -> None:
        self._selection.begin_reducing(layer, captured)

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        parts = self._parts(chunk.position, chunk.stop)
        for wanted in self._selection.by_layer.get(layer, ()):
            if part := parts.get(id(wanted.capture)):
                values = self._selection.take(wanted, chunk, captured[wanted.site], part.rows)
                self._arrays[wanted.key][part.places] = values[part.order]

    @property
    def in_part(self) -> frozenset[str]:
        """The keys of the captures that are not a site's own value at each position, from 0 on."""
        from_0 = {key: np.array_equal(rows, np.arange(len(rows))) for key, rows in self._positions.items()}
        return frozenset(own.key for own in self._selection.wanted if own.capture.reduce or not from_0[id(own.capture)])

    def results(self, length: int) -> dict[str, NDArray[Any]]:
        """Without the positions that a sequence of this length has not reached."""
        results = {}
        for own in self._selection.wanted:
            array, reached = self._arrays.pop(own.key), self._positions[id(own.capture)] < length
            array = array if reached.all() else array[reached]
            results[own.key] = array[..., :length] if own.site in OF_KEYS and not own.capture.reduce else array
        return results

    @functools.cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        forms = ((own, *self._selection.forms[own.key]) for own in self._selection.wanted)
        return {w.key: np.zeros((len(self._positions[id(w.capture)]), *shape), dtype) for w, dtype, shape in forms}

    def _parts(self, start: int, stop: int) -> dict[int, _Part]:
        """For each capture that has some of these positions. Every layer asks for the same."""
        if (start, stop) not in self._known_parts:
            if len(self._known_parts) == MOST_KNOWN_PARTS:
                self._known_parts.clear()
            parts = self._known_parts[start, stop] = {}
            for key, positions in self._positions.items():
                order = self._orders[key]
                places = order[slice(*np.searchsorted(positions, (start, stop), sorter=order))]
                if len(places):
                    parts[key] = _Part.of(places, positions[places] - start)
        return self._known_parts[start, stop]


class Recorders(Recorder):
    """Several at once."""

    def __init__(self, *recorders: Recorder | None) -> None:
        self._all = [own for own in recorders if own]
        self.sites = frozenset[str]().union(*(own.sites for own in self._all))
        self.wants_all_logits = any(own.wants_all_logits for own in self._all)
        for size in ("nbytes", "row_bytes", "held_bytes"):
            setattr(self, size, sum(getattr(own, size) for own in self._all))

    def __bool__(self) -> bool:
        return bool(self._all)

    def ask(self, chunk: Chunk) -> Chunk:
        return functools.reduce(lambda asked, own: own.ask(asked), self._all, chunk)

    def begin_layer(self, layer: int, captured: Captures) -> None:
        for recorder in self._all:
            recorder.begin_layer(layer, captured)

    def add_layer(self, layer: int, chunk: Chunk, captured: Captures) -> None:
        for own in self._all:
            if not own.sites or not own.sites.isdisjoint(captured):
                own.add_layer(layer, chunk, captured)

    def add_logits(self, chunk: Chunk, first_token: int, logits: NDArray[np.float32]) -> None:
        for own in self._all:
            own.add_logits(chunk, first_token, logits)
