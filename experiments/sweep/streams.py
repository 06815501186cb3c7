"""A sweep's activations between two layers, as a list of arrays to save, and back."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.config import Config
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Activations, Chunk
from kimi_k3.offload.runner.captures import Captures


def saved_sites(sites: frozenset[str]) -> list[str]:
    """What the next layer needs of a chunk that captures `sites`, in the order in which it is saved."""
    return ["block_sum", "block_bank", *["mlp_in"] * ("lookahead_ids" in sites)]


def arrays_of(captured: dict[Chunk, Captures], on_host: bool) -> list[Any]:
    """With several processes they go `on_host`, since orbax would take each one's JAX arrays for parts of a whole."""
    arrays = (values[site] for chunk, values in captured.items() for site in saved_sites(chunk.capture))
    return [np.asarray(array) if on_host else array for array in arrays if array.size]


def restore(config: Config, chunk: Chunk, layer: int, saved: Iterator[Any]) -> Activations:
    """From the next of the saved arrays. Each is copied, so that it can be donated and is placed as a fresh one is."""
    with jax.default_device(chunk.sequence.device) if chunk.sequence.device else contextlib.nullcontext():
        stream = stages.begin(config, jnp.array(next(saved)), len(chunk.ids))
        bank = jnp.array(next(saved)) if config.bank_size else stream.bank
        stream = replace(stream, bank=bank, layer=jnp.int32(layer))
        return Activations(chunk, stream, jnp.array(next(saved)) if "mlp_in" in saved_sites(chunk.capture) else None)
