"""Rounding a matrix in `native/`, to the bits of `simulated.py` and `quantize.py`."""

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.kernels.cpu.products import format_of, grid_numbers, operands_of
from kimi_k3.kernels.formats import Matrix
from kimi_k3.kernels.library import floats, kernel
from kimi_k3.kernels.quantize import Rounding
from kimi_k3.kernels.simulated import Grid


def simulate(matrix: Matrix, grid: Grid) -> Float[Array, "rows columns"]:
    operands, described = operands_of([matrix])
    call = kernel("simulate", matrix.kernels.name, floats(*matrix.shape))
    return call(*operands, matrices=described, grid=grid_numbers(grid))


def quantize(matrix: Matrix, rounding: Rounding) -> Matrix:
    operands, described = operands_of([matrix])
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in rounding.layouts(*matrix.shape)]
    call = kernel("quantize", matrix.kernels.name, results)
    return rounding.matrix(*call(*operands, matrices=described, format=np.int64(format_of(rounding.matrix(*results)))))
