"""One layer's routing statistics, gathered batch by batch in memory that does not grow with the trace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.corpus.documents import MAX_DOMAINS
from kimi_k3.experiments.routes.traces import TraceRows, sort_keys

LAGS = (1, 2, 4, 8, 16, 32)
WINDOWS = (1, 2, 4, 8, 16, 32, 64)
PAIR_TOKENS = 1 << 15  # co-activation looks at no more tokens of a layer than this, evenly spaced


class Tally:
    def __init__(self, experts: int, top_k: int, frequent: NDArray[np.intp], tokens: int) -> None:
        """`frequent` is the sorted ids of the tokens to follow, and `tokens` the layer's length."""
        self.experts, self.top_k, self.tokens = experts, top_k, 0
        self.by_domain = np.zeros((2, MAX_DOMAINS, experts), np.int64)  # in two halves of the documents
        self.by_token = np.zeros((len(frequent), experts), np.int64)
        self.pairs, self.pair_tokens = np.zeros((experts, experts), np.float32), 0
        self.saliency: NDArray[np.float64] | None = None
        self.reap_sums = np.zeros((2, MAX_DOMAINS, experts))  # by domain: saliency, and the choices that had a weight
        self.rank_shares: NDArray[np.float64] | None = None
        # Each of these is a sum, and the number of tokens in it.
        self.overlap, self.union, self.recalled = np.zeros((len(LAGS), 2)), np.zeros((len(WINDOWS), 2)), np.zeros(2)
        self._frequent, self._stride = frequent, -(-tokens // PAIR_TOKENS)
        self._past = np.zeros((0, -(-experts // 64)), np.uint64), np.zeros(0, np.int64)

    @property
    def load(self) -> NDArray[np.int64]:
        return self.by_domain.sum(axis=(0, 1))

    def add(self, batch: TraceRows) -> None:
        ids, rows = batch.ids, np.arange(len(batch.ids))[:, None]
        chosen = np.zeros((len(ids), 64 * self._past[0].shape[1]), bool)
        chosen[rows, ids] = True
        half = np.bitwise_count(batch.document).astype(np.intp) % 2  # even over any period, such as that of the domains
        self.by_domain += _count(half * MAX_DOMAINS + batch.domain, ids, self.by_domain.shape)
        if batch.token is not None:
            followed = np.isin(batch.token, self._frequent)
            tokens = np.searchsorted(self._frequent, batch.token[followed])
            self.by_token += _count(tokens, ids[followed], self.by_token.shape)
        if batch.weights is not None:
            shares = batch.weights / np.maximum(batch.weights.sum(axis=1, keepdims=True), 1e-30)
            self.rank_shares = _plus(self.rank_shares, np.sort(shares)[:, ::-1].sum(axis=0, dtype=np.float64))
        if batch.saliency is not None:
            self.saliency = _plus(self.saliency, np.bincount(ids.ravel(), batch.saliency.ravel(), self.experts))
            cells = (batch.domain[:, None] * self.experts + ids).ravel()
            has_weight = np.ones(ids.shape) if batch.weights is None else batch.weights != 0
            for total, values in zip(self.reap_sums, (batch.saliency, has_weight), strict=True):
                total += np.bincount(cells, values.ravel(), total.size).reshape(total.shape)
        if batch.guess is not None:
            self.recalled += chosen[rows, batch.guess].sum() / self.top_k, len(ids)
        sampled = chosen[-self.tokens % self._stride :: self._stride, : self.experts].astype(np.float32)
        self.pairs += sampled.T @ sampled
        self.pair_tokens += len(sampled)
        places = sort_keys(batch.document, batch.position)
        self._look_back(np.packbits(chosen, axis=1).view(np.uint64), places)
        self.tokens += len(ids)

    def _look_back(self, new_sets: NDArray[np.uint64], new_places: NDArray[np.int64]) -> None:
        """Sets of experts are bit masks. A token looks back only over consecutive positions of its own document."""
        sets, places = np.concatenate([self._past[0], new_sets]), np.concatenate([self._past[1], new_places])

        def reaching(lag: int) -> NDArray[np.intp]:
            rows = np.arange(max(lag, len(self._past[1])), len(places))
            return rows[places[rows] - places[rows - lag] == lag]

        for number, lag in enumerate(LAGS):
            rows = reaching(lag)
            self.overlap[number] += np.bitwise_count(sets[rows] & sets[rows - lag]).sum() / self.top_k, len(rows)
        union = sets.copy()
        for number, window in enumerate(WINDOWS):
            if back := window // 2:
                union[back:] |= union[:-back]
            rows = reaching(window - 1)
            self.union[number] += np.bitwise_count(union[rows]).sum(), len(rows)
        self._past = sets[-max(WINDOWS) :], places[-max(WINDOWS) :]

    def figures(self) -> dict[str, Any]:
        """The layer's figures, each with its chance level: what uniformly random choices of k experts would give."""
        rng, share = np.random.default_rng(0), self.top_k / self.experts

        def by_chance(counts: NDArray[np.int64]) -> NDArray[np.int64]:
            return rng.binomial(counts.sum(axis=-1, keepdims=True) // self.top_k, share, counts.shape)

        load, domains = self.load, self.by_domain.sum(axis=0)
        loads = by_chance(np.tile(load, (16, 1)))
        figures: dict[str, Any] = {}
        for name, measure in {"entropy_bits": _entropy, "gini": _gini, "max_load": _max_load}.items():
            figures |= {name: measure(load), f"{name}_chance": float(np.mean([measure(row) for row in loads]))}
        figures |= {"unused": float(np.mean(load == 0)), "unused_chance": (1 - share) ** self.tokens}
        for name, counts in {"domain_bits": domains, "token_bits": self.by_token}.items():
            known = np.count_nonzero(counts.sum(axis=1)) > 1
            figures[name] = _information(counts) if known else None
            figures[f"{name}_chance"] = _information(by_chance(counts)) if known else None
        scores = self.pair_scores()
        figures["coactivation"] = float(np.nanmean(scores**2)) if np.isfinite(scores).any() else None
        figures["coactivation_chance"] = 1.0
        recall = float(self.recalled[0] / self.recalled[1]) if self.recalled[1] else None
        return figures | {"lookahead_recall": recall, "lookahead_recall_chance": share}

    def expected_pairs(self) -> NDArray[np.float64]:
        """The count of each pair if experts kept their loads, but were otherwise independent given that there are k."""
        shares = np.diag(self.pairs).astype(np.float64) / self.pair_tokens
        crowding = _crowding(shares)
        both = np.outer(shares, shares) - np.outer(crowding, crowding)
        least, most = np.maximum(0, np.add.outer(shares, shares) - 1), np.minimum.outer(shares, shares)
        return self.pair_tokens * np.clip(both, least, most) * (self.top_k > 1)

    def pair_scores(self) -> NDArray[np.float64]:
        """For each pair once, how many deviations its count is from the expected one; NaN where it cannot vary."""
        both, loads = self.expected_pairs(), np.diag(self.pairs).astype(np.float64)
        only = loads[:, None] - both
        cells = np.stack([both, only, only.T, self.pair_tokens - both - only - only.T])  # of the pair's 2 x 2 table
        free = np.triu((cells > 1e-6).all(axis=0), 1)
        return (self.pairs - both) * np.sqrt((1 / np.where(free, cells, np.nan)).sum(axis=0))


def _crowding(shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """A token has exactly k experts, so an expert's covariances with the others, -c_i c_j, cancel its variance."""
    variances = shares * (1 - shares)
    crowding = np.sqrt(variances)
    for _ in range(200):
        crowding = np.sqrt(crowding * variances / np.maximum(crowding.sum() - crowding, 1e-30))
    return crowding


def _count(groups: NDArray[Any], ids: NDArray[np.int32], shape: tuple[int, ...]) -> NDArray[np.int64]:
    return np.bincount((groups[:, None] * shape[-1] + ids).ravel(), minlength=int(np.prod(shape))).reshape(shape)


def _plus(total: NDArray[np.float64] | None, more: NDArray[Any]) -> NDArray[np.float64]:
    return more if total is None else total + more


def _entropy(counts: NDArray[np.int64]) -> float:
    shares = counts[counts > 0] / max(1, counts.sum())
    return float(-np.sum(shares * np.log2(shares)))


def _gini(counts: NDArray[np.int64]) -> float:
    ranks = 2 * np.arange(1, len(counts) + 1) - len(counts) - 1
    return float(ranks @ np.sort(counts) / max(1, len(counts) * counts.sum()))


def _max_load(counts: NDArray[np.int64]) -> float:
    return float(len(counts) * counts.max() / max(1, counts.sum()))


def _information(counts: NDArray[np.int64]) -> float:
    """The mutual information between a row of `counts` and an expert, in bits."""
    return _entropy(counts.sum(axis=0)) + _entropy(counts.sum(axis=1)) - _entropy(counts)
