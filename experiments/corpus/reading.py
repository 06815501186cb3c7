"""Reading a corpus: from its files or its rows to documents, within the limits of size and memory."""

import hashlib
import json
import math
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.account import Account
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, MAX_DOMAINS, Document, printable
from kimi_k3.experiments.corpus.domains import POOLED, files_of, pool_rare
from kimi_k3.experiments.corpus.encoding import UNSCORED, Encoder
from kimi_k3.experiments.corpus.files import IMAGES, TABLES, DataFile, read_lines, reading, require_data
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.corpus.records import Records, python_records, read_records
from kimi_k3.experiments.corpus.rows import Row, RowMaker, require_plain_text
from kimi_k3.experiments.corpus.sampling import sample
from kimi_k3.experiments.corpus.slices import joined, sliced
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.prompts import open_images
from kimi_k3.offload.machine.limits import resident_bytes
from kimi_k3.text.tokenizer import MAX_SLICE

MAX_BYTES = 1_000_000_000  # unless it is sampled
CHECK_SECONDS, SPARE_BYTES = 0.02, 200_000_000  # between looks at the memory; what must be left of the budget

Corpus = str | os.PathLike[str] | Iterable[Any]  # a path, a list of paths, or rows


class Reading:
    """One reading of a corpus. The same rows come in the same order each time."""

    def __init__(self, corpus: Corpus, model: Checkpoint, options: Options, budget_bytes: float = math.inf) -> None:
        options.check(model.config.max_positions)
        self.corpus = corpus
        self.model = model
        self.options = options
        self.budget_bytes = budget_bytes
        self.paths = _paths(corpus)
        self.name = ", ".join(self.paths) or "The corpus"
        self.account = Account()
        self._domains: set[str] = set()  # up to one more than the limit
        self._rows_digest = hashlib.sha256()
        self._given_records = self._digested(corpus)

    def documents(self, encoder: Encoder | None = None) -> list[Document]:
        encoder = encoder or Encoder(self.model, self.options, self.account)
        max_tokens = self.options.max_tokens
        rows = self.rows()
        documents = sample(rows, encoder, max_tokens) if max_tokens else list(encoder.all_documents(rows))
        if not any(len(document.ids) > 1 for document in documents):
            raise K3Error(f"{self.name} has no document of two tokens or more to score.{self._hints()}")
        if max_tokens and sum(len(document.ids) for document in documents) > max_tokens:
            self.account.note("The sample is larger than --max_tokens, since each domain has a whole document")
        if len(self._domains) > MAX_DOMAINS:
            self.account.note(f"There are more than {MAX_DOMAINS} domains, so the rare ones are pooled as `{POOLED}`")
            return pool_rare(documents)
        return documents

    def rows(self) -> Iterator[Row]:
        most_bytes = math.inf if self.options.max_tokens else MAX_BYTES
        rows = self._checked(self._rows(most_bytes), most_bytes)
        return (row for row in (joined(rows) if self.options.join else rows) if not row.is_blank)

    def digest(self) -> str | None:
        """Of the data as it was given, which no reader or sampler changes. None for a pipe, which is gone once read."""
        if not self.paths:
            deque(self._given_records, maxlen=0)
            return self._rows_digest.hexdigest()
        digest = hashlib.sha256()
        for file in self._data_files():
            if not file.path.is_file():
                return None
            with reading(file), file.path.open("rb") as contents:
                digest.update(os.fsencode(Path(*file.path.resolve().parts[-2:])))  # names can be domains
                digest.update(hashlib.file_digest(contents, "sha256").digest())
        return digest.hexdigest()

    def _hints(self) -> str:
        hints = [f" {name} was skipped: {why}." for name, why in self.account.skipped.items()][:1]
        if self.options.context:
            hints.append(" A text must be longer than --context.")
        elif UNSCORED in self.account.notes:
            hints.append(" For rows with no assistant's or unmasked token, give --score all.")
        if unused := self.account.unused():
            hints.append(f" These columns were not used: {', '.join(unused):.300}.")
        return "".join(hints)

    def _data_files(self) -> list[DataFile]:
        files = files_of(list(map(user_path, self.paths)))
        self.account.skipped = {printable(str(file.path)): file.skipped for file in files if file.skipped}
        return [file for file in files if not file.skipped]

    def _digested(self, rows: Any) -> Records:
        for source, record in python_records(rows):
            self._rows_digest.update(json.dumps(record, default=_spelled, skipkeys=True).encode())
            yield source, record

    def _rows(self, most_bytes: float) -> Iterator[Row]:
        if not self.paths:
            yield from self._of_records("the given rows", self._given_records, DEFAULT_DOMAIN, Path())
            return
        files = self._data_files()
        self._require_small(sum(file.path.stat().st_size for file in files if file.path.exists()), most_bytes)
        shown = set[str]()  # an image's file is a row by itself, unless another row has shown that image
        for file in files:
            is_image = file.kind in IMAGES
            for row in self._of_file(file):
                if not is_image or row.images[0].digest not in shown:
                    shown.update(image.digest for image in row.images)
                    yield row

    def _of_file(self, file: DataFile) -> Iterator[Row]:
        require_data(file)
        name = printable(str(file.path))
        if file.kind in TABLES:
            yield from self._of_records(name, read_records(file), file.domain, file.path.parent)
            return
        if self.options.prompt_column is not None:
            raise K3Error(f"{name} is not a table, so it has no column for --prompt_column.")
        group = None if self.options.group_by is None else name
        if file.kind in IMAGES:
            self.account.begin(name, "an image")
            images = tuple(open_images(self.model, file.path))
            yield Row("", printable(file.domain), name, images, group=group)
        else:
            self.account.begin(name, "plain text")
            yield from self._of_text(file, Row("", printable(file.domain), name, group=group))

    def _of_text(self, file: DataFile, like: Row) -> Iterator[Row]:
        for row in sliced(like, read_lines(file, MAX_SLICE)):
            text = str(row.content)
            try:
                if "\0" in text:
                    raise K3Error("it has NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
                require_plain_text(text, self.options)
            except K3Error as error:
                raise K3Error(f"{row.source}: {error}") from error
            yield row

    def _of_records(self, name: str, records: Records, domain: str, folder: Path) -> Iterator[Row]:
        self.account.begin(name)
        maker = RowMaker(name, domain, folder, self.model, self.options, self.account)
        for source, record in records:
            yield from maker.rows(record, source)

    def _checked(self, rows: Iterator[Row], most_bytes: float) -> Iterator[Row]:
        """Give up on a corpus before it takes the process past its budget."""
        at_start = resident_bytes()
        checked = time.monotonic()
        size = 0
        for row in rows:
            if len(self._domains) <= MAX_DOMAINS and not row.is_blank:
                self._domains.add(row.domain)
            size += row.size
            self._require_small(size, most_bytes)
            if time.monotonic() - checked > CHECK_SECONDS:
                checked = time.monotonic()
                held = resident_bytes()
                if held + SPARE_BYTES > self.budget_bytes and held > at_start + SPARE_BYTES // 10:
                    budget = format_size(self.budget_bytes)
                    raise K3Error(
                        f"{self.name} does not fit in {budget}. Raise --memory, or sample it with --max_tokens."
                    )
            yield row

    def _require_small(self, size: int, most_bytes: float) -> None:
        if size > most_bytes:
            raise K3Error(f"{self.name} is past the limit of {format_size(most_bytes)}. Sample it with --max_tokens.")


def read_corpus(
    corpus: Corpus, model: Checkpoint, seq_len: int, max_tokens: int | None, budget_bytes: float = math.inf
) -> list[Document]:
    return Reading(corpus, model, Options(seq_len=seq_len, max_tokens=max_tokens), budget_bytes).documents()


def _paths(corpus: Any) -> list[str]:
    """Empty if they are rows. Strings are paths if one exists or is named as a data file is."""
    if isinstance(corpus, str | os.PathLike):
        return [os.fspath(corpus)]
    if not isinstance(corpus, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in corpus):
        return []

    def is_path(item: Any) -> bool:
        if not isinstance(item, str):
            return True
        named = len(item.split()) == 1 and DataFile(Path(item), "").kind in (*TABLES, *IMAGES, ".txt")
        return named or (bool(item.strip(".")) and os.path.lexists(item))

    return list(dict.fromkeys(map(os.fspath, corpus))) if any(map(is_path, corpus)) else []


def _spelled(value: Any) -> Any:
    """For a digest, what JSON cannot hold: arrays, bytes, Pillow's images and dates."""
    if hasattr(value, "tolist"):
        return value.tolist()
    data = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else repr(value)
