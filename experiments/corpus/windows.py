"""Cutting a text into windows, each of which is a document."""

from dataclasses import dataclass, replace

import numpy as np

from kimi_k3.experiments.corpus.documents import Document


@dataclass(frozen=True)
class Windows:
    """A token is scored in the first window that has it, unless it is among the `context` that open that window."""

    length: int
    stride: int
    context: int

    @property
    def overlap(self) -> int:
        return self.length - self.stride

    @property
    def are_all_full(self) -> bool:
        """Windows that lie end to end and open with a context are llama.cpp's, which leaves out a short last one."""
        return self.context > 0 and not self.overlap

    def starts(self, tokens: int, goes_on: bool, has_more: bool) -> range:
        """For a text, or for a slice that `goes_on` after an earlier window, or that `has_more` to come."""
        if has_more or (self.are_all_full and (goes_on or tokens >= self.length)):
            return range(0, tokens - self.length + 1, self.stride)
        return range(0, max(tokens - self.overlap, int(tokens > 0 and not goes_on)), self.stride)

    def at(self, text: Document, start: int, goes_on: bool) -> Document:
        window = text.part(start, start + self.length)
        if not (self.context or self.overlap):
            return window
        unscored = max(self.context, self.overlap if start or goes_on else 0)
        scored = np.arange(len(window.ids)) >= unscored
        return replace(window, scored=scored if window.scored is None else scored & window.scored, whole=True)
