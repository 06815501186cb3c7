"""A document: the tokens that go through the model as one sequence."""

import hashlib
import json
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kimi_k3.images import PlacedImage
from kimi_k3.offload.generation.prompts import Prompt

DEFAULT_DOMAIN, MAX_DOMAINS = "default", 64


@dataclass(frozen=True, eq=False)
class Document:
    ids: NDArray[np.int32]
    domain: str
    source: str  # the file and line that it came from
    images: tuple[PlacedImage, ...] = ()
    scored: NDArray[np.bool_] | None = None  # for each token, unless all are
    group: str | None = None  # its value in the column of `--group_by`
    whole: bool = False  # it must not be cut: what is scored depends on how it opens

    def part(self, start: int, stop: int) -> "Document":
        part = Prompt(self.ids, self.images).part(start, stop)
        scored = None if self.scored is None else self.scored[start:stop]
        return replace(self, ids=part.ids, images=part.images, scored=scored)

    @property
    def targets(self) -> NDArray[np.int32]:
        """Its ids, with -1 for those that are not scored, and for an image's, which the model does not predict."""
        targets = self.ids.copy() if self.scored is None else np.where(self.scored, self.ids, np.int32(-1))
        for placed in self.images:
            targets[max(0, placed.start) : placed.stop] = -1
        return targets

    @property
    def counted(self) -> NDArray[np.bool_]:
        """The positions at which arms are compared: all, or else those that predict a scored token."""
        return np.ones(len(self.ids), bool) if self.scored is None else np.append(self.scored[1:], False)


def corpus_hash(documents: list[Document]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(json.dumps([document.domain, len(document.ids)]).encode() + document.ids.astype("<i4").tobytes())
        digest.update("".join(f"{placed.image.digest}@{placed.start}" for placed in document.images).encode())
        digest.update(b"" if document.scored is None else document.scored.tobytes())
    return digest.hexdigest()


def printable(name: str) -> str:
    """Without the lone surrogates that JSON and file names can hold, and Parquet cannot."""
    return name.encode(errors="replace").decode()
