"""The documents that the first release drew, so that its studies resume. It read every file, and no mask."""

import contextlib
import random
from collections.abc import Iterator

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, Document, corpus_hash
from kimi_k3.experiments.corpus.encoding import Encoder
from kimi_k3.experiments.corpus.files import find_files
from kimi_k3.experiments.corpus.reading import Reading
from kimi_k3.experiments.corpus.rows import Row
from kimi_k3.experiments.corpus.sampling import share_out
from kimi_k3.offload.checkpoint.folder import Checkpoint


def matching_first_documents(
    reading: Reading, seq_len: int, max_tokens: int | None, digest: str
) -> list[Document] | None:
    """The first release's draw, if it has this digest. A study's settings do not say which release began it."""
    if len(reading.paths) != 1 or reading.column is not None:  # it took one path, and no column
        return None
    with contextlib.suppress(K3Error):
        documents = first_documents(reading.paths[0], reading.model, seq_len, max_tokens)
        if corpus_hash(documents) == digest:
            return documents
    return None


def first_documents(path: str, model: Checkpoint, seq_len: int, max_tokens: int | None) -> list[Document]:
    """With `max_tokens` it shuffled whole rows and text files, and took each from its start."""
    encoder = Encoder(model, seq_len, score_all=True)
    wholes: list[list[Row]] = []  # a row, or the slices of a text file
    for row in Reading(path, model).of_files(find_files(user_path(path), DEFAULT_DOMAIN)):
        if row.goes_on and wholes:
            wholes[-1].append(row)
        else:
            wholes.append([row])

    def cut(domain: str | None) -> Iterator[Document]:
        return (own for rows in wholes if domain in (None, rows[0].domain) for own in encoder.all_documents(rows))

    if max_tokens is None:
        return list(cut(None))
    domains = list(dict.fromkeys(rows[0].domain for rows in wholes))
    random.Random(0).shuffle(wholes)
    return share_out({domain: cut(domain) for domain in domains}, max_tokens)
