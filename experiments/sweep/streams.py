"""A sweep's activations between two layers, as a list of arrays to save, and back."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kimi_k3.config import Config
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures


def saved_sites(sites: frozenset[str]) -> list[str]:
    """What the next layer needs of a chunk that captures `sites`, in the order in which it is saved."""
    return ["block_sum", "block_bank", *["mlp_in"] * ("lookahead_ids" in sites)]


def nonempty_sites(config: Config, sites: frozenset[str]) -> list[str]:
    """Those of `saved_sites` that have an array in a save."""
    return [site for site in saved_sites(sites) if site != "block_bank" or config.bank_size]


def arrays_of(captured: dict[Chunk, Captures]) -> list[Any]:
    arrays = (values[site] for chunk, values in captured.items() for site in saved_sites(chunk.capture))
    return [array for array in arrays if array.size]


class Saved:
    """Gives each chunk its values from a save. They are read in its order, no further than they are asked for."""

    def __init__(self, arrays: Iterator[Any], chunks: list[Chunk], config: Config) -> None:
        self._unread = ((chunk, _next_of(arrays, config, chunk)) for chunk in chunks)
        self._read: dict[Chunk, Captures] = {}

    def of(self, chunk: Chunk) -> Captures:
        while chunk not in self._read:
            self._read.update([next(self._unread)])
        return self._read.pop(chunk)


def _next_of(saved: Iterator[Any], config: Config, chunk: Chunk) -> Captures:
    """An empty bank was not saved."""
    empty = {} if config.bank_size else {"block_bank": np.zeros((0, chunk.rows, config.width))}
    return empty | {site: next(saved) for site in nonempty_sites(config, chunk.capture)}
