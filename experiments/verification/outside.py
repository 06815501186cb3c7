"""What `verify --against` needs of another engine's results, whatever their files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.corpus.options import Options
from kimi_k3.experiments.sweep.collector import Collector, Place
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.machine.settings import CHUNK_ROWS

ReadRows = Callable[[int, int, int], NDArray[np.floating]]  # given a document, a position and a count


class Outside(ABC):
    """Call `as_corpus` or `reading_options`, then `match`, and then `collectors`."""

    path: Path

    @abstractmethod
    def as_corpus(self, max_tokens: int | None) -> list[Document]:
        """The tokens that the engine was given."""

    def reading_options(self, asked: Options) -> Options:
        """For a corpus that is given beside it."""
        raise K3Error(f"{self.path} has its own tokens. Leave out --corpus.")

    @abstractmethod
    def match(self, documents: list[Document], asked: Options) -> str:
        """Check the values, and check them against the documents. Returns their digest."""

    @abstractmethod
    def collectors(self, arms: int, runtime: Runtime) -> list[Collector]:
        """They store each arm's `positions`, and the engine's as those of one more arm."""

    def caveat(self) -> str | None:
        """What a reader of its figures must know."""
        return None


def count_within(lengths: Sequence[int], max_tokens: int | None) -> int:
    """How many of the first sequences to compare. None can be cut or drawn, since the engine ran them as they are."""
    if max_tokens is None:
        return len(lengths)
    if max_tokens < lengths[0]:
        raise K3Error(f"max_tokens must be at least {lengths[0]:,}, since sequences are compared whole.")
    return int(np.searchsorted(np.cumsum(lengths), max_tokens, side="right"))


def require_ids(ids: NDArray[Any], name: str, config: Config) -> NDArray[np.int32]:
    if ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < config.vocabulary:
        raise K3Error(f"{name} must be integers from 0 to {config.vocabulary - 1}.")
    return ids.astype(np.int32)


def require_length(length: int, path: Path, config: Config) -> None:
    if length > config.max_positions:
        raise K3Error(f"{path} has a sequence of {length:,} tokens, and the model takes {config.max_positions:,}.")


def require_floats(tensor: Tensor, name: str, columns: int, path: Path) -> None:
    is_float = tensor.dtype.kind == "f" or tensor.dtype == DTYPES["BF16"]
    if not (is_float and tensor.shape[-1:] == (columns,) and tensor.nbytes):
        raise K3Error(
            f"{path} must hold float `{name}` of the shape [tokens, {columns}], or a batch of those. "
            f"It has {tensor.dtype} of the shape {list(tensor.shape)}."
        )


def finite_pieces(tensor: Tensor, rows: range, path: Path) -> Iterator[NDArray[np.floating]]:
    """Those rows, a few at a time."""
    for start in rows[::CHUNK_ROWS]:
        stop = min(start + CHUNK_ROWS, rows.stop)
        values = tensor.rows(start, stop).read()
        if not np.isfinite(values).all():
            raise K3Error(f"{path} has a value that is not finite, in rows {start} to {stop - 1}.")
        yield values


def laid_out(read: ReadRows, starts: dict[Place, int], rows: int, columns: slice = slice(None)) -> NDArray[Any]:
    """The engine's values in the rows of the baseline's group, with zeros where it has none."""
    theirs = {
        start: read(place.document, place.chunk.position, len(place.chunk.ids))[:, columns].copy()
        for place, start in starts.items()
    }
    first = next(iter(theirs.values()))
    laid = np.zeros((rows, first.shape[1]), np.result_type(*theirs.values()))
    for start, values in theirs.items():
        laid[start : start + len(values)] = values
    return laid
