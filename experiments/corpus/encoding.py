"""From rows to documents. A text is cut into windows, and a row with a question or an image stays whole."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus import conversations
from kimi_k3.experiments.corpus.account import Account
from kimi_k3.experiments.corpus.conversations import Chat
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.rows import Row
from kimi_k3.experiments.corpus.windows import Windows
from kimi_k3.offload.checkpoint.folder import RANKS, Checkpoint
from kimi_k3.offload.generation.prompts import Prompt, make_prompt

UNSCORED = "Rows with no token to score are left out"
KEPT_WHOLE = "Rows with a question, a mask or an image are kept whole, past --seq_len"


class Encoder:
    def __init__(self, model: Checkpoint, options: Options, account: Account) -> None:
        self._model = model
        self._account = account
        self._score_all = options.score == "all"
        self._windows = Windows(options.seq_len, options.stride or options.seq_len, options.context)

    def most_documents(self, row: Row) -> int:
        """A cheap bound on the number of a row's documents."""
        if isinstance(row.content, Chat) or self._is_whole(row):
            return 1
        content = row.content.encode(errors="replace") if isinstance(row.content, str) else row.content
        return 1 + len(content) // self._windows.stride

    def documents(self, row: Row) -> list[Document]:
        """Of one row by itself, even if it is a slice of a text."""
        return self._cut(self._encode(row), row.goes_on, has_more=False)[0]

    def all_documents(self, rows: Iterable[Row]) -> Iterator[Document]:
        """The slices of a text are cut as one text."""
        waiting: dict[str, tuple[NDArray[np.int32], bool]] = {}  # by source: ids, and whether a window came before
        for row in rows:
            text = self._encode(row)
            goes_on = False
            if row.goes_on:
                ids, goes_on = waiting.pop(row.source)
                text = replace(text, ids=np.concatenate([ids, text.ids]))
            documents, taken = self._cut(text, goes_on, row.has_more)
            if row.has_more:
                waiting[row.source] = text.ids[taken:], goes_on or taken > 0
            yield from documents

    def _cut(self, text: Document, goes_on: bool, has_more: bool) -> tuple[list[Document], int]:
        """The documents that have a token to score, and where the next window would start."""
        windows = self._windows
        starts = windows.starts(len(text.ids), goes_on, has_more)
        taken = len(starts) * windows.stride
        if text.whole:
            self._check_whole(text)
            pieces = [text]
        else:
            pieces = [windows.at(text, start, goes_on) for start in starts]
            if windows.are_all_full and not has_more and taken < len(text.ids):
                self._account.note("With --context, a text's short last window is left out", text.source)
        documents = [piece for piece in pieces if piece.counted.any()]
        if pieces and not documents:
            self._account.note(UNSCORED, text.source)
        return documents, taken

    def _check_whole(self, document: Document) -> None:
        tokens, most = len(document.ids), self._model.config.max_positions
        if self._windows.context or self._windows.overlap:
            raise K3Error(
                f"{document.source}: --stride and --context are for plain texts or ids, and this row has turns, "
                "a prompt, a mask or images."
            )
        if tokens > most:
            raise K3Error(
                f"{document.source} has {tokens:,} tokens, and the model has {most:,} positions. "
                "An answer is not cut away from its question, so shorten that row or leave it out."
            )
        if tokens > self._windows.length:
            self._account.note(KEPT_WHOLE, document.source)

    def _is_whole(self, row: Row) -> bool:
        has_mask = row.scored is not None and not self._score_all and not row.scored[1:].all()
        return bool(isinstance(row.content, Chat) or row.prompt or row.images or has_mask)

    def _encode(self, row: Row) -> Document:
        try:
            prompt, scored = self._tokens(row)
            if scored is not None and len(scored) != len(prompt.ids):
                raise K3Error(f"its mask has {len(scored):,} entries, and it has {len(prompt.ids):,} tokens.")
        except K3Error as error:
            raise K3Error(f"{row.source}: {error}") from error
        scored = None if self._score_all else scored
        return Document(prompt.ids, row.domain, row.source, prompt.images, scored, row.group, self._is_whole(row))

    def _tokens(self, row: Row) -> tuple[Prompt, NDArray[np.bool_] | None]:
        model, content = self._model, row.content
        if model.tokenizer is None and not isinstance(content, np.ndarray):
            if content:
                raise K3Error(f"it is text, but {model.folder} has no tokenizer ({RANKS}). Give a corpus of `ids`.")
            return make_prompt(model, [model.vision.placeholder] * len(row.images), row.images), None
        if isinstance(content, Chat):
            return conversations.encode(model, content, row.images)
        prompt = make_prompt(model, content, row.images)
        if row.prompt:
            return prompt, _after(make_prompt(model, row.prompt, row.images).ids, prompt.ids)
        return prompt, row.scored


def _after(start: NDArray[np.int32], ids: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Which of `ids` follow those that they share with `start`. A token may span the end of a prompt."""
    later = np.ones(len(ids), bool)
    later[: len(start)] = start[: len(ids)] != ids[: len(start)]
    return np.logical_or.accumulate(later)
