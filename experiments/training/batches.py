"""Which documents are held out, and which each step takes. Both follow from the corpus and the seed alone."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.training.options import BATCH_TOKENS, LEAST_STEPS, MOST_STEPS, Hyperparameters

LEAST_HELD_SOURCES = 2  # if fewer would be held out, each is cut instead


def split(documents: list[Document], share: float) -> tuple[list[Document], list[Document]]:
    """Those to train on, and those held out: whole sources or groups, spread evenly through the corpus.

    Where those are few, as with a book, each gives up its end. A copy of a held-out document is not trained on.
    """
    sources: dict[str, list[Document]] = {}
    for document in documents:
        sources.setdefault(document.group or document.source, []).append(document)
    count = round(share * len(sources))
    if count >= LEAST_HELD_SOURCES:
        each = list(sources.values())
        held = {document for n in range(count) for document in each[(2 * n + 1) * len(each) // (2 * count)]}
    else:
        held = {document for own in sources.values() if own[1:] for document in own[-math.ceil(share * len(own)) :]}
    held = held or set(documents[-math.ceil(share * len(documents)) :])
    seen = {document.ids.tobytes() for document in held if not document.images}
    training = [one for one in documents if one not in held and one.ids.tobytes() not in seen and one.counted.any()]
    if not training:
        raise K3Error(
            "No document is left to train on beside those that are held out. Give a larger corpus, or cut it into "
            "more documents with a lower --seq_len."
        )
    return training, [document for document in documents if document in held]


class Batches:
    """Each epoch takes the documents in another order. A step has as many whole documents as fit in its tokens."""

    def __init__(self, documents: list[Document], options: Hyperparameters) -> None:
        self._documents = documents
        self._seed = options.seed
        self.epoch_tokens = sum(len(document.ids) for document in documents)
        longest = max(len(document.ids) for document in documents)
        self.tokens = options.batch_tokens or max(longest, min(BATCH_TOKENS, self.epoch_tokens // LEAST_STEPS))
        if self.tokens < longest:
            raise K3Error(f"A document has {longest:,} tokens, more than batch_tokens. Raise that, or lower --seq_len.")
        self.steps = options.steps or self._steps_for(options.epochs or 1)

    def __iter__(self) -> Iterator[list[Document]]:
        batches = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        return itertools.islice(batches, self.steps)

    def _epoch(self, number: int) -> list[list[Document]]:
        """`RandomState` keeps its draws from one version of NumPy to the next."""
        batches, room = list[list[Document]](), 0
        for place in np.random.RandomState([self._seed, number]).permutation(len(self._documents)):
            document = self._documents[place]
            if len(document.ids) > room:
                batches.append([])
                room = self.tokens
            batches[-1].append(document)
            room -= len(document.ids)
        return batches

    def _steps_for(self, epochs: float) -> int:
        if epochs * len(self._epoch(0)) > MOST_STEPS:
            raise K3Error(f"{epochs:g} epochs are more than {MOST_STEPS:,} steps.")
        whole = int(epochs)
        steps = sum(len(self._epoch(number)) for number in range(whole))
        return max(1, steps + math.ceil((epochs - whole) * len(self._epoch(whole))))
