"""The names of domains: from the names of files, and for a corpus that has too many."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, MAX_DOMAINS, Document
from kimi_k3.experiments.corpus.files import TABLES, DataFile, find_files

POOLED = "other"
SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?)(?![a-z])")
UNNAMED = (DEFAULT_DOMAIN, "data")  # the hub keeps every data set's files in `data`


def files_of(paths: list[Path]) -> list[DataFile]:
    """The files of all the corpora, each once. No two corpora share a domain, and no two splits."""
    names = _corpus_names(paths)
    found = [_by_split(find_files(path, name), path) for path, name in zip(paths, names, strict=True)]
    corpora_with = Counter(domain for files in found for domain in {f.domain for f in files if not f.skipped})
    distinct: dict[Path, DataFile] = {}
    for name, files in zip(names, found, strict=True):
        for file in files:
            is_shared = corpora_with[file.domain] > 1 and file.domain != name
            distinct.setdefault(file.path, file._replace(domain=f"{name}/{file.domain}") if is_shared else file)
    return list(distinct.values())


def pool_rare(documents: list[Document]) -> list[Document]:
    """The domains with the most tokens keep their names, if they have more than one document."""
    counts = Counter(document.domain for document in documents)
    tokens = Counter[str]()
    for document in documents:
        if counts[document.domain] > 1:
            tokens[document.domain] += len(document.ids)
    kept = dict(tokens.most_common(MAX_DOMAINS - 1))
    return [document if document.domain in kept else replace(document, domain=POOLED) for document in documents]


def _corpus_names(paths: list[Path]) -> list[str]:
    """Each one's name up to a dot, with as many of its later parts and its folders as tell it from the others."""
    if not paths[1:]:
        return [DEFAULT_DOMAIN]
    resolved = [path.resolve() for path in paths]

    def stem(path: Path) -> str:
        siblings = [other.name.split(".") for other in resolved if other.parent == path.parent and other != path]
        pieces = path.name.split(".")
        starts = (pieces[:count] for count in range(1, len(pieces)))
        return ".".join(next((start for start in starts if all(s[: len(start)] != start for s in siblings)), pieces))

    every = [(*path.parent.parts, stem(path)) for path in resolved]

    def name(parts: tuple[str, ...]) -> str:
        endings = (parts[-count:] for count in range(1, len(parts) + 1))
        return "/".join(next(e for e in endings if all(other == parts or other[-len(e) :] != e for other in every)))

    return list(map(name, every))


def _by_split(files: list[DataFile], folder: Path) -> list[DataFile]:
    """Divide each domain whose files are named for several splits, such as train and test."""
    splits: dict[str, dict[DataFile, str]] = defaultdict(dict)
    for file in files:
        if not file.skipped and file.path != folder:
            named = SPLIT.findall(str(file.path.relative_to(folder)).lower())
            splits[file.domain][file] = named[0] if named else ""
    renamed: dict[DataFile, DataFile] = {}
    for domain, by_file in splits.items():
        # Among other texts, `test_io.py` is no split.
        named_files = {file: split for file, split in by_file.items() if split}
        if len(named_files) < len(by_file):
            named_files = {file: split for file, split in named_files.items() if file.kind in TABLES}
        if len(set(named_files.values())) > 1:
            prefix = "" if domain in UNNAMED else f"{domain}/"
            renamed |= {file: file._replace(domain=prefix + split) for file, split in named_files.items()}
    return [renamed.get(file, file) for file in files]
