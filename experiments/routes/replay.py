"""The tokens that the cache curves decode: a sample of the trace in which each domain has its share."""

import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.routes.cache_sim import UNUSED, Requests
from kimi_k3.experiments.routes.halves import Halves, Numbering
from kimi_k3.experiments.routes.traces import Trace, TraceRows

CACHE_REQUESTS = 1_500_000  # about the most that are simulated
RUN_TOKENS = 128  # a cache lives on what neighbours share, so the sample is runs of consecutive tokens
LEAST_PIECES = 4  # of a domain, so that both halves get their share of one that has few documents


class Replay:
    """Call `begin_layer`, and then give it that layer's batches."""

    def __init__(self, trace: Trace, domain_tokens: NDArray[np.int64]) -> None:
        self._experts = trace.experts
        self._domain_tokens = domain_tokens
        tokens = int(domain_tokens.sum())
        wanted = min(tokens, max(2, CACHE_REQUESTS // (len(trace.layers) * trace.top_k)))
        self._stride = tokens / max(1, wanted // RUN_TOKENS)
        self._margin = self._stride * (1 - wanted / tokens) / 2  # on either side of a run
        self._routes: list[list[NDArray[np.int32]]] = []
        self._loads: list[NDArray[np.int64]] = []

    def begin_layer(self) -> None:
        self._numbering = Numbering(len(self._domain_tokens))
        self._halves = Halves(np.maximum(1, -(-self._domain_tokens // LEAST_PIECES)))
        self._sampled_halves: list[NDArray[np.intp]] = []
        self._routes.append([])
        self._loads.append(np.zeros((2, self._experts), np.int64))

    def add(self, batch: TraceRows, used: NDArray[np.bool_]) -> None:
        halves = self._halves.deal(batch)
        for half, load in enumerate(self._loads[-1]):
            load += np.bincount(batch.ids[used & (halves == half)[:, None]], minlength=self._experts)
        # The runs are evenly spaced through the tokens as they would stand if they were sorted by domain.
        domain_starts = np.cumsum(self._domain_tokens) - self._domain_tokens
        phase = (domain_starts[batch.domain] + self._numbering.number(batch.domain) + 0.5) % self._stride
        sampled = (self._margin <= phase) & (phase <= self._stride - self._margin)
        self._routes[-1].append(np.where(used, batch.ids, UNUSED)[sampled])
        self._sampled_halves.append(halves[sampled])

    def requests(self) -> Requests:
        routes = np.stack([np.concatenate(batches) for batches in self._routes])
        return Requests(routes, np.concatenate(self._sampled_halves), np.stack(self._loads, axis=1))
