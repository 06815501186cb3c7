"""Which files of a corpus are data, what kind each is, and opening them. Only names decide the kind."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from absl import logging

from kimi_k3.errors import K3Error

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
PARQUET_CODECS = (".gzip", ".snappy", ".brotli")  # as in `a.parquet.gzip`, which is compressed inside
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".pq", ".arrow", ".feather")
IMAGES = (".png", ".jpg", ".jpeg", ".webp")
CARDS = re.compile(r"readme(\.md)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([-_][a-z]{2})?(\.(md|txt|rst|cff|bib))?"
    r"|dataset_(infos?|dict)\.json|croissant\.json|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "is a spreadsheet. Save it as CSV, with a column named text."),
    **dict.fromkeys((".xz", ".zip", ".tar", ".tgz", ".7z"), "is compressed, or an archive. Unpack it first."),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".rtf", ".epub"), "is not plain text. Save its text as .txt."),
}
POINTERS = {
    b"version https://git-lfs.github.com/spec/": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer. Fetch the data with `git annex get`",
}
POINTER_BYTES = 1024


class DataFile(NamedTuple):
    path: Path
    domain: str
    skipped: str = ""  # why it is not data

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self.path.suffix.lower())

    @property
    def kind(self) -> str:
        """Its suffix, without that of the compression."""
        has_codec = self.compression or self.path.suffix.lower() in PARQUET_CODECS
        return (Path(self.path.stem) if has_codec else self.path).suffix.lower()


def require_data(file: DataFile) -> None:
    if file.kind in UNREAD:
        raise K3Error(f"{file.path} {UNREAD[file.kind]}")
    with reading(file):
        is_small = file.path.is_file() and file.path.stat().st_size <= POINTER_BYTES
        contents = file.path.read_bytes() if is_small else b""
    for opening, what in POINTERS.items():
        if contents.startswith(opening):
            raise K3Error(f"{file.path} holds no data, only {what}.")


def read_lines(file: DataFile, longest: int) -> Iterator[str]:
    """With any line end as a newline. A line of more than `longest` characters comes in parts."""
    ended = 0
    with reading(file), file.path.open("rb") as raw:
        text = io.TextIOWrapper(pa.input_stream(raw, compression=file.compression), encoding="utf-8-sig")
        try:
            while line := text.readline(longest):
                ended += line.endswith("\n")
                yield line
        except UnicodeDecodeError as error:
            number = ended + len(error.object[: error.start + 1].splitlines())
            raise K3Error(f"{file.path}, line {number}: not UTF-8 text. Save the file as UTF-8.") from error


@contextlib.contextmanager
def reading(file: DataFile) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise K3Error(f"{file.path} could not be read: {cause.rstrip('.'):.200}.") from error


def find_files(path: Path, domain: str) -> list[DataFile]:
    """In a folder, a subfolder names the domain. Images come last. Hidden files and studies' results are left out."""
    if not path.exists():
        raise K3Error(f"There is no corpus {path}.")
    if not path.is_dir():
        return [DataFile(path, domain)]
    found = sorted(file.relative_to(path) for file in _walk(path, frozenset()))
    studies = {f.parent for f in found if f.name == ".lock" and (path / f.with_name("settings.json")).exists()}
    shown = [file for file in found if not file.name.startswith(".") and studies.isdisjoint(file.parents)]
    files = [DataFile(path / file, file.parts[0] if file.parts[1:] else domain) for file in shown]
    files = [file._replace(skipped=_why_not_data(file)) for file in files]
    cards = {file.path.parent for file in files if CARDS.fullmatch(file.path.name)}
    data_sets = cards & {up for file in files if file.kind in TABLES and not file.skipped for up in file.path.parents}
    for place, file in enumerate(files):
        if not file.skipped and file.kind not in TABLES and not data_sets.isdisjoint(file.path.parents):
            files[place] = file._replace(skipped="not a table, in a data set's folder")
    return sorted(files, key=lambda file: file.kind in IMAGES)


def _why_not_data(file: DataFile) -> str:
    name = file.path.name
    if ABOUT.fullmatch(name):
        return "it describes the data"
    if re.fullmatch(r"state\.json|cache-.*\.arrow", name) and file.path.with_name("dataset_info.json").exists():
        return "it belongs to `datasets`"
    return ""


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, unless they lead back to a folder that is being read, or to one that holds it."""
    above |= {folder.resolve()}
    try:
        entries = list(folder.iterdir())
    except OSError as error:
        raise K3Error(f"{folder} could not be read: {error.strerror}.") from error
    for entry in entries:
        if not entry.is_dir():
            yield entry
        elif any(inner.is_relative_to(entry.resolve()) for inner in above):
            logging.warning("%s is a loop of symbolic links, and is left out.", entry)
        elif not entry.name.startswith("."):
            yield from _walk(entry, above)
