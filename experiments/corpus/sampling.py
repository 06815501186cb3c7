"""Drawing `max_tokens` from all through a corpus as it streams, equally from each domain."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kimi_k3.experiments.corpus.documents import MAX_DOMAINS, Document
from kimi_k3.experiments.corpus.domains import POOLED
from kimi_k3.experiments.corpus.encoding import Encoder
from kimi_k3.experiments.corpus.rows import Row

# The multiples of these, modulo 1, are spread evenly. So the documents with the highest keys are too.
ROW_STEP, PIECE_STEP = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


class Candidate(NamedTuple):
    key: float
    place: tuple[int, int]  # the number of its row, and its own in that row
    document: Document


@dataclass
class Best:
    """A domain's documents with the highest keys, with just enough tokens for the whole sample."""

    enough: int
    heap: list[Candidate] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0

    def would_take(self, key: float) -> bool:
        return self.tokens < self.enough or key >= self.heap[0].key

    def add(self, candidate: Candidate) -> None:
        heapq.heappush(self.heap, candidate)
        self.tokens += len(candidate.document.ids)
        while self.tokens - len(self.heap[0].document.ids) >= self.enough:
            self.tokens -= len(heapq.heappop(self.heap).document.ids)


def sample(rows: Iterable[Row], encoder: Encoder, max_tokens: int) -> list[Document]:
    """In the corpus's order. A row is encoded only if one of its documents could be among the best so far.

    With more domains than the limit, all rows are drawn from as one.
    """
    by_domain: dict[str, Best] = defaultdict(lambda: Best(max_tokens))
    is_pooled = False
    for number, row in enumerate(rows):
        if not is_pooled and row.domain not in by_domain and len(by_domain) == MAX_DOMAINS:
            by_domain = {POOLED: _merged(by_domain.values(), max_tokens)}
            is_pooled = True
        best = by_domain[POOLED if is_pooled else row.domain]
        best.rows += 1
        start = best.rows * ROW_STEP
        if best.would_take(max((start + piece * PIECE_STEP) % 1 for piece in range(encoder.most_documents(row)))):
            for piece, document in enumerate(encoder.documents(row)):
                copied = replace(document, ids=document.ids.copy())  # which lets the rest of its row go
                best.add(Candidate((start + piece * PIECE_STEP) % 1, (number, piece), copied))
    ranked = {domain: sorted(best.heap, reverse=True) for domain, best in by_domain.items()}
    drawn = share_out({domain: (found.document for found in heap) for domain, heap in ranked.items()}, max_tokens)
    places = {domain: (found.place for found in heap) for domain, heap in ranked.items()}
    drawn.sort(key=lambda document: next(places[POOLED if is_pooled else document.domain]))
    return [document for document in drawn if document.counted.any()]


def _merged(domains: Iterable[Best], max_tokens: int) -> Best:
    merged = Best(max_tokens)
    for best in domains:
        merged.rows += best.rows
        for candidate in best.heap:
            merged.add(candidate)
    return merged


def share_out(streams: dict[str, Iterator[Document]], max_tokens: int) -> list[Document]:
    """Take from the domain that has the fewest tokens so far, and no more than its share of what is left.

    A document that must stay whole is taken if it fits, or if it is its domain's first. No domain loses its place to
    such a one, so then the sample may be larger than `max_tokens`.
    """
    taken = dict.fromkeys(streams, 0)
    documents: list[Document] = []
    left = max_tokens
    least = 0  # that a domain's first document may have, whatever is left
    while taken and (left > 0 or (least and not all(taken.values()))):
        domain = min(taken, key=taken.__getitem__)
        document = next(streams[domain], None)
        if document is None or (document.whole and taken[domain] and len(document.ids) > left):
            del taken[domain]
            continue
        if document.whole:
            least = max(2, max_tokens // len(streams))
        else:
            share = -(-(left + sum(taken.values())) // len(taken)) - taken[domain]
            document = document.part(0, max(min(left, max(2, share)), 0 if taken[domain] else least))
        documents.append(document)
        taken[domain] += len(document.ids)
        left -= len(document.ids)
    return documents
