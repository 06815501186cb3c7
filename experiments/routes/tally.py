"""One layer's routing statistics, gathered batch by batch in memory that does not grow with the trace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.experiments.corpus.documents import MAX_DOMAINS
from kimi_k3.experiments.routes.halves import Halves, Numbering, half_of
from kimi_k3.experiments.routes.traces import TraceRows, sort_keys

LAGS = (1, 2, 4, 8, 16, 32)
WINDOWS = (1, 2, 4, 8, 16, 32, 64)
PAIR_TOKENS = 1 << 15  # co-activation looks at no more tokens of a layer than this, evenly spaced


def used_places(batch: TraceRows) -> NDArray[np.bool_]:
    """A policy leaves an expert out by giving it no weight. It is then not read, and counts in no figure."""
    return np.ones(batch.ids.shape, bool) if batch.weights is None else batch.weights != 0


class Tally:
    def __init__(self, experts: int, top_k: int, frequent: NDArray[np.intp], tokens: int) -> None:
        """`frequent` is the sorted ids of the tokens to follow, and `tokens` the layer's length."""
        self.experts, self.top_k, self.tokens = experts, top_k, 0
        self.by_domain = np.zeros((2, MAX_DOMAINS, experts), np.int64)  # in two halves of its documents
        self.by_token = np.zeros((2, len(frequent), experts), np.int64)  # in two halves of its occurrences
        self.domain_tokens = np.zeros(MAX_DOMAINS, np.int64)
        self.occurrences = Numbering(len(frequent))
        self._halves = Halves()
        self._route_sizes: set[int] = set()
        self.pairs, self.pair_tokens = np.zeros((experts, experts), np.float32), 0
        self.saliency: NDArray[np.float64] | None = None
        self.domain_saliency = np.zeros((MAX_DOMAINS, experts))
        self.rank_shares: NDArray[np.float64] | None = None
        # Each of these is a sum, and what to divide it by.
        self.overlap, self.union, self.recalled = np.zeros((len(LAGS), 2)), np.zeros((len(WINDOWS), 2)), np.zeros(2)
        self._frequent, self._stride = frequent, -(-tokens // PAIR_TOKENS)
        self._past = np.zeros((0, -(-experts // 64)), np.uint64), np.zeros(0, np.int64)

    @property
    def load(self) -> NDArray[np.int64]:
        return self.by_domain.sum(axis=(0, 1))

    @property
    def mean_k(self) -> float:
        return float(self.load.sum() / self.tokens)

    def add(self, batch: TraceRows) -> None:
        ids = batch.ids
        used = used_places(batch)
        chosen = np.zeros((len(ids), 64 * self._past[0].shape[1]), bool)
        chosen[np.nonzero(used)[0], ids[used]] = True
        self._route_sizes.update(np.unique(used.sum(axis=1)).tolist())
        self.domain_tokens += np.bincount(batch.domain, minlength=MAX_DOMAINS)
        _count(self.by_domain, self._halves.deal(batch), batch.domain, ids, used)
        if batch.token is not None:
            followed = np.isin(batch.token, self._frequent)
            tokens = np.searchsorted(self._frequent, batch.token[followed])
            _count(self.by_token, half_of(self.occurrences.number(tokens)), tokens, ids[followed], used[followed])
        if batch.weights is not None:
            shares = batch.weights / np.maximum(batch.weights.sum(axis=1, keepdims=True), 1e-30)
            self.rank_shares = _plus(self.rank_shares, np.sort(shares)[:, ::-1].sum(axis=0, dtype=np.float64))
        if batch.saliency is not None:
            self.saliency = _plus(self.saliency, np.bincount(ids.ravel(), batch.saliency.ravel(), self.experts))
            cells = (batch.domain[:, None] * self.experts + ids).ravel()
            sums = np.bincount(cells, batch.saliency.ravel(), self.domain_saliency.size)
            self.domain_saliency += sums.reshape(self.domain_saliency.shape)
        if batch.guess is not None:
            self.recalled += np.take_along_axis(chosen, batch.guess, axis=1).sum(), used.sum()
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
            shared = sets[rows] & sets[rows - lag]
            self.overlap[number] += np.bitwise_count(shared).sum(), np.bitwise_count(sets[rows]).sum()
        union = sets.copy()
        for number, window in enumerate(WINDOWS):
            if back := window // 2:
                union[back:] |= union[:-back]
            rows = reaching(window - 1)
            self.union[number] += np.bitwise_count(union[rows]).sum(), len(rows)
        self._past = sets[-max(WINDOWS) :], places[-max(WINDOWS) :]

    def figures(self) -> dict[str, Any]:
        """The layer's figures, each with its chance level: what uniformly random choices of k experts would give."""
        rng = np.random.default_rng(0)
        share = self.mean_k / self.experts

        def by_chance(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
            return rng.binomial(tokens[:, None], share, (len(tokens), self.experts))

        load = self.load
        loads = by_chance(np.full(16, self.tokens))
        figures: dict[str, Any] = {}
        for name, measure in {"entropy_bits": _entropy, "gini": _gini, "max_load": _max_load}.items():
            figures |= {name: measure(load), f"{name}_chance": float(np.mean([measure(row) for row in loads]))}
        figures |= {"unused": float(np.mean(load == 0)), "unused_chance": (1 - share) ** self.tokens}
        groupings = {
            "domain_bits": (self.by_domain.sum(axis=0), self.domain_tokens),
            "token_bits": (self.by_token.sum(axis=0), self.occurrences.counts),
        }
        for name, (counts, tokens) in groupings.items():
            known = np.count_nonzero(counts.sum(axis=1)) > 1
            figures[name] = _information(counts) if known else None
            figures[f"{name}_chance"] = _information(by_chance(tokens)) if known else None
        scores = self.pair_scores()
        figures["coactivation"] = float(np.nanmean(scores**2)) if np.isfinite(scores).any() else None
        figures["coactivation_chance"] = 1.0
        recall = float(self.recalled[0] / self.recalled[1]) if self.recalled[1] else None
        return figures | {"lookahead_recall": recall, "lookahead_recall_chance": self.top_k / self.experts}

    def expected_pairs(self) -> NDArray[np.float64]:
        """The count of each pair if experts kept their loads, but were otherwise independent given that there are k."""
        shares = np.diag(self.pairs).astype(np.float64) / self.pair_tokens
        crowding = _crowding(shares)
        both = np.outer(shares, shares) - np.outer(crowding, crowding)
        least, most = np.maximum(0, np.add.outer(shares, shares) - 1), np.minimum.outer(shares, shares)
        return self.pair_tokens * np.clip(both, least, most) * (self.mean_k > 1)

    def pair_scores(self) -> NDArray[np.float64]:
        """For each pair once, how many deviations its count is from the expected one; NaN where it cannot vary.

        All are NaN if tokens differ in their number of experts, since the expected counts do not hold then.
        """
        both, loads = self.expected_pairs(), np.diag(self.pairs).astype(np.float64)
        only = loads[:, None] - both
        cells = np.stack([both, only, only.T, self.pair_tokens - both - only - only.T])  # of the pair's 2 x 2 table
        free = np.triu((cells > 1e-6).all(axis=0), 1) & (len(self._route_sizes) == 1)
        return (self.pairs - both) * np.sqrt((1 / np.where(free, cells, np.nan)).sum(axis=0))


def _crowding(shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """A token has exactly k experts, so an expert's covariances with the others, -c_i c_j, cancel its variance."""
    variances = shares * (1 - shares)
    crowding = np.sqrt(variances)
    for _ in range(200):
        crowding = np.sqrt(crowding * variances / np.maximum(crowding.sum() - crowding, 1e-30))
    return crowding


def _count(
    totals: NDArray[np.int64], halves: NDArray[Any], groups: NDArray[Any], ids: NDArray[Any], used: NDArray[np.bool_]
) -> None:
    """Add each row's experts to `totals` [2, groups, experts]."""
    cells = (halves * totals.shape[1] + groups)[:, None] * totals.shape[2] + ids
    totals += np.bincount(cells[used], minlength=totals.size).reshape(totals.shape)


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
