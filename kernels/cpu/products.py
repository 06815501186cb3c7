"""The products of `native/`. Each multiplies straight from the packed bytes, and adds in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from kimi_k3.kernels.formats import Dense, Int8, Matrix, Stored, Window
from kimi_k3.kernels.library import floats, kernel
from kimi_k3.kernels.simulated import Grid

F32, BF16, INT8, MXFP4 = range(4)  # as in native/kernels.h


def multiply(x: Float[Array, "tokens columns"], matrices: Sequence[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """One call for matrices that share an input. Rows of zeros cost nothing."""
    operands, described = operands_of(matrices)
    call = kernel("multiply", matrices[0].kernels.name, [floats(len(x), matrix.shape[0]) for matrix in matrices])
    return call(x.astype(jnp.float32), *operands, matrices=described, rounded=np.bool_(x.dtype == jnp.bfloat16))


def multiply_transposed(x: Float[Array, "tokens rows"], matrix: Matrix) -> Float[Array, "tokens columns"]:
    operands, described = operands_of([matrix])
    call = kernel("multiply_transposed", matrix.kernels.name, floats(len(x), matrix.shape[1]))
    return call(x.astype(jnp.float32), *operands, matrices=described, rounded=np.bool_(x.dtype == jnp.bfloat16))


def multiply_by_head(
    x: Float[Array, "tokens heads inputs"], matrix: Matrix, part: range, transposed: bool
) -> Float[Array, "tokens heads outputs"]:
    operands, described = operands_of([matrix])
    call = kernel(
        "multiply_by_head", matrix.kernels.name, floats(*x.shape[:2], matrix.shape[1] if transposed else len(part))
    )
    rows = {"first": np.int64(part.start), "count": np.int64(len(part))}
    return call(x.astype(jnp.float32), *operands, matrices=described, transposed=np.bool_(transposed), **rows)


class Choices(NamedTuple):
    """Tokens' choices of experts, sorted by expert."""

    sources: Any  # the row of the input
    targets: Any  # the row of the totals that the weighted output is added to
    weights: Any


class ExpertGroup(NamedTuple):
    """Gated MLPs of one layout, each in a buffer of its own."""

    layout: tuple[Matrix, Matrix, Matrix]  # gate, up and down; in the place of an offset, a column of `offsets`
    buffers: list[UInt8[Array, "bytes"]]
    offsets: Int[Array, "experts tensors"]
    spans: Int[Array, "experts 2"]  # each one's first choice, and its number of them


def apply_experts(
    totals: Float[Array, "targets width"],
    norms: Float[Array, "choices"],
    x: Float[Array, "sources width"],
    choices: Choices,
    experts: ExpertGroup,
    caps: tuple[float | None, float | None],
    rounded: bool,
    grid: Grid | None = None,
) -> tuple[Float[Array, "targets width"], Float[Array, "choices"]]:
    """Add each expert's weighted outputs to the totals, in the experts' order, and note the norm of each.

    With `rounded`, x holds bf16 values, and each product's output and the activation are rounded to bf16.
    With a `grid`, the weights are rounded to it, a band at a time, and multiplied in float32.
    """
    columns = [_place(stored)[1] for matrix in experts.layout for stored in parts_of(matrix)]
    described = [
        (format_of(m), *m.shape, number, number) for number in range(len(experts.buffers)) for m in experts.layout
    ]
    call = kernel(
        "apply_experts", experts.layout[0].kernels.name, (floats(*totals.shape), floats(*norms.shape)), in_place=2
    )
    tables = *choices, experts.spans, experts.offsets[:, np.array(columns)]
    options = {"gate_cap": np.float32(caps[0] or 0), "up_cap": np.float32(caps[1] or 0), "rounded": np.bool_(rounded)}
    numbers = {"matrices": _numbers(described), "grid": grid_numbers(grid)}
    return call(totals, norms, x.astype(jnp.float32), *tables, *experts.buffers, **numbers, **options)


def operands_of(matrices: Sequence[Matrix]) -> tuple[list[Array], Any]:
    """The offsets and then the buffers; and the numbers that describe each matrix to native/ffi.cc."""
    buffers, offsets = zip(*(_place(stored) for matrix in matrices for stored in parts_of(matrix)), strict=True)
    described = [(format_of(matrix), *matrix.shape, 2 * n, 2 * n + 1) for n, matrix in enumerate(matrices)]
    return [jnp.stack(offsets), *buffers], _numbers(described)


def grid_numbers(grid: Grid | None) -> Any:
    return np.array(grid or (0, 0, 0), np.int64)


def _numbers(described: list[Any]) -> Any:
    return np.array(described, np.int64).ravel()


def format_of(matrix: Matrix) -> int:
    if isinstance(matrix, Dense):
        return {"float32": F32, "bfloat16": BF16}[matrix.values.dtype.name]
    return INT8 if isinstance(matrix, Int8) else MXFP4


def parts_of(matrix: Matrix) -> tuple[Stored, Stored]:
    return (matrix.values, matrix.values) if isinstance(matrix, Dense) else (matrix.codes, matrix.scales)


def _place(stored: Stored) -> tuple[Array, Any]:
    return (stored.buffer, stored.offset) if isinstance(stored, Window) else (stored, np.int32(0))
