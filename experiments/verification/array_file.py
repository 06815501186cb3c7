"""Logits or final hidden states that another engine wrote in one file, with a row for each token."""

import hashlib
import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, Document, printable
from kimi_k3.experiments.corpus.options import SEQ_LEN, Options
from kimi_k3.experiments.sweep.collector import Collector, Place
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.verification import head
from kimi_k3.experiments.verification.arrays import is_ours
from kimi_k3.experiments.verification.outside import (
    Outside,
    count_within,
    finite_pieces,
    laid_out,
    require_floats,
    require_ids,
)
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.shards import Tensor

NAMES = ("logits", "input_ids", "attention_mask")


class ArrayFile(Outside):
    """The values are [tokens, columns] or [batch, tokens, columns]. The mask is 0 for padding, on either side."""

    def __init__(self, path: Path, arrays: dict[str, Tensor], model: Checkpoint) -> None:
        self.path = path
        self._is_hidden = "logits" not in arrays
        name = "hidden_states" if self._is_hidden else "logits"
        values, ids, mask = map(arrays.get, (name, "input_ids", "attention_mask"))
        if values is None:
            raise K3Error(f"{path} has no array named `logits` or `hidden_states`. Save each array under its name.")
        columns = model.config.width if self._is_hidden else model.config.vocabulary
        require_floats(values, name, columns, path)
        self._values = replace(values, shape=(math.prod(values.shape[:-1]), columns))
        shapes = [values.shape[:-1], *(tensor.shape for tensor in (ids, mask) if tensor)]
        batches = {tuple(size for size in shape if size > 1) for shape in shapes if sum(s > 1 for s in shape) > 1}
        if len(batches) > 1 or any(math.prod(shape) != self._values.shape[0] for shape in shapes):
            raise K3Error(f"{path} must have an id and a mask for each row of {name}, and has the shapes {shapes}.")
        length = min(batches)[-1] if batches else max(1, *values.shape[-2:-1])
        self._sequences = self._find_sequences(mask, length)  # the rows of each, without its padding
        # Bare rows may be those of several documents, one after another. Any other file shows its sequences.
        self._is_bare = len(values.shape) < 3 and not batches and not is_ours(path)
        self._max_positions = model.config.max_positions
        self._ids = self._read_ids(ids, model.config) if ids else None
        padding = model.tokenizer and model.tokenizer.control.get("[PAD]")
        if not mask and self._ids is not None and padding in self._ids:
            raise K3Error(f"{path} has [PAD] among its `input_ids`, and no `attention_mask`. Add the mask.")

    def _find_sequences(self, mask: Tensor | None, length: int) -> list[range]:
        starts = range(0, self._values.shape[0], length)
        if mask is None:
            return [range(start, start + length) for start in starts]
        if not np.isin(values := mask.read().reshape(-1, length), (0, 1)).all():
            raise K3Error(f"{self.path}: `attention_mask` must be 1 for a token and 0 for padding.")
        kept = [start + np.flatnonzero(row) for start, row in zip(starts, values, strict=True) if row.any()]
        if not kept or any(rows[-1] + 1 - rows[0] != len(rows) for rows in kept):
            raise K3Error(f"{self.path}: `attention_mask` must mark one unbroken run of tokens in each sequence.")
        return [range(rows[0], rows[-1] + 1) for rows in kept]

    def _read_ids(self, stored: Tensor, config: Config) -> NDArray[np.int32]:
        """Without the padding, which may have any value."""
        every: NDArray[Any] = stored.read().ravel()
        ids = np.concatenate([every[rows.start : rows.stop] for rows in self._sequences])
        return require_ids(ids, f"{self.path}: `input_ids`", config)

    def as_corpus(self, max_tokens: int | None) -> list[Document]:
        if self._ids is None:
            raise K3Error(f"{self.path} has no `input_ids`. Add them, or give the tokens with --corpus.")
        if self._is_hidden:  # a file of logits is always compared whole, and stored studies rely on that
            del self._sequences[count_within(list(map(len, self._sequences)), max_tokens) :]
            self._ids = self._ids[: sum(map(len, self._sequences))]
        parts = np.split(self._ids, np.cumsum(list(map(len, self._sequences)))[:-1])
        names = [f"{self.path}, sequence {number}" for number in range(len(parts))] if parts[1:] else [str(self.path)]
        return [Document(ids, DEFAULT_DOMAIN, printable(name)) for ids, name in zip(parts, names, strict=True)]

    def reading_options(self, asked: Options) -> Options:
        """A row that the file holds whole is not cut."""
        longest = max(map(len, self._sequences))
        is_windowed = asked.stride or asked.context or asked.max_tokens
        return asked if is_windowed else replace(asked, seq_len=max(asked.seq_len, min(longest, self._max_positions)))

    def match(self, documents: list[Document], asked: Options) -> str:
        ours, theirs = [len(document.ids) for document in documents], list(map(len, self._sequences))
        if sum(ours) != sum(theirs):
            hint = " If they are padded, add `attention_mask`." * (len(theirs) > 1)
            raise K3Error(f"{self.path} has rows for {sum(theirs):,} tokens, and the corpus has {sum(ours):,}.{hint}")
        if ours != theirs and not self._is_bare:
            raise K3Error(
                f"{self.path} has sequences of {theirs!s:.60} tokens, and the corpus has documents of {ours!s:.60}. "
                "They must be the same."
            )
        is_cut = len({document.source for document in documents}) < len(documents)
        if self._is_bare and (is_cut or (asked.seq_len != SEQ_LEN and max(ours) > asked.seq_len)):
            raise K3Error(
                f"{self.path} does not show whether a long text was run whole or in windows. If whole, leave out "
                "--seq_len. If in windows, save them as a batch: [windows, tokens, vocabulary]."
            )
        if self._ids is not None and not np.array_equal(np.concatenate([d.ids for d in documents]), self._ids):
            raise K3Error(
                f"The `input_ids` of {self.path} are not the corpus's tokens. Leave out --corpus to use them."
            )
        self._starts = [rows.start for rows in self._sequences]
        if len(ours) > len(theirs):
            self._starts = list(itertools.accumulate(ours, initial=self._starts[0]))
        return self._digest()

    def collectors(self, arms: int, runtime: Runtime) -> list[Collector]:
        return [Divergence(arms, head.HeadLogits(self._rows, runtime) if self._is_hidden else self._logits)]

    def caveat(self) -> str | None:
        return head.CAVEAT if self._is_hidden else None

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for rows in self._sequences:
            for values in finite_pieces(self._values, rows, self.path):
                if values.min() >= 0 and np.allclose(values.sum(axis=1, dtype=np.float64), 1, atol=0.02):
                    raise K3Error(f"{self.path} holds probabilities. Save the logits, or the log-probabilities.")
                digest.update(values.view(np.uint8).data)
        return digest.hexdigest()

    def _rows(self, document: int, position: int, count: int) -> NDArray[np.floating]:
        start = self._starts[document] + position
        return self._values.rows(start, start + count).read()

    def _logits(self, starts: dict[Place, int], first_token: int, shape: tuple[int, ...]) -> NDArray[Any]:
        return laid_out(self._rows, starts, shape[0], slice(first_token, first_token + shape[1]))
