"""What is attributed: a weighted sum of log-probabilities. That covers a target, a difference of two, and a loss."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.corpus.documents import Document


class Terms(NamedTuple):
    """One document's part: the log-probability of each token after each position, times its weight."""

    positions: NDArray[np.intp]
    tokens: NDArray[np.int32]
    weights: NDArray[np.float64]

    def metric(self, logits: Any) -> Any:
        totals = jax.nn.logsumexp(logits[self.positions], axis=-1)
        return ((logits[self.positions, self.tokens] - totals) * self.weights.astype(np.float32)).sum()

    def only(self, chosen: Any) -> "Terms":
        return Terms(self.positions[chosen], self.tokens[chosen], self.weights[chosen])


def answer_terms(document: Document, target: int, versus: int | None) -> Terms:
    """A difference of two log-probabilities is that of their logits."""
    tokens = np.array([target] if versus is None else [target, versus], np.int32)
    return Terms(np.full(len(tokens), len(document.ids) - 1), tokens, np.array([1.0, -1.0])[: len(tokens)])


def loss_terms(documents: list[Document]) -> list[Terms]:
    """The mean negative log-likelihood of every token but a document's first and an image's."""
    positions = [np.flatnonzero(document.targets[1:] >= 0) for document in documents]
    weight = -1 / max(1, sum(map(len, positions)))
    return [Terms(own, d.ids[own + 1], np.full(len(own), weight)) for d, own in zip(documents, positions, strict=True)]
