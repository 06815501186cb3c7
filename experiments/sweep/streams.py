"""A sweep's tiles between two layers, as a list of arrays to save, and back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from kimi_k3.config import Config
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Tile


def arrays_of(tiles: list[Tile], on_host: bool) -> list[Any]:
    """Orbax takes JAX's arrays of one process among several for parts of a whole, so there they go `on_host`."""
    kept = [[tile.stream.total, tile.stream.bank, tile.x][: 2 + tile.sequence.traced] for tile in tiles]
    return [np.asarray(array) if on_host else array for own in kept for array in own if array.size]


def restore(
    config: Config, tiles: list[Tile], layer: int, read: Callable[[list[Any]], list[Any]], device: Any, on_host: bool
) -> None:
    outline, sharding = list[Any](), jax.device_put(0, device).sharding
    for tile in tiles:
        for depth in [(), (config.bank_size,), ()][: 2 + tile.sequence.traced]:
            form = (*depth, tile.rows, config.width), tile.sequence.dtype
            if depth != (0,):
                outline.append(np.empty(*form) if on_host else jax.ShapeDtypeStruct(*form, sharding=sharding))
    arrays = read(outline)[::-1] if tiles else []

    def take() -> Any:
        return jax.numpy.array(np.asarray(arrays.pop()))  # a copy that can be donated, placed as a fresh one is

    for tile in tiles:
        with jax.default_device(tile.sequence.form.device or device):
            stream = stages.begin(config, take(), len(tile.ids))
            bank = take() if config.bank_size else stream.bank
            tile.stream = replace(stream, bank=bank, layer=jax.numpy.int32(layer))
            tile.earlier_x = take() if tile.sequence.traced else None
