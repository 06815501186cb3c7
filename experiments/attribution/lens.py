"""The lens by layer: what the objective would be if the stack ended there, and which token would come first."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.experiments.attribution.objective import Terms
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.generation.logprobs import Scorer
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.spec import RunSpec

SAMPLE = 64  # positions of a corpus; the head on every position in every layer would cost as much as the model


class Lens:
    def __init__(self, config: Config, terms: list[Terms], whole: bool) -> None:
        """Unless it is `whole`, it takes evenly spaced terms, and weighs them as if they were all."""
        counts = np.array([len(own.tokens) for own in terms])
        chosen = np.unique(np.linspace(0, counts.sum() - 1, min(SAMPLE, counts.sum())).astype(int))
        starts, scale, self._whole = np.cumsum(counts) - counts, counts.sum() / max(1, len(chosen)), whole
        some = (
            own.only(chosen[(s <= chosen) & (chosen < s + len(own.tokens))] - s)
            for own, s in zip(terms, starts, strict=True)
        )
        self._terms = [own._replace(weights=own.weights * scale) for own in some]
        self._rows: list[tuple[int, int, float, NDArray[np.float32]]] = []  # layer, token, weight and vector
        self.nbytes = 8 * len(chosen) * config.layers * config.width + 32 * 512 * min(HEAD_ROWS, config.vocabulary)

    def add(self, layer: int, document: int, chunk: Chunk, vectors: NDArray[np.float32]) -> None:
        for position, token, weight in zip(*self._terms[document], strict=True):
            if chunk.position <= position < chunk.stop:
                self._rows.append((layer, token, weight, vectors[position - chunk.position].copy()))

    def finish(self, runner: Runner, spec: RunSpec, add: Callable[..., Any]) -> None:
        """Put the wave's vectors through the head, and `add` the kinds `lens` and, for one prompt, `lens best`."""
        if not self._rows:
            return
        (layers, tokens, weights, vectors), self._rows = zip(*self._rows, strict=True), []
        scorers: dict[int, Scorer] = {}
        for top, first_token, logits in runner.unembed(np.stack(vectors), spec):
            scorers.setdefault(top, Scorer(np.array(tokens[top : top + len(logits)]), 1)).add(first_token, logits)
        scores = (score for scorer in scorers.values() for score in scorer.results())
        for layer, weight, (_, logprob, [(best, best_logprob)]) in zip(layers, weights, scores, strict=True):
            add("lens", layer, [weight * logprob])
            if self._whole and weight > 0:
                add("lens best", layer, [np.exp(best_logprob)], [best])
