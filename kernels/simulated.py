"""Simulated quantisation: weights are rounded to a format's values, and stay float32. Formats are known by name."""

import hashlib
import re
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.kernels import ieee, plain
from kimi_k3.kernels.formats import GROUP, Matrix, e2m1
from kimi_k3.kernels.product import kernels_of
from kimi_k3.kernels.quantize import quantize_mxfp4, row_scales

FP8_MAX = 448
SCALE_BITS = 16  # that a stored group's scale would take

Weights = NDArray[np.float32]
Round = Callable[[Weights], Any]


class Codes(IntEnum):
    """Numbered as in native/kernels.h."""

    INTEGERS = 1
    E4M3 = 2
    E2M1 = 3  # whose scales are powers of two


class Grid(NamedTuple):
    """The values of a built-in format: codes, times a scale for each group of a row's columns."""

    codes: Codes
    most: int  # the largest code
    group: int  # 0 is the whole row. A row's last group may be short


class Format(NamedTuple):
    round: Grid | Round  # a user's function is NumPy, and runs on the host
    bits: float | None  # of a weight, with its share of a group's scale


_KNOWN = {"fp8": Format(Grid(Codes.E4M3, FP8_MAX, 0), 8), "mxfp4": Format(Grid(Codes.E2M1, 6, GROUP), 4 + 8 / GROUP)}
_OWN: dict[str, Format] = {}  # a route names its format, since it travels between processes


def format_named(name: str) -> Format | None:
    if found := re.fullmatch(r"int([2-8])(?:g([1-9]\d{0,5}))?", name):
        bits, group = int(found[1]), int(found[2] or 0)
        return Format(Grid(Codes.INTEGERS, 2 ** (bits - 1) - 1, group), bits + (group and SCALE_BITS / group))
    return _KNOWN.get(name) or _OWN.get(name)


def grid_named(name: str) -> Grid | None:
    """None for all but a built-in format."""
    form = format_named(name)
    return form.round if form and isinstance(form.round, Grid) else None


def simulate(matrix: Matrix, grid: Grid) -> Float[Array, "rows columns"]:
    tuned = kernels_of(matrix).simulate
    return tuned(matrix, grid) if tuned else plain.map_rows(partial(nearest, grid=grid), matrix)


def nearest(weights: Float[Array, "rows columns"], grid: Grid) -> Float[Array, "rows columns"]:
    """The definition. It gives the same bits on every device."""
    rows, columns = weights.shape
    group = GROUP if grid.codes == Codes.E2M1 else min(grid.group or columns, columns)
    groups = jnp.pad(weights, ((0, 0), (0, -columns % group))).reshape(-1, group)
    values = _nearest_mxfp4(groups) if grid.codes == Codes.E2M1 else ieee.multiply(*codes_and_scales(groups, grid))
    return values.reshape(rows, -1)[:, :columns]


def codes_and_scales(
    groups: Float[Array, "groups size"], grid: Grid
) -> tuple[Float[Array, "groups size"], Float[Array, "groups 1"]]:
    """Of integers or E4M3. The codes are exact in bf16, and NaN in a group that has a non-finite weight."""
    scales = row_scales(groups, grid.most)
    quotients = ieee.divide(groups, scales)
    return _nearest_e4m3(quotients) if grid.codes == Codes.E4M3 else jnp.rint(quotients), scales


def _nearest_e4m3(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Not by a cast, since XLA would drop one there and back as needless. Steps are 2^-3 of a power, from 2^-6 up."""
    step = jnp.maximum(ieee.bits_of(x) & ieee.INFINITY, (127 - 6) << 23) - (3 << 23)
    rounded = jnp.rint(x * ieee.float_of((2 * 127 << 23) - step)) * ieee.float_of(step)
    return jnp.where(jnp.abs(rounded) > FP8_MAX, jnp.nan, rounded)


def _nearest_mxfp4(groups: Float[Array, "groups 32"]) -> Float[Array, "groups 32"]:
    """The last scale counts as 2^128, and not as NaN. Float32 holds only half of that."""
    packed: Any = quantize_mxfp4(groups)
    nibbles = jnp.stack([packed.codes & 15, packed.codes >> 4], axis=-1).reshape(groups.shape)
    halves = e2m1(nibbles) * ieee.float_of(packed.scales.astype(jnp.int32) - 1 << 23)
    return halves + halves  # XLA would move a factor of 2 into the scale


def register(function: Round, bits: float | None, fingerprint: str) -> str:
    """Name a user's function by a digest of its Python, and by what it makes of two matrices.

    Those show what the digest cannot: a file that it reads, or a library that has changed.
    """
    digest = hashlib.sha256(f"{fingerprint} {bits}".encode())
    for matrix in _test_matrices():
        digest.update(_rounded(function, matrix).tobytes())
    name = f"{getattr(function, '__name__', type(function).__name__)}#{digest.hexdigest()[:16]}"
    _OWN[name] = Format(function, bits)
    return name


def rounds_slices_alike(function: Round) -> bool:
    """Whether it rounds the halves of a matrix as it rounds the whole. One that draws at random cannot be told."""
    matrix = _test_matrices()[-1]
    matrix[len(matrix) // 2 :] *= 4
    whole, again = (_rounded(function, matrix.copy()) for _ in range(2))
    halves = np.concatenate([_rounded(function, half) for half in np.split(matrix, 2)])
    return not np.array_equal(whole, again) or np.allclose(whole, halves, rtol=1e-4, atol=1e-7)


def _test_matrices() -> list[Weights]:
    """They have outliers, as weights do."""
    rng = np.random.default_rng(0)
    return [0.02 * rng.standard_t(2, shape).astype(np.float32) for shape in ((64, 128), (256, 1024))]


def apply_registered(name: str, weights: Weights) -> Weights:
    """A user's function, by the name that `register` gave it."""
    function = _OWN[name].round
    assert callable(function)
    return _rounded(function, weights)


def _rounded(function: Round, weights: Weights) -> Weights:
    rounded = np.asarray(function(weights), np.float32)
    if rounded.shape != weights.shape:
        raise ValueError(f"it turned the shape {list(weights.shape)} into {list(rounded.shape)}")
    return rounded
