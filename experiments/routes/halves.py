"""Dividing a trace in two, so that a figure is fitted on one half and scored on the other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.corpus.documents import MAX_DOMAINS
from kimi_k3.experiments.routes.traces import TraceRows


def half_of(numbers: NDArray[Any]) -> NDArray[np.intp]:
    """0, 1, 1, 0, 1, 0, 0, 1 and so on. Unlike taking turns, it is even over any period that the corpus may have."""
    return np.bitwise_count(numbers).astype(np.intp) % 2


class Numbering:
    """Numbers the rows of each group from 0, across batches."""

    def __init__(self, groups: int) -> None:
        self.counts = np.zeros(groups, np.int64)

    def number(self, groups: NDArray[np.intp]) -> NDArray[np.int64]:
        order = np.argsort(groups, kind="stable")
        within = np.empty(len(groups), np.int64)
        within[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
        numbers = self.counts[groups] + within
        self.counts += np.bincount(groups, minlength=len(self.counts))
        return numbers


class Halves:
    """Deals each domain's documents to the two halves, so that both have every domain. Give it one layer's batches."""

    def __init__(self, most_tokens: NDArray[np.int64] | None = None) -> None:
        """A document that has more than its domain's `most_tokens` is dealt in pieces of that length."""
        self._most_tokens = np.full(MAX_DOMAINS, np.iinfo(np.int64).max) if most_tokens is None else most_tokens
        self._document = np.full(MAX_DOMAINS, -1)  # each domain's latest
        self._length = np.zeros(MAX_DOMAINS, np.int64)  # of that document, so far
        self._dealt = np.zeros(MAX_DOMAINS, np.int64)

    def deal(self, batch: TraceRows) -> NDArray[np.intp]:
        halves = np.empty(len(batch.domain), np.intp)
        for domain in np.unique(batch.domain):
            rows = batch.domain == domain
            documents = batch.document[rows]
            places = np.arange(len(documents)) - np.searchsorted(documents, documents)
            places += self._length[domain] * (documents == self._document[domain])
            dealt = self._dealt[domain] + np.cumsum(places % self._most_tokens[domain] == 0)
            halves[rows] = half_of(dealt - 1)
            self._document[domain] = documents[-1]
            self._length[domain] = places[-1] + 1
            self._dealt[domain] = dealt[-1]
        return halves
