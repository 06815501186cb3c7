"""The one place where a matrix is changed: by a rounding, by a user's function, or by low-rank factors.

A change is a pytree, so its arrays are arguments of the programs that apply it, and can be differentiated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass, register_static
from jaxtyping import Array, Float

from kimi_k3.kernels import Dense, Matrix, with_kernels
from kimi_k3.kernels.formats import Adapted, base_of, dequantize
from kimi_k3.kernels.quantize import Rounding, quantize, rounding_for
from kimi_k3.kernels.simulated import Grid, apply_registered, grid_named, simulate
from kimi_k3.stages import Call, stage
from kimi_k3.traced import Traced, is_concrete_array


@register_static
@dataclass(frozen=True)
class Pack:
    """Into a format of `--backbone`, to the bits that the stored copy has. A packed matrix stays as it is."""

    format: str

    def apply(self, call: Call, matrix: Any, first_row: int) -> Any:
        return call(packed, matrix, rounding_for(self.format, matrix.shape[1])) if isinstance(matrix, Dense) else matrix


@register_static
@dataclass(frozen=True)
class Simulate:
    """To a format's values, in float32. A user's format is NumPy, and runs on the host."""

    format: str

    def apply(self, call: Call, matrix: Any, first_row: int) -> Any:
        if grid := grid_named(self.format):
            return Dense(call(on_grid, matrix, grid), matrix.kernels)
        weights = call(in_floats, matrix)
        function = partial(_on_host, self.format)
        if is_concrete_array(weights):
            return Dense(jax.device_put(function(weights)), matrix.kernels)
        return Dense(
            jax.pure_callback(function, jax.ShapeDtypeStruct(weights.shape, np.float32), weights), matrix.kernels
        )


@register_dataclass
@dataclass(frozen=True)
class Map:
    """By a user's function of the whole matrix."""

    function: Traced

    def apply(self, call: Call, matrix: Any, first_row: int) -> Any:
        return Dense(call(mapped, matrix, self.function), matrix.kernels)


@register_dataclass
@dataclass(frozen=True)
class AddFactors:
    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]

    def apply(self, call: Call, matrix: Any, first_row: int) -> Any:
        b = _rows_of(self.b, first_row, matrix.shape[0])
        if isinstance(matrix, Adapted):
            return Adapted(matrix.base, jnp.concatenate([matrix.a, self.a]), jnp.concatenate([matrix.b, b], axis=1))
        return Adapted(matrix, self.a, b)


Change = Pack | Simulate | Map | AddFactors
Changes = tuple[Change, ...]


def changed(call: Call, matrix: Matrix, changes: Sequence[Change], first_row: int = 0) -> Any:
    """The matrix may be a slice that begins at `first_row`, unless one of the changes is a `Map`."""
    for change in changes:
        matrix = change.apply(call, matrix, first_row)
    return matrix


def rewrites(changes: Sequence[Change]) -> bool:
    """Whether the result is a new matrix of floats."""
    return any(isinstance(change, Simulate | Map) for change in changes)


def adds_factors(changes: Sequence[Change]) -> bool:
    """Whether the result is `Adapted`."""
    return bool(changes) and isinstance(changes[-1], AddFactors)


def without_factors(changes: Changes) -> Changes:
    """Those that make the result's base."""
    return without_factors(changes[:-1]) if adds_factors(changes) else changes


def sliced(matrix: Dense | Adapted, first_row: int, count: int) -> Any:
    """Some rows of a matrix that has been rewritten."""
    base = Dense(base_of(matrix).rows(first_row, count), matrix.kernels)
    return Adapted(base, matrix.a, _rows_of(matrix.b, first_row, count)) if isinstance(matrix, Adapted) else base


@stage(static=["rounding"])
def packed(matrix: Matrix, rounding: Rounding) -> Matrix:
    return with_kernels(quantize(matrix, rounding), matrix.kernels)


@stage(static=["grid"])
def on_grid(matrix: Matrix | Adapted, grid: Grid) -> Float[Array, "rows columns"]:
    return simulate(Dense(in_floats(matrix), matrix.kernels) if isinstance(matrix, Adapted) else matrix, grid)


@stage()
def in_floats(matrix: Matrix | Adapted) -> Float[Array, "rows columns"]:
    return dequantize(matrix).astype(jnp.float32)


@stage()
def mapped(matrix: Matrix | Adapted, function: Traced) -> Float[Array, "rows columns"]:
    """A router that is filled up with rows of zeros keeps them, and the function does not see them."""
    [given] = function.arguments
    [result] = function.run(dequantize(matrix)[: given.shape[0]].astype(given.dtype))
    return _rows_of(result.astype(given.dtype), 0, matrix.shape[0])


def _rows_of(array: Array, first: int, count: int) -> Array:
    """Rows past its end are zeros."""
    if len(array) == count:
        return array
    return jnp.pad(array, ((0, max(0, first + count - len(array))), (0, 0)))[first : first + count]


def _on_host(name: str, weights: Any) -> Any:
    """The result is a copy, since a user's function may keep its array and write to it again."""
    return np.array(apply_registered(name, np.array(weights, np.float32)), order="C")
