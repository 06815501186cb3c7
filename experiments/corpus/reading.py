"""Reading a corpus, and keeping account of what was read and what was skipped."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kimi_k3.arguments import user_path
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, MAX_DOMAINS, Document, printable
from kimi_k3.experiments.corpus.encoding import Encoder
from kimi_k3.experiments.corpus.files import IMAGES, TABLES, DataFile, find_files
from kimi_k3.experiments.corpus.records import Records, python_records, read_records, read_text
from kimi_k3.experiments.corpus.rows import Row, make_row
from kimi_k3.experiments.corpus.sampling import sample
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.limits import resident_bytes

MAX_BYTES = 1_000_000_000  # unless it is sampled
CHECK_SECONDS, SPARE_BYTES = 0.02, 200_000_000  # between looks at the memory; what must be left of the budget
SCORES = ("assistant", "all")
UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "is a spreadsheet. Save it as CSV, with a column named text."),
    **dict.fromkeys((".xz", ".zip", ".tar", ".tgz", ".7z"), "is compressed, or an archive. Unpack it first."),
}

Corpus = str | os.PathLike[str] | Iterable[Any]  # a path, a list of paths, or rows


@dataclass
class Reading:
    """What has been read. The same rows come in the same order each time."""

    corpus: Corpus
    model: Checkpoint
    column: str | None = None
    read: dict[str, Counter[str]] = field(default_factory=dict)  # for each file, its rows by their column
    skipped: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.paths = _paths(self.corpus)
        self.name = ", ".join(self.paths) or "The corpus"

    def documents(
        self, seq_len: int, max_tokens: int | None, score: str = SCORES[0], budget_bytes: float = math.inf
    ) -> list[Document]:
        """A row longer than `seq_len` becomes several documents."""
        if not 2 <= seq_len <= self.model.config.max_positions:
            raise K3Error(f"seq_len must be from 2 to {self.model.config.max_positions:,}, not {seq_len}.")
        if max_tokens is not None and max_tokens < 2:
            raise K3Error(f"max_tokens must be 2 or more, not {max_tokens}.")
        if score not in SCORES:
            raise K3Error(f"score must be {' or '.join(SCORES)}, not {score!r:.40}.")
        encoder = Encoder(self.model, seq_len, score_all=score == "all")
        most_bytes = math.inf if max_tokens else MAX_BYTES
        rows = self._checked(self._rows(most_bytes), most_bytes, budget_bytes)
        documents = sample(rows, encoder, max_tokens) if max_tokens else list(encoder.all_documents(rows))
        if not any(len(document.ids) > 1 for document in documents):
            hints = [f" {name} was skipped: {why}." for name, why in self.skipped.items()][:1]
            hints += [" For rows with no assistant's or unmasked token, give --score all."] * encoder.has_masked
            raise K3Error(f"{self.name} has no document of two tokens or more to score.{''.join(hints)}")
        return documents

    def listing(self, most: int = 12) -> str:
        def shortened(verb: str, lines: list[str]) -> list[str]:
            return [f"{verb} {line}" for line in lines[:most]] + [f"{verb} {len(lines) - most:,} more files"] * bool(
                lines[most:]
            )

        read = [f"{name}: {_described(rows)}" for name, rows in self.read.items()]
        skipped = [f"{name}: {why}" for name, why in self.skipped.items()]
        return "\n".join(shortened("Read", read) + shortened("Skipped", skipped))

    def _rows(self, most_bytes: float) -> Iterator[Row]:
        if not self.paths:
            yield from self._of_records("the given rows", python_records(self.corpus), DEFAULT_DOMAIN, Path())  # type: ignore[arg-type]
            return
        files: dict[Path, DataFile] = {}
        for path, domain in zip(paths := list(map(user_path, self.paths)), _domains(paths), strict=True):
            files = files | {file.path: file for file in find_files(path, domain) if file.path not in files}
        self.skipped = {printable(str(path)): file.skipped for path, file in files.items() if file.skipped}
        data = [file for file in files.values() if not file.skipped]
        self._require_small(sum(file.path.stat().st_size for file in data if file.path.exists()), most_bytes)
        yield from self.of_files(data)

    def of_files(self, files: list[DataFile]) -> Iterator[Row]:
        """An image's file is a row by itself, unless another row has shown that image."""
        shown = set[str]()
        for file in files:
            for row in self._of_file(file):
                if file.kind not in IMAGES or row.images[0].digest not in shown:
                    shown.update(image.digest for image in row.images)
                    yield row

    def _of_file(self, file: DataFile) -> Iterator[Row]:
        name = printable(str(file.path))
        if file.kind in UNREAD:
            raise K3Error(f"{file.path} {UNREAD[file.kind]}")
        if file.kind in TABLES:
            yield from self._of_records(name, read_records(file), file.domain, file.path.parent)
        elif file.kind in IMAGES:
            self.read[name] = Counter({"an image": 0})
            yield from filter(
                None, [make_row({"image": file.path.name}, name, file.domain, file.path.parent, self.model, None)]
            )
        else:
            self.read[name] = Counter({"plain text": 0})
            for number, text in enumerate(read_text(file, by_line=False)):
                if number or not text.isspace():
                    yield Row(text, printable(file.domain), name, goes_on=number > 0)

    def _of_records(self, name: str, records: Records, domain: str, folder: Path) -> Iterator[Row]:
        counts = self.read[name] = Counter()
        for source, record in records:
            row = make_row(record, source, domain, folder, self.model, self.column)
            counts[f"`{row.column or 'image'}`" if row else "nothing"] += 1
            if row:
                yield row

    def _checked(self, rows: Iterator[Row], most_bytes: float, budget_bytes: float) -> Iterator[Row]:
        """Give up on a corpus before it takes the process past its budget."""
        start, checked, domains, size = resident_bytes(), time.monotonic(), set[str](), 0
        for row in rows:
            domains.add(row.domain)
            if len(domains) > MAX_DOMAINS:
                raise K3Error(f"{self.name} has more domains than the limit of {MAX_DOMAINS}.")
            size += len(row.content) + sum(len(image.data) for image in row.images)
            self._require_small(size, most_bytes)
            if time.monotonic() - checked > CHECK_SECONDS:
                checked, held = time.monotonic(), resident_bytes()
                if held + SPARE_BYTES > budget_bytes and held > start + SPARE_BYTES // 10:
                    budget = format_size(budget_bytes)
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
    return Reading(corpus, model).documents(seq_len, max_tokens, budget_bytes=budget_bytes)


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


def _domains(paths: list[Path]) -> list[str]:
    """Each corpus's name, with as many of its folders as tell it from the others."""
    if not paths[1:]:
        return [DEFAULT_DOMAIN]
    parts = [(*path.parent.parts, path.name.partition(".")[0]) for path in map(Path.resolve, paths)]

    def name(own: tuple[str, ...]) -> str:
        endings = (own[-count:] for count in range(1, len(own) + 1))
        return "/".join(next(e for e in endings if all(other == own or other[-len(e) :] != e for other in parts)))

    return list(map(name, parts))


def _described(rows: Counter[str]) -> str:
    counts = (f"{count:,} row{'s' * (count != 1)} of {kind}" if count else kind for kind, count in rows.items())
    return ", ".join(counts) or "no rows"
