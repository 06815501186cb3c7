"""The logits that a pass leaves for sampling. On a GPU they stay there, and only the chosen tokens come back."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.settings import Settings


class Table:
    """Some rows' logits, in slices of the vocabulary. One call finds the best token of them all."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.slices = settings, list[Any]()

    @functools.cached_property
    def best(self) -> NDArray[np.integer]:
        return self.settings.fetch([_best(self.slices)])[0] if self.settings.runs_ahead else self.on_host.argmax(axis=1)

    @functools.cached_property
    def on_host(self) -> NDArray[np.float32]:
        return np.concatenate(self.settings.fetch(self.slices), axis=1)


@dataclass(frozen=True)
class Row:
    table: Table
    number: int

    def argmax(self) -> int:
        return int(self.table.best[self.number])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.float32]:
        return np.array(self.table.on_host[self.number], dtype, copy=copy)


Logits = Row | NDArray[np.float32]


def where_they_lie(logits: Logits) -> Array | NDArray[np.float32]:
    if isinstance(logits, Row) and logits.table.settings.runs_ahead:
        return _row(logits.table.slices, integers(logits.number))
    return np.asarray(logits)


@jax.jit
def _best(slices: list[Float[Array, "rows tokens"]]) -> Int[Array, "rows"]:
    return jnp.concatenate(slices, axis=1).argmax(axis=1)


@jax.jit
def _row(slices: list[Float[Array, "rows tokens"]], number: Int[Array, ""]) -> Float[Array, "vocabulary"]:
    return jnp.concatenate([own[number] for own in slices])
