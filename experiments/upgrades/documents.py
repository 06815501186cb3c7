"""The documents of a study that an earlier release began. It stored their digest alone, so they are drawn again.

Only the draws are the old ones. Rows are read as they are today, so a corpus that was misread matches no digest.
"""

import contextlib
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import Document, corpus_hash
from kimi_k3.experiments.corpus.encoding import Encoder
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.experiments.corpus.rows import Row
from kimi_k3.experiments.corpus.sampling import share_out


def upgrade(out: Path, digest: str, reading: Reading, today: list[Document], failure: K3Error | None) -> list[Document]:
    """For a study without `corpus.parquet`, whose `digest` is not that of the documents that are read `today`."""
    outcome = "It is not resumed, and its folder is left as it is. Choose another --out."
    if failure:
        raise K3Error(f"{failure} So the study in {out}, which an earlier release began, has other tokens. {outcome}")
    if (documents := _released_draw(reading, today, digest)) is not None:
        reading.account.note("This study goes on with the sample that an earlier release drew")
        return documents
    raise K3Error(
        f"{out} holds a study that an earlier release began, and its corpus differs from what these files and "
        "flags give. Unless they have changed, that release misread the corpus, and its figures are wrong; "
        f"CHANGELOG.md lists what is read differently now. {' '.join([*reading.account.remarks(), outcome])}"
    )


def _released_draw(reading: Reading, today: list[Document], digest: str) -> list[Document] | None:
    """The one that has this digest, and has lost none of today's domains."""
    if not reading.options.max_tokens or isinstance(reading.corpus, Iterator):
        return None
    for draw in (second_draw, first_draw):
        with contextlib.suppress(K3Error):
            documents = draw(Reading(reading.corpus, reading.model, reading.options, reading.budget_bytes))
            if corpus_hash(documents) == digest and _domains(documents) >= _domains(today):
                return documents
    return None


def first_draw(reading: Reading) -> list[Document]:
    """Commit 3db6198 shuffled whole rows and text files, and took each from its start."""
    encoder = _Cutting(reading.model, reading.options, reading.account)
    texts: list[list[Row]] = []  # a row, or the slices of a text file
    for row in reading.rows():
        if row.goes_on:
            texts[-1].append(row)
        else:
            texts.append([row])

    def cut(domain: str) -> Iterator[Document]:
        return (document for rows in texts if rows[0].domain == domain for document in encoder.all_documents(rows))

    domains = list(dict.fromkeys(rows[0].domain for rows in texts))
    random.Random(0).shuffle(texts)
    return share_out({domain: cut(domain) for domain in domains}, reading.options.max_tokens or 0)


def second_draw(reading: Reading) -> list[Document]:
    """Commit 20bc4ac drew as we do, but cut the end off any document to keep within `max_tokens`."""
    return reading.documents(_Cutting(reading.model, reading.options, reading.account))


class _Cutting(Encoder):
    """None of its documents must stay whole."""

    def documents(self, row: Row) -> list[Document]:
        return [replace(document, whole=False) for document in super().documents(row)]

    def all_documents(self, rows: Iterable[Row]) -> Iterator[Document]:
        return (replace(document, whole=False) for document in super().all_documents(rows))


def _domains(documents: list[Document]) -> set[str]:
    return {document.domain for document in documents}
