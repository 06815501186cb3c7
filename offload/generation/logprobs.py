"""Log-probabilities of given tokens and of the best ones, from logits that come a slice of the vocabulary at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Scored(NamedTuple):
    token: int
    logprob: float
    best: list[tuple[int, float]]


class Scorer:
    """Scores under the model's own distribution, before temperature and top-p."""

    def __init__(self, tokens: NDArray[np.int32], count: int) -> None:
        self._tokens, self._count = tokens, count
        self._total, self._chosen = np.full((2, len(tokens)), -np.inf)
        self._best_ids, self._best = np.zeros((len(tokens), 0), int), np.zeros((len(tokens), 0))

    def add(self, first_token: int, logits: NDArray[np.float32]) -> None:
        wide = logits[: len(self._tokens)].astype(np.float64)
        peak = wide.max(axis=1)
        self._total = np.logaddexp(self._total, peak + np.log(np.exp(wide - peak[:, None]).sum(axis=1)))
        here = np.flatnonzero((self._tokens >= first_token) & (self._tokens < first_token + wide.shape[1]))
        self._chosen[here] = wide[here, self._tokens[here] - first_token]
        own = np.argpartition(-wide, min(self._count, wide.shape[1] - 1), axis=1)[:, : self._count]
        ids, values = np.hstack([self._best_ids, first_token + own]), np.hstack([self._best, _take(wide, own)])
        order = np.lexsort((ids, -values), axis=1)[:, : self._count]
        self._best_ids, self._best = _take(ids, order), _take(values, order)

    def results(self) -> list[Scored]:
        chosen, best = (self._chosen - self._total).tolist(), (self._best - self._total[:, None]).tolist()
        rows = zip(self._tokens.tolist(), chosen, self._best_ids.tolist(), best, strict=True)
        return [Scored(token, logprob, list(zip(ids, values, strict=True))) for token, logprob, ids, values in rows]


def _take(values: NDArray, places: NDArray) -> NDArray:
    return np.take_along_axis(values, places, axis=1)
