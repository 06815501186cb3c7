"""Final hidden states for whole sequences, of which the last token may have no row, since it predicts nothing."""

import hashlib
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import DEFAULT_DOMAIN, Document, printable
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.sweep.collector import Collector
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.verification import head
from kimi_k3.experiments.verification.arrays import open_arrays
from kimi_k3.experiments.verification.outside import (
    Outside,
    count_within,
    finite_pieces,
    require_floats,
    require_ids,
    require_length,
)
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.shards import Tensor

HIDDEN = "hidden_states"
TOKENS_FOLDER, HIDDEN_FOLDER = "tokens", "reference-hidden"
ID_KEYS = ("input_ids", "token_ids", "tokens", "ids", "prompt_token_ids")
MAX_JSON_BYTES = 100_000_000


class Context(NamedTuple):
    source: str
    path: Path  # of the hidden states
    ids: NDArray[np.int32]
    hidden: Tensor  # [tokens, width], or one row fewer


class Contexts(Outside):
    def __init__(self, path: Path, contexts: list[Context]) -> None:
        self.path = path
        self._contexts = contexts

    def as_corpus(self, max_tokens: int | None) -> list[Document]:
        del self._contexts[count_within([len(context.ids) for context in self._contexts], max_tokens) :]
        return list(map(_document, self._contexts))

    def match(self, documents: list[Document], asked: Options) -> str:
        digest = hashlib.sha256()
        for context in self._contexts:
            for values in finite_pieces(context.hidden, range(context.hidden.shape[0]), context.path):
                digest.update(values.view(np.uint8).data)
        return digest.hexdigest()

    def collectors(self, arms: int, runtime: Runtime) -> list[Collector]:
        return [Divergence(arms, head.HeadLogits(self._rows, runtime))]

    def caveat(self) -> str:
        return head.CAVEAT

    def _rows(self, document: int, position: int, count: int) -> NDArray[np.floating]:
        hidden = self._contexts[document].hidden
        if position == hidden.shape[0]:
            return np.zeros((0, hidden.shape[1]), hidden.dtype)
        return hidden.rows(position, position + count).read()


def _document(context: Context) -> Document:
    """Where tokens are marked as scored, only the positions before them are compared."""
    lacks_last = context.hidden.shape[0] < len(context.ids)
    scored = np.ones(len(context.ids), bool) if lacks_last else None
    return Document(context.ids, DEFAULT_DOMAIN, printable(context.source), scored=scored)


def lack_last_rows(ids: Tensor, hidden: Tensor) -> bool:
    """Whether each sequence of a batch has one id more than it has rows."""
    if len(hidden.shape) < 2 or not ids.shape:
        return False
    return ids.shape[-1] == hidden.shape[-2] + 1 and math.prod(ids.shape[:-1]) == math.prod(hidden.shape[:-2])


def read_batch(path: Path, ids: Tensor, hidden: Tensor, config: Config) -> Contexts:
    """For arrays that `lack_last_rows`."""
    require_floats(hidden, HIDDEN, config.width, path)
    require_length(ids.shape[-1], path, config)
    sequences = require_ids(ids.read(), f"{path}: `input_ids`", config).reshape(-1, ids.shape[-1])
    rows = hidden.shape[-2]
    flat = replace(hidden, shape=(len(sequences) * rows, config.width))
    contexts = [
        Context(f"{path}, sequence {number}", path, sequence, flat.rows(number * rows, (number + 1) * rows))
        for number, sequence in enumerate(sequences)
    ]
    return Contexts(path, contexts)


def read_folder(folder: Path, config: Config) -> Contexts:
    """Each `reference-hidden/hidden_N.safetensors` with its `tokens/context-N.json`. A download may have only some."""
    hidden_paths = _numbered(folder / HIDDEN_FOLDER, r"hidden_(\d+)\.safetensors")
    token_paths = _numbered(folder / TOKENS_FOLDER, r"context-(\d+)\.json")
    if not hidden_paths:
        raise K3Error(
            f"{folder} is a folder, so it must hold {HIDDEN_FOLDER}/hidden_0000.safetensors and "
            f"{TOKENS_FOLDER}/context-0000.json, and so on."
        )
    if lacking := hidden_paths.keys() - token_paths.keys():
        number = min(lacking)
        raise K3Error(f"{hidden_paths[number]} has no tokens: {TOKENS_FOLDER}/context-{number:04}.json is missing.")
    return Contexts(folder, [_context(token_paths[n], hidden_paths[n], config) for n in sorted(hidden_paths)])


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    paths: dict[int, Path] = {}
    for path in sorted(folder.glob("*")):
        found = re.fullmatch(pattern, path.name)
        if found and (other := paths.setdefault(int(found[1]), path)) != path:
            raise K3Error(f"{other} and {path.name} have the same number. Remove one.")
    return paths


def _context(token_path: Path, path: Path, config: Config) -> Context:
    ids = require_ids(_read_ids(token_path), f"The ids in {token_path}", config)
    require_length(len(ids), token_path, config)
    if (hidden := open_arrays(path, (HIDDEN,)).get(HIDDEN)) is None:
        raise K3Error(f"{path} has no array named `{HIDDEN}`.")
    require_floats(hidden, HIDDEN, config.width, path)
    rows = math.prod(hidden.shape[:-1])
    if rows not in (len(ids) - 1, len(ids)) or hidden.shape[-2:-1] != (rows,):
        raise K3Error(
            f"{path} has the shape {list(hidden.shape)}, and {token_path} has {len(ids):,} ids. "
            "It must have a row for each, or for each but the last."
        )
    return Context(str(token_path), path, ids, replace(hidden, shape=(rows, config.width)))


def _read_ids(path: Path) -> NDArray[Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise K3Error(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes.")
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise K3Error(f"{path} could not be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise K3Error(f"{path} is not valid JSON: {error!s:.160}.") from error
    values = [contents.get(key) for key in ID_KEYS] if isinstance(contents, dict) else [contents]
    lists = [ids for ids in map(_as_ids, values) if ids]
    if not lists:
        raise K3Error(f"{path} must hold a list of two integers or more, alone or under one of {', '.join(ID_KEYS)}.")
    if any(ids != lists[0] for ids in lists):
        raise K3Error(f"{path} has different lists of ids under two of {', '.join(ID_KEYS)}. Remove one.")
    return np.array(lists[0])


def _as_ids(value: Any) -> list[int] | None:
    """A list of integers, which may be a batch of one."""
    ids = value[0] if isinstance(value, list) and len(value) == 1 else value
    is_ids = isinstance(ids, list) and len(ids) > 1 and all(type(token) is int for token in ids)
    return ids if is_ids else None
