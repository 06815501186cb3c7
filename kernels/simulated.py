"""Simulated quantisation: weights are rounded to a format's values, and stay float32. Formats are known by name."""

import hashlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kimi_k3.kernels.formats import GROUP, Matrix, dequantize
from kimi_k3.kernels.quantize import quantize_mxfp4_numpy

PIECE_WEIGHTS = 1 << 18
FP8_MAX = 448
SCALE_BITS = 16  # that a stored group's scale would take

Weights = NDArray[np.float32]
Round = Callable[[Weights], Any]


class Format(NamedTuple):
    round: Round
    bits: float | None  # of a weight, with its share of a group's scale
    by_rows: bool = True  # whether any run of rows may be rounded by itself


_OWN: dict[str, Format] = {}  # a route names its format, since it travels between processes


def format_named(name: str) -> Format | None:
    if found := re.fullmatch(r"int([2-8])(?:g([1-9]\d{0,5}))?", name):
        bits, group = int(found[1]), int(found[2] or 0)
        return Format(
            partial(_by_groups, partial(_integers, 2 ** (bits - 1) - 1), group), bits + (group and SCALE_BITS / group)
        )
    known = {"fp8": Format(_fp8, 8), "mxfp4": Format(partial(_by_groups, _mxfp4, GROUP), 4 + 8 / GROUP)}
    return known.get(name) or _OWN.get(name)


def register(function: Round, bits: float | None, fingerprint: str) -> str:
    """Name a user's function by a digest of its Python, and by what it makes of two matrices.

    Those show what the digest cannot: a file that it reads, or a library that has changed.
    """
    form = Format(function, bits, by_rows=False)
    digest = hashlib.sha256(f"{fingerprint} {bits}".encode())
    for matrix in _test_matrices():
        digest.update(_rounded(form, matrix).tobytes())
    name = f"{getattr(function, '__name__', type(function).__name__)}#{digest.hexdigest()[:16]}"
    _OWN[name] = form
    return name


def rounds_slices_alike(function: Round) -> bool:
    """Whether it rounds the halves of a matrix as it rounds the whole. One that draws at random cannot be told."""
    form = Format(function, None)
    matrix = _test_matrices()[-1]
    matrix[len(matrix) // 2 :] *= 4
    whole, again = (_rounded(form, matrix.copy()) for _ in range(2))
    halves = np.concatenate([_rounded(form, half) for half in np.split(matrix, 2)])
    return not np.array_equal(whole, again) or np.allclose(whole, halves, rtol=1e-4, atol=1e-7)


def _test_matrices() -> list[Weights]:
    """They have outliers, as weights do."""
    rng = np.random.default_rng(0)
    return [0.02 * rng.standard_t(2, shape).astype(np.float32) for shape in ((64, 128), (256, 1024))]


def simulate(matrix: Matrix, name: str) -> Weights:
    """This is NumPy for the reason that `quantize_int8` is."""
    form = format_named(name)
    assert form
    values = np.array(_dequantize(matrix), np.float32)
    step = max(1, PIECE_WEIGHTS // values.shape[1]) if form.by_rows else len(values)

    def round_piece(start: int) -> None:
        values[start : start + step] = _rounded(form, values[start : start + step])

    with ThreadPoolExecutor() as pool:
        list((pool.map if step < len(values) else map)(round_piece, range(0, len(values), step)))
    return values


_dequantize = jax.jit(dequantize)


def _rounded(form: Format, weights: Weights) -> Weights:
    rounded = np.asarray(form.round(weights), np.float32)
    if rounded.shape != weights.shape:
        raise ValueError(f"it turned the shape {list(weights.shape)} into {list(rounded.shape)}")
    return rounded


def _by_groups(round_rows: Round, group: int, weights: Weights) -> Weights:
    """A row's last group may be short. A group of 0 is the whole row."""
    if not group:
        return round_rows(weights)
    padded = np.pad(weights, ((0, 0), (0, -weights.shape[1] % group)))
    return round_rows(padded.reshape(-1, group)).reshape(padded.shape)[:, : weights.shape[1]]


def _scales(weights: Weights, most: int) -> Weights:
    scales = np.abs(weights).max(axis=1, keepdims=True) / np.float32(most)
    return np.where(scales == 0, np.float32(1), scales)


def _integers(most: int, weights: Weights) -> Weights:
    return np.rint(weights / (scales := _scales(weights, most))) * scales


def _fp8(weights: Weights) -> Weights:
    """E4M3, with a scale for each row."""
    return (weights / (scales := _scales(weights, FP8_MAX))).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales


def _mxfp4(groups: Weights) -> Weights:
    codes, scales = quantize_mxfp4_numpy(groups)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(groups.shape)
    values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return np.ldexp(values, scales.astype(np.int32) - 127)
