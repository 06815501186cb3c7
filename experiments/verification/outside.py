"""Logits that another engine wrote."""

import hashlib
import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, Document, printable
from kimi_k3.experiments.corpus.options import SEQ_LEN, Options
from kimi_k3.experiments.verification.arrays import is_ours, open_arrays
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.machine.settings import CHUNK_ROWS

NAMES = ("logits", "input_ids", "attention_mask")


class OutsideLogits:
    """`logits` is [tokens, vocabulary] or [batch, tokens, vocabulary]. The mask is 0 for padding, on either side."""

    def __init__(self, path: Path, model: Checkpoint) -> None:
        self.path, vocabulary = path, model.config.vocabulary
        logits, ids, mask = map(open_arrays(path, NAMES).get, NAMES)
        if logits is None:
            raise K3Error(f"{path} has no array named `logits`. Save each array under its name.")
        is_float = logits.dtype.kind == "f" or logits.dtype == DTYPES["BF16"]
        if not (is_float and logits.shape[-1:] == (vocabulary,) and logits.nbytes):
            raise K3Error(
                f"{path} must hold float `logits` of the shape [tokens, {vocabulary}], or a batch of those. "
                f"It has {logits.dtype} of the shape {list(logits.shape)}."
            )
        self._logits = replace(logits, shape=(math.prod(logits.shape[:-1]), vocabulary))
        shapes = [logits.shape[:-1], *(tensor.shape for tensor in (ids, mask) if tensor)]
        batches = {tuple(size for size in shape if size > 1) for shape in shapes if sum(s > 1 for s in shape) > 1}
        if len(batches) > 1 or any(math.prod(shape) != self._logits.shape[0] for shape in shapes):
            raise K3Error(f"{path} must have an id and a mask for each row of logits, and has the shapes {shapes}.")
        length = min(batches)[-1] if batches else max(1, *logits.shape[-2:-1])
        self._sequences = self._find_sequences(mask, length)  # the rows of each, without its padding
        # Bare rows may be those of several documents, one after another. Any other file shows its sequences.
        self._is_bare = len(logits.shape) < 3 and not batches and not is_ours(path)
        self._max_positions = model.config.max_positions
        self._ids = self._read_ids(ids, vocabulary) if ids else None
        padding = model.tokenizer and model.tokenizer.control.get("[PAD]")
        if not mask and self._ids is not None and padding in self._ids:
            raise K3Error(f"{path} has [PAD] among its `input_ids`, and no `attention_mask`. Add the mask.")

    def _find_sequences(self, mask: Tensor | None, length: int) -> list[range]:
        starts = range(0, self._logits.shape[0], length)
        if mask is None:
            return [range(start, start + length) for start in starts]
        if not np.isin(values := mask.read().reshape(-1, length), (0, 1)).all():
            raise K3Error(f"{self.path}: `attention_mask` must be 1 for a token and 0 for padding.")
        kept = [start + np.flatnonzero(row) for start, row in zip(starts, values, strict=True) if row.any()]
        if not kept or any(rows[-1] + 1 - rows[0] != len(rows) for rows in kept):
            raise K3Error(f"{self.path}: `attention_mask` must mark one unbroken run of tokens in each sequence.")
        return [range(rows[0], rows[-1] + 1) for rows in kept]

    def _read_ids(self, stored: Tensor, vocabulary: int) -> NDArray[np.int32]:
        """Without the padding, which may have any value."""
        every: NDArray[Any] = stored.read().ravel()
        ids = np.concatenate([every[rows.start : rows.stop] for rows in self._sequences])
        if ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < vocabulary:
            raise K3Error(f"{self.path}: `input_ids` must be integers from 0 to {vocabulary - 1}.")
        return ids.astype(np.int32)

    def as_corpus(self) -> list[Document]:
        if self._ids is None:
            raise K3Error(f"{self.path} has no `input_ids`. Add them, or give the tokens with --corpus.")
        parts = np.split(self._ids, np.cumsum(list(map(len, self._sequences)))[:-1])
        names = [f"{self.path}, sequence {number}" for number in range(len(parts))] if parts[1:] else [str(self.path)]
        return [Document(ids, DEFAULT_DOMAIN, printable(name)) for ids, name in zip(parts, names, strict=True)]

    def reading_options(self, asked: Options) -> Options:
        """A row that the file holds whole is not cut."""
        longest = max(map(len, self._sequences))
        is_windowed = asked.stride or asked.context or asked.max_tokens
        return asked if is_windowed else replace(asked, seq_len=max(asked.seq_len, min(longest, self._max_positions)))

    def match(self, documents: list[Document], asked: Options) -> str:
        """Check the file against the corpus, and return a digest of its logits."""
        ours, theirs = [len(document.ids) for document in documents], list(map(len, self._sequences))
        if sum(ours) != sum(theirs):
            hint = " If they are padded, add `attention_mask`." * (len(theirs) > 1)
            raise K3Error(f"{self.path} has logits for {sum(theirs):,} tokens, and the corpus has {sum(ours):,}.{hint}")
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

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for rows in self._sequences:
            for start in rows[::CHUNK_ROWS]:
                stop = min(start + CHUNK_ROWS, rows.stop)
                if not np.isfinite(values := self._logits.rows(start, stop).read()).all():
                    raise K3Error(f"{self.path} has a logit that is not finite, in rows {start} to {stop - 1}.")
                if values.min() >= 0 and np.allclose(values.sum(axis=1, dtype=np.float64), 1, atol=0.02):
                    raise K3Error(f"{self.path} holds probabilities. Save the logits, or the log-probabilities.")
                digest.update(values.view(np.uint8).data)
        return digest.hexdigest()

    def __call__(self, document: int, position: int, count: int) -> NDArray[np.floating]:
        start = self._starts[document] + position
        return self._logits.rows(start, start + count).read()
