"""From rows to documents of at most `seq_len` tokens."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from absl import logging
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import conversations
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.corpus.rows import Row
from kimi_k3.offload.checkpoint.folder import RANKS, Checkpoint
from kimi_k3.offload.generation.prompts import make_prompt

TAG_TOKENS = 256  # more than a conversation's opening takes
IMAGE_TOKENS = 16_384


class Encoder:
    def __init__(self, model: Checkpoint, seq_len: int, score_all: bool) -> None:
        self._model, self._seq_len, self._score_all = model, seq_len, score_all
        self._warned: set[str] = set()
        self.has_masked = False

    def most_documents(self, row: Row) -> int:
        """A cheap bound on the number of a row's documents."""
        content = row.content
        if isinstance(content, dict):
            tokens = 2 * len(ascii(content)) + TAG_TOKENS
        else:
            tokens = len(content.encode(errors="replace") if isinstance(content, str) else content)
        return 1 + (tokens + IMAGE_TOKENS * len(row.images)) // self._seq_len

    def documents(self, row: Row) -> list[Document]:
        """A piece with no token to score is left out."""
        whole = self._encode(row)
        self.has_masked |= whole.scored is not None
        if whole.scored is not None and len(whole.ids) > self._seq_len:
            self._warn(f"{row.source} is longer than --seq_len, so its later pieces lack their context.", "Raise it.")
        pieces = (whole.part(at, at + self._seq_len) for at in range(0, len(whole.ids), self._seq_len))
        return [piece for piece in pieces if piece.counted.any()]

    def all_documents(self, rows: Iterable[Row]) -> Iterator[Document]:
        """The slices of a text file are cut as one text."""
        left: list[Document] = []
        for row in rows:
            if row.goes_on and left:
                ids = np.concatenate([left[0].ids, self._encode(row).ids])
                row, left = Row(ids, row.domain, row.source), []
            pieces = left + self.documents(row)
            yield from pieces[:-1]
            left = pieces[-1:]
        yield from left

    def _encode(self, row: Row) -> Document:
        model, scored = self._model, row.scored
        content: Any = row.content
        if model.tokenizer is None and not isinstance(content, np.ndarray) and content:
            raise K3Error(
                f"{row.source} is text, but {model.folder} has no tokenizer ({RANKS}). Give a corpus of `ids`."
            )
        try:
            if isinstance(content, dict):
                prompt, scored = conversations.encode(model, content)
            elif isinstance(content, str) and model.tokenizer is None:
                prompt = make_prompt(model, [model.vision.placeholder] * len(row.images), row.images)
            else:
                prompt = make_prompt(model, content, row.images)
            if row.prompt:
                scored = _after(make_prompt(model, row.prompt, row.images).ids, prompt.ids)
            if scored is not None and len(scored) != len(prompt.ids):
                raise K3Error(f"its mask has {len(scored):,} entries, and it has {len(prompt.ids):,} tokens.")
        except K3Error as error:
            raise K3Error(f"{row.source}: {error}") from error
        if isinstance(content, str) and content and (spelled := self._control.search(content)):
            self._warn(
                f"{row.source} spells the control token {spelled[0]}, and is scored as ordinary text.",
                "Give a chat as `messages`, or give `ids` from `kimi-k3 tokenize --special`.",
            )
        return Document(prompt.ids, row.domain, row.source, prompt.images, None if self._score_all else scored)

    @functools.cached_property
    def _control(self) -> re.Pattern[str]:
        spellings = self._model.tokenizer.control if self._model.tokenizer else ()
        return re.compile("|".join(itertools.chain(map(re.escape, spellings), ["(?!)"])))

    def _warn(self, finding: str, cure: str) -> None:
        """Once for each kind."""
        if cure not in self._warned:
            self._warned.add(cure)
            logging.warning("%s So may other rows. %s", finding, cure)


def _after(start: NDArray[np.int32], ids: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Which of `ids` follow those that they share with `start`. A token may span the end of a prompt."""
    later = np.ones(len(ids), bool)
    later[: len(start)] = start[: len(ids)] != ids[: len(start)]
    return np.logical_or.accumulate(later)
