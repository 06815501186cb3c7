"""Speculative decoding: proposing draft tokens, and deciding how many of them are worth a row in the pass.

The model's own choice at each position decides, with a key that depends on the seed and the position alone. So a draft
changes the time and never the tokens, sampled ones included.
"""

from collections.abc import Callable
from typing import Protocol

from kimi_k3.offload.generation.request import Sampling
from kimi_k3.offload.memory.plan import Plan

NGRAM = "ngram"
DRAFT_TOKENS, MAX_DRAFT_TOKENS = 4, 16
NGRAM_ORDERS = (6, 4, 3, 2)
PRIOR = (0.4, 0.55, 0.7, 0.8, 0.85, 0.9)  # the chance that a draft token is right, by the streak before it
MEMORY = 0.85  # the share of such a chance that is kept when an outcome updates it
LONGEST_REST = 256  # tokens for which a costly proposer is left alone after a run of misses
COMPUTE_SPEED = 8  # how much faster weights are multiplied than brought in
OVERHEAD = 0.3  # of a pass, in rows' worth of computing


class Proposer(Protocol):
    free: bool  # whether a proposal takes next to no time

    def streak(self, tokens: list[int]) -> int | None:
        """How many of the latest tokens it would have proposed correctly. None if it has no proposal."""

    def propose(self, tokens: list[int], count: int) -> list[int]: ...


Drafter = Callable[[Sampling], Proposer]  # makes a proposer for each request


class Ngrams:
    """Proposes the tokens that followed the last time the context's final tokens occurred."""

    free = True

    def __init__(self, sampling: Sampling | None = None) -> None:
        self._ends: dict[int, int] = {}  # by a pair of tokens, where its latest occurrence ends
        self._earlier: list[int] = []  # for each end, that of the occurrence before, or 0
        self._source = 0

    def streak(self, tokens: list[int]) -> int | None:
        for end in range(len(self._earlier), len(tokens) + 1):
            pair = hash(tuple(tokens[max(0, end - 2) : end]))
            self._earlier.append(self._ends.get(pair, 0))
            self._ends[pair] = end
        ends = [len(tokens)]
        while len(ends) <= 32 and (end := self._earlier[ends[-1]]):
            ends.append(end)
        for order in NGRAM_ORDERS:
            for self._source in ends[1:]:
                if tokens[max(0, self._source - order) : self._source] == tokens[-order:]:
                    return order - 2
        return None

    def propose(self, tokens: list[int], count: int) -> list[int]:
        return (tokens[self._source : self._source + count] * count)[:count]


def pass_cost(plan: Plan, top_k: int, requests: int) -> Callable[[int], float]:
    """A request's part of a pass's time, as a function of its rows, in bytes read. Each row reads its own experts."""
    tier = plan.gpu or plan
    needs = tier.needs
    backbone, routed = sum(needs.block_bytes), top_k * needs.moe_layers * needs.expert_bytes
    paged, missed = backbone - tier.resident_bytes, routed * (1 - tier.cache_slots / needs.experts)
    computing = (backbone + routed) / COMPUTE_SPEED
    return lambda rows: max(paged / requests + rows * missed, rows * computing) + OVERHEAD * computing / requests


class Draft:
    """One request's draft tokens. One that gets no row is still compared with the token that comes, to learn from."""

    def __init__(self, proposer: Proposer) -> None:
        self.proposer, self._rates = proposer, list(PRIOR)
        self._open: list[int] = []
        self._streak = self._rest = self._next_rest = 0

    def propose(self, tokens: list[int], most: int, cost: Callable[[int], float]) -> list[int]:
        streak = self.proposer.streak(tokens)
        if streak is None or not most:
            return []
        self._streak, width = streak, self.width(streak, most, cost)
        if width or self.proposer.free or not self._rest:
            self._open = self.proposer.propose(tokens, width + 1 if self.proposer.free else max(1, width))
        self._rest = max(0, self._rest - 1)
        return self._open[:width]

    def width(self, streak: int, most: int, cost: Callable[[int], float]) -> int:
        """The number of draft tokens that gives the most tokens for the time."""
        chance, expected = 1.0, [1.0]
        for place in range(most):
            chance *= self._rates[min(streak + place, len(PRIOR) - 1)]
            expected.append(expected[-1] + chance)
        return max(range(most + 1), key=lambda width: expected[width] / cost(1 + width))

    def learn(self, tokens: list[int]) -> None:
        for place, (drafted, token) in enumerate(zip(self._open, tokens, strict=False)):
            kind = min(self._streak + place, len(PRIOR) - 1)
            self._rates[kind] = MEMORY * self._rates[kind] + (1 - MEMORY) * (drafted == token)
            self._rest = self._next_rest = 0 if drafted == token else min(LONGEST_REST, 4 * self._next_rest + 2)
        self._open = []
