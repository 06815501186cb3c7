"""A corpus, cut into documents of token ids."""

import hashlib
import itertools
import json
import math
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.rows import Row, all_rows, read_text
from kimi_k3.images import PlacedImage
from kimi_k3.offload.checkpoint.folder import RANKS, Checkpoint
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.prompts import Prompt, make_prompt
from kimi_k3.offload.machine.limits import resident_bytes

MAX_DOMAINS = 64
CHECK_SECONDS, SPARE_BYTES = 0.02, 200_000_000  # between looks at the memory; what must be left of the budget

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Document:
    ids: NDArray[np.int32]
    domain: str
    source: str  # the file and line that it came from
    images: tuple[PlacedImage, ...] = ()

    def part(self, start: int, stop: int) -> "Document":
        part = Prompt(self.ids, self.images).part(start, stop)
        return replace(self, ids=part.ids, images=part.images)

    @property
    def targets(self) -> NDArray[np.int32]:
        """Its ids, with -1 for an image's tokens, which the model does not predict."""
        targets = self.ids.copy()
        for placed in self.images:
            targets[max(0, placed.start) : placed.stop] = -1
        return targets


def read_corpus(
    path: str | os.PathLike[str],
    model: Checkpoint,
    seq_len: int,
    max_tokens: int | None,
    budget_bytes: float = math.inf,
) -> list[Document]:
    """A row longer than `seq_len` becomes several documents. `max_tokens` draws evenly from the domains."""
    if not 2 <= seq_len <= model.config.max_positions:
        raise K3Error(f"seq_len must be from 2 to {model.config.max_positions:,}, not {seq_len}.")
    if max_tokens is not None and max_tokens < 2:
        raise K3Error(f"max_tokens must be 2 or more, not {max_tokens}.")
    rows = list(_within(all_rows(user_path(path), model), budget_bytes, path))
    domains = list(dict.fromkeys(row.domain for row in rows))
    if len(domains) > MAX_DOMAINS:
        raise K3Error(f"{path} has {len(domains):,} domains; the limit is {MAX_DOMAINS}.")

    def cut(rows: list[Row]) -> Iterator[Document]:
        return _within((document for row in rows for document in _documents(row, model, seq_len)), budget_bytes, path)

    if max_tokens is None:
        documents = list(cut(rows))
    else:
        random.Random(0).shuffle(rows)
        documents = _draw({d: cut([row for row in rows if row.domain == d]) for d in domains}, max_tokens)
    if not any(len(document.ids) > 1 for document in documents):
        raise K3Error(f"{path} has no document of two tokens or more.")
    return documents


def corpus_hash(documents: list[Document]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(json.dumps([document.domain, len(document.ids)]).encode() + document.ids.astype("<i4").tobytes())
        digest.update("".join(f"{placed.image.digest}@{placed.start}" for placed in document.images).encode())
    return digest.hexdigest()


def _draw(streams: dict[str, Iterator[Document]], max_tokens: int) -> list[Document]:
    """Take from the domain that has the fewest tokens so far, and no more than its share of what is left."""
    taken, documents, left = dict.fromkeys(streams, 0), [], max_tokens
    while left and taken:
        domain = min(taken, key=taken.__getitem__)
        if (document := next(streams[domain], None)) is None:
            del taken[domain]
            continue
        share = -(-(left + sum(taken.values())) // len(taken)) - taken[domain]
        documents.append(document := document.part(0, min(left, max(2, share))))
        taken[domain] += len(document.ids)
        left -= len(document.ids)
    return documents


def _within(items: Iterator[Item], budget_bytes: float, path: object) -> Iterator[Item]:
    """Give up on a corpus before it takes the process past its budget."""
    start, checked = resident_bytes(), time.monotonic()
    for item in items:
        if time.monotonic() - checked > CHECK_SECONDS:
            checked, held = time.monotonic(), resident_bytes()
            if held + SPARE_BYTES > budget_bytes and held > start + SPARE_BYTES // 10:
                raise K3Error(f"{path} does not fit in {format_size(budget_bytes)}. Raise --memory, or give a part.")
        yield item


def _documents(row: Row, model: Checkpoint, seq_len: int) -> Iterator[Document]:
    """A text without images is encoded only as far as its documents are asked for."""
    content, tokenizer = row.content, model.tokenizer
    if tokenizer is None and not isinstance(content, np.ndarray) and content:
        raise K3Error(f"{row.source} is text, but {model.folder} has no tokenizer ({RANKS}). Give a corpus of `ids`.")
    try:
        if tokenizer and not (row.images or isinstance(content, np.ndarray)):
            texts = read_text(content, by_line=False) if isinstance(content, Path) else [content]
            tokens = itertools.chain.from_iterable(map(tokenizer.tokens, texts))
            while ids := list(itertools.islice(tokens, seq_len)):
                yield Document(make_prompt(model, ids).ids, row.domain, row.source)
            return
        given: Any = content
        if tokenizer is None and isinstance(content, str):
            given = [model.vision.placeholder] * len(row.images)
        prompt = make_prompt(model, given, row.images)
    except K3Error as error:
        raise K3Error(f"{row.source}: {error}") from error
    whole = Document(prompt.ids, row.domain, row.source, prompt.images)
    yield from (whole.part(at, at + seq_len) for at in range(0, len(whole.ids), seq_len))
