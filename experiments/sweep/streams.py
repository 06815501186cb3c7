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


def next_of(saved: Iterator[Any], config: Config, chunk: Chunk) -> Captures:
    """A chunk's values, from the next of the saved arrays. An empty bank was not saved."""
    empty = {} if config.bank_size else {"block_bank": np.zeros((0, chunk.rows, config.width))}
    return empty | {site: next(saved) for site in nonempty_sites(config, chunk.capture)}
