"""Drawing `max_tokens` from all through a corpus as it streams, equally from each domain."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.corpus.encoding import Encoder
from kimi_k3.experiments.corpus.rows import Row

# The multiples of these, modulo 1, are spread evenly. So the documents with the highest keys are too.
ROW_STEP, PIECE_STEP = (math.sqrt(5) - 1) / 2, math.sqrt(2) - 1


class Candidate(NamedTuple):
    key: float
    place: tuple[int, int]  # the number of its row, and its own in that row
    document: Document


def sample(rows: Iterable[Row], encoder: Encoder, max_tokens: int) -> list[Document]:
    """In the corpus's order. A row is encoded only if one of its documents could be among the best so far."""
    best: dict[str, list[Candidate]] = defaultdict(list)  # heaps, each with just enough tokens for the whole sample
    seen, held = Counter[str](), Counter[str]()
    for number, row in enumerate(rows):
        seen[row.domain] += 1
        heap, start = best[row.domain], seen[row.domain] * ROW_STEP
        keys = ((start + piece * PIECE_STEP) % 1 for piece in range(encoder.most_documents(row)))
        if held[row.domain] >= max_tokens and max(keys) < heap[0].key:
            continue
        for piece, document in enumerate(encoder.documents(row)):
            own = replace(document, ids=document.ids.copy())  # which lets the rest of its row go
            heapq.heappush(heap, Candidate((start + piece * PIECE_STEP) % 1, (number, piece), own))
            held[row.domain] += len(document.ids)
            while held[row.domain] - len(heap[0].document.ids) >= max_tokens:
                held[row.domain] -= len(heapq.heappop(heap).document.ids)
    ranked = {domain: sorted(heap, reverse=True) for domain, heap in best.items()}
    drawn = share_out({domain: (own.document for own in heap) for domain, heap in ranked.items()}, max_tokens)
    places = {domain: (own.place for own in heap) for domain, heap in ranked.items()}
    return [document for document in sorted(drawn, key=lambda own: next(places[own.domain])) if document.counted.any()]


def share_out(streams: dict[str, Iterator[Document]], max_tokens: int) -> list[Document]:
    """Take from the domain that has the fewest tokens so far, and no more than its share of what is left."""
    taken, documents, left = dict.fromkeys(streams, 0), [], max_tokens
    while left and taken:
        domain = min(taken, key=taken.__getitem__)
        if (document := next(streams[domain], None)) is None:
            del taken[domain]
            continue
        share = -(-(left + sum(taken.values())) // len(taken)) - taken[domain]
        documents.append(document := document.part(0, min(left, max(2, share))))
        taken[domain] += len(document.ids)
        left -= len(document.ids)
    return documents
