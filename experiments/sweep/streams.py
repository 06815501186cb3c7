"""A sweep's chunks between two layers, as a list of arrays to save, and back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from kimi_k3.config import Config
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Chunk


def arrays_of(chunks: list[Chunk], on_host: bool) -> list[Any]:
    """Orbax takes JAX's arrays of one process among several for parts of a whole, so there they go `on_host`."""
    kept = [[chunk.stream.total, chunk.stream.bank, chunk.x][: 2 + chunk.sequence.traced] for chunk in chunks]
    return [np.asarray(array) if on_host else array for own in kept for array in own if array.size]


def restore(
    config: Config, chunks: list[Chunk], layer: int, read: Callable[[list[Any]], list[Any]], device: Any, on_host: bool
) -> None:
    outline, sharding = list[Any](), jax.device_put(0, device).sharding
    for chunk in chunks:
        for depth in [(), (config.bank_size,), ()][: 2 + chunk.sequence.traced]:
            form = (*depth, chunk.rows, config.width), chunk.sequence.dtype
            if depth != (0,):
                outline.append(np.empty(*form) if on_host else jax.ShapeDtypeStruct(*form, sharding=sharding))
    arrays = read(outline)[::-1] if chunks else []

    def take() -> Any:
        return jax.numpy.array(np.asarray(arrays.pop()))  # a copy that can be donated, placed as a fresh one is

    for chunk in chunks:
        with jax.default_device(chunk.sequence.form.device or device):
            stream = stages.begin(config, take(), len(chunk.ids))
            bank = take() if config.bank_size else stream.bank
            chunk.stream = replace(stream, bank=bank, layer=jax.numpy.int32(layer))
            chunk.earlier_x = take() if chunk.sequence.traced else None
