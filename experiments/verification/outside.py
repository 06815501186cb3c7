"""Logits that another engine wrote."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.corpus import Document
from kimi_k3.offload.checkpoint.shards import read_header
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.machine.settings import CHUNK_ROWS


class OutsideLogits:
    """A safetensors file with `logits` [tokens, vocabulary], a row for each token of the corpus, in order."""

    def __init__(self, path: Path, config: Config) -> None:
        try:
            self.path, tensors = path, read_header(File(path))
        except K3Error as error:
            if path.suffix.lower() == ".safetensors" or not path.is_file():
                raise
            raise K3Error(f"{path} must be a safetensors file with `logits` and `input_ids`.") from error
        logits = tensors.get("logits")
        if (
            logits is None
            or logits.shape[-1:] != (config.vocabulary,)
            or not logits.nbytes
            or logits.dtype.kind in "iub"
        ):
            raise K3Error(f"{path} must hold float `logits` of the shape [tokens, {config.vocabulary}].")
        self._logits = replace(logits, shape=(int(np.prod(logits.shape[:-1])), config.vocabulary))
        self.ids = None
        if "input_ids" in tensors:
            stored = tensors["input_ids"]
            ids = stored.read().ravel() if stored.nbytes else np.zeros(0)
            if ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < config.vocabulary:
                raise K3Error(f"{path}: `input_ids` must be integers from 0 to {config.vocabulary - 1}.")
            self.ids = ids.astype(np.int32)

    def as_corpus(self) -> list[Document]:
        if self.ids is None:
            raise K3Error(f"{self.path} has no `input_ids`. Add them, or give the tokens with --corpus.")
        return [Document(self.ids, "default", str(self.path))]

    def match(self, documents: list[Document]) -> str:
        """Check the file against the corpus, and return a digest of its logits."""
        ids, rows = np.concatenate([document.ids for document in documents]), self._logits.shape[0]
        if len(ids) != rows:
            raise K3Error(f"{self.path} has logits for {rows:,} tokens, and the corpus has {len(ids):,}.")
        if self.ids is not None and not np.array_equal(ids, self.ids):
            raise K3Error(
                f"The `input_ids` of {self.path} are not the corpus's tokens. Leave out --corpus to use them."
            )
        self._starts = np.cumsum([0, *(len(document.ids) for document in documents)]).tolist()
        digest = hashlib.sha256()
        for start in range(0, rows, CHUNK_ROWS):
            if not np.isfinite(values := self._logits.rows(start, start + CHUNK_ROWS).read()).all():
                raise K3Error(
                    f"{self.path} has a logit that is not finite, in rows {start} to {start + len(values) - 1}."
                )
            digest.update(values.view(np.uint8).data)
        return digest.hexdigest()

    def __call__(self, document: int, position: int, count: int) -> NDArray[np.floating]:
        start = self._starts[document] + position
        return self._logits.rows(start, start + count).read()
