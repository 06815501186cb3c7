"""Rebuilds k3-nano's corpus, its tokenizer and its held-out sample from Debian's packages."""

import hashlib
import json
import os
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kimi_k3.experiments.nano.conversations import conversation
from kimi_k3.experiments.nano.sources import SOURCES, Source, unpack
from kimi_k3.experiments.nano.train import TOKENS_FILE, read_object
from kimi_k3.experiments.nano.vocabulary import write_tokenizer
from kimi_k3.offload import load_tokenizer
from kimi_k3.offload.checkpoint.shards import save_arrays
from kimi_k3.offload.disk.writing import require_empty, write_atomically
from kimi_k3.text import chat

VERSION = 1
MANIFEST = "manifest.json"
VOCABULARY = 4096
CONVERSATIONS = 5000
HELD_OUT_ONE_IN = 16
SAMPLE_BYTES = {"prose": 80_000, "code": 60_000, "chinese": 40_000, "spanish": 35_000, "portuguese": 35_000}
DOCUMENT_BYTES = (700, 1400)  # of a sample's document, which then fits the 512 tokens that training sees


@dataclass(frozen=True)
class Document:
    domain: str
    source: str
    licence: str
    name: str
    text: str

    @property
    def is_held_out(self) -> bool:
        """Decided by name, so that a page and its translations fall on the same side."""
        return _hash(self.name) % HELD_OUT_ONE_IN == 0


def build_corpus(folder: str | os.PathLike[str], downloads: str | os.PathLike[str]) -> None:
    """Write the tokens, the tokenizer's two files, `sample.jsonl` and `manifest.json` into `folder`."""
    folder, downloads = Path(folder), Path(downloads)
    if (read_object(folder / MANIFEST) or {}).keys() != {"sources", "tokens"}:
        require_empty(folder, "corpus of k3-nano")
        _write_manifest(folder, [], {})  # so that an interrupted build is known as ours
    downloads.mkdir(parents=True, exist_ok=True)
    seen: set[str] = set()
    training, held_out, manifest = [], [], []
    for source in SOURCES:
        root, version = unpack(source.package, downloads)
        documents = list(_documents(source, root, seen))
        training += (kept := [document for document in documents if not document.is_held_out])
        held_out += [document for document in documents if document.is_held_out and source.sampled]
        size = sum(len(document.text.encode()) for document in kept)
        manifest.append({"domain": source.domain, "package": source.package, "version": version, "bytes": size})

    rng = random.Random(0)
    counts = Counter(word for d in training if d.domain == "prose" for word in re.findall(r"\b[a-z]{3,9}\b", d.text))
    words = [word for word, _ in counts.most_common(4000)]
    conversations = [conversation(rng, words) for _ in range(CONVERSATIONS)]
    chat_texts = [text for segments in conversations[:500] for text, special in segments if not special]
    # Code is thinned, or its identifiers would crowd out the Chinese characters.
    texts = [d.text for n, d in enumerate(training) if d.domain != "code" or n % 3 == 0]
    write_tokenizer(texts + chat_texts, VOCABULARY, folder)

    tokenizer = load_tokenizer(folder)
    encoded = [(document.domain, tokenizer.encode(document.text)) for document in training]
    encoded += [("chat", chat.encode(tokenizer, segments)) for segments in conversations]
    rng.shuffle(encoded)
    tokens = np.concatenate([np.array([*ids, tokenizer.control["[EOS]"]], np.uint16) for _, ids in encoded])
    save_arrays(folder / TOKENS_FILE, {"tokens": tokens}, {"format": "kimi-k3-nano-corpus", "version": str(VERSION)})

    by_domain: Counter[str] = Counter()
    for domain, ids in encoded:
        by_domain[domain] += len(ids)
    _write_manifest(folder, manifest, by_domain)
    with write_atomically(folder / "sample.jsonl") as file:
        file.writelines(f"{json.dumps(asdict(d), ensure_ascii=False)}\n".encode() for d in _sample(held_out))


def _write_manifest(folder: Path, sources: list[Any], tokens: dict[str, int]) -> None:
    with write_atomically(folder / MANIFEST) as file:
        file.write(json.dumps({"sources": sources, "tokens": tokens}, indent=1).encode())


def _documents(source: Source, root: Path, seen: set[str]) -> Iterator[Document]:
    """In a fixed shuffled order, up to the source's limit. A paragraph of text is kept only once in the corpus."""
    size = 0
    for name, text in sorted(source.read(root), key=lambda item: _hash(f"order {item[0]}")):
        if source.domain != "code":
            fresh = [paragraph for paragraph in dict.fromkeys(text.split("\n\n")) if paragraph not in seen]
            seen.update(fresh)
            text = "\n\n".join(part for part in fresh if source.domain != "chinese" or not part.isascii())
        if len(text) >= 100 and (size := size + len(text.encode())) <= source.limit_bytes:
            yield Document(source.domain, source.package, source.licence, name, text)


def _sample(held_out: list[Document]) -> Iterator[Document]:
    """Passages of whole paragraphs, with a domain's bytes shared equally between its sources."""
    for domain, budget in SAMPLE_BYTES.items():
        sources = list(dict.fromkeys(document.source for document in held_out if document.domain == domain))
        for source in sources:
            passages = [p for d in held_out if (d.domain, d.source) == (domain, source) for p in _passages(d)]
            left = budget // len(sources)
            for passage in sorted(passages, key=lambda passage: _hash(passage.text)):
                if (left := left - len(passage.text.encode())) >= 0:
                    yield passage


def _passages(document: Document) -> Iterator[Document]:
    (least, most), text = DOCUMENT_BYTES, ""
    for paragraph in document.text.split("\n\n"):
        text = f"{text}\n\n{paragraph}" if text else paragraph
        if (size := len(text.encode())) >= least:
            if size <= most:
                yield replace(document, text=text)
            text = ""


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
