"""The file that `llama-perplexity --kl-divergence-base` writes.

After `_logits_` come three int32: the tokens in a chunk, the vocabulary and the chunks. Then come all tokens. Then each
chunk has a row for every position from its middle to its last but one: a float32 step and a floor, and a uint16 for
each token, padded to an even number. A token's log-probability is floor + step * its code.
"""

import hashlib
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, Document, printable
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.verification.clipped import ClippedDivergence, ClippedSlice
from kimi_k3.experiments.verification.outside import Outside, count_within, require_ids, require_length
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.disk.files import File

MAGIC = b"_logits_"
HEADER = struct.Struct("<8s3i")
LEAD = 4  # the places of a row that its step and its floor take
TOP_CODE = 65_535
DEPTH = 16  # nats below the best token, at which a row is clipped
MASS_TOLERANCE = 0.01  # of a row's sum of probabilities; llama.cpp's own rounding stays far below it


class LlamaKL(Outside):
    def __init__(self, path: Path, model: Checkpoint) -> None:
        self.path = path
        self._vocabulary = model.config.vocabulary
        file = File(path)
        file.watch()
        length, chunks = self._read_header(file)
        require_length(length, path, model.config)
        self._scored = range(length // 2, length - 1)  # a chunk's positions that have a row
        tokens = Tensor(file, HEADER.size, DTYPES["I32"], (chunks, length))
        shape = chunks * len(self._scored), LEAD + self._vocabulary + self._vocabulary % 2
        self._rows = Tensor(file, HEADER.size + tokens.nbytes, DTYPES["U16"], shape)
        size = path.stat().st_size
        if size != (expected := self._rows.offset + self._rows.nbytes):
            raise K3Error(
                f"{path} has {size:,} bytes, and its {counted(chunks, 'chunk')} of {length:,} tokens take "
                f"{expected:,}. Did llama-perplexity finish?"
            )
        self._ids = require_ids(tokens.read(), f"The tokens of {path}", model.config)
        # If llama.cpp begins the text with BOS, it runs each chunk with BOS in the place of its first token.
        if self._ids[0, 0] == _bos_of(model):
            self._ids[:, 0] = self._ids[0, 0]
        self._clipped_targets = 0

    def _read_header(self, file: File) -> tuple[int, int]:
        if self.path.stat().st_size < HEADER.size:
            raise K3Error(f"{self.path} ends within its header. Did llama-perplexity finish?")
        _, length, vocabulary, chunks = HEADER.unpack(Tensor(file, 0, DTYPES["U8"], (HEADER.size,)).read().tobytes())
        if vocabulary != self._vocabulary:
            raise K3Error(f"{self.path} is of a vocabulary of {vocabulary:,}, and the model has {self._vocabulary:,}.")
        if length < 3 or chunks < 1:
            raise K3Error(f"{self.path} scores no position: it has {chunks:,} chunks of {length:,} tokens.")
        return length, chunks

    def as_corpus(self, max_tokens: int | None) -> list[Document]:
        chunks, length = self._ids.shape
        self._ids = self._ids[: count_within([length] * chunks, max_tokens)]
        scored = np.arange(length) > self._scored.start
        names = (printable(f"{self.path}, chunk {number}") for number in range(chunks))
        return [Document(ids, DEFAULT_DOMAIN, name, scored=scored) for ids, name in zip(self._ids, names, strict=False)]

    def match(self, documents: list[Document], asked: Options) -> str:
        digest = hashlib.sha256()
        for number, target in enumerate(self._ids[:, self._scored.start + 1 :].flat):
            [row] = self._rows.rows(number, number + 1).read()
            self._require_distribution(row, number)
            digest.update(row.data)
            step, _ = _scale_of(row)
            self._clipped_targets += int(_is_clipped(step) and row[LEAD + target] == 0)
        return digest.hexdigest()

    def _require_distribution(self, row: NDArray[np.uint16], number: int) -> None:
        step, floor = _scale_of(row)
        if 0 <= step * TOP_CODE < DEPTH + 1 and floor <= 0:
            codes = row[LEAD : LEAD + self._vocabulary]
            mass = np.exp(floor + step * (codes[codes > 0] if _is_clipped(step) else codes)).sum()
            most_clipped = self._vocabulary * np.exp(floor) if _is_clipped(step) else 0
            if 1 - most_clipped - MASS_TOLERANCE < mass < 1 + MASS_TOLERANCE:
                return
        chunk, place = divmod(number, len(self._scored))
        raise K3Error(f"{self.path}: position {self._scored[place]} of chunk {chunk} does not hold log-probabilities.")

    def collectors(self, arms: int, runtime: Runtime) -> list[Collector]:
        return [Divergence(arms), ClippedDivergence(arms, self._slice)]

    def caveat(self) -> str:
        caveat = (
            f"llama.cpp scores the second half of each chunk, and clips log-probabilities {DEPTH} below the best. "
            "The clipped tokens count as one in its KL, and not at all in its logit error."
        )
        if self._clipped_targets:
            caveat += f" Its perplexity is too low, with {counted(self._clipped_targets, 'scored token')} clipped."
        return caveat

    def _slice(self, document: int, position: int, tokens: range) -> ClippedSlice | None:
        if position not in self._scored:
            return None
        number = document * len(self._scored) + position - self._scored.start
        stored = self._rows.rows(number, number + 1)
        row = Tensor(stored.file, stored.offset, stored.dtype, stored.shape[1:])
        step, floor = _scale_of(row.rows(0, LEAD).read())
        codes = row.rows(LEAD + tokens.start, LEAD + tokens.stop).read()
        is_kept = codes > 0 if _is_clipped(step) else np.ones(len(codes), bool)
        return ClippedSlice(floor + step * codes.astype(np.float64), is_kept, step)


def _scale_of(row: NDArray[np.uint16]) -> tuple[float, float]:
    """Its step and its floor."""
    return struct.unpack("<2f", row[:LEAD].tobytes())


def _is_clipped(step: float) -> bool:
    """In a row that spans less than the depth, the code 0 is the least token's own value."""
    return step * TOP_CODE > DEPTH - 1e-3


def _bos_of(model: Checkpoint) -> Any:
    """llama.cpp's converter takes it from the config."""
    raw = json.loads(model.config_bytes or "{}")
    return (raw.get("text_config") or {}).get("bos_token_id", raw.get("bos_token_id"))
