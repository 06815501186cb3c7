"""The products on NVIDIA's tensor cores.

Decoding is bound by memory, so its products read the packed bytes. A prompt's are bound by arithmetic, so its weights
are first widened to bf16. Both go to our own kernel, since cuBLAS chooses its sums by the number of rows.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda import terms, tiled_product
from kimi_k3.kernels.cuda.tiled_product import Tiling
from kimi_k3.kernels.cuda.tiles import Schedule, count_up, is_hopper
from kimi_k3.kernels.formats import Dense, Int8, Matrix, in_arrays, unscaled
from kimi_k3.kernels.kernel_set import Kernels

# The first two fit the 99 kB of shared memory that the smallest GPUs give a program.
DECODING = Tiling(8, 64, 256, Schedule(4, 3))
PROMPT = {"bfloat16": Tiling(128, 128, 64, Schedule(4, 3)), "float32": Tiling(128, 128, 32, Schedule(8, 3))}
LARGE = Tiling(256, 128, 64, Schedule(8, 3))  # for one matrix in bf16 on Hopper, with the same bits
LEAST_PROGRAMS = 384  # for one matrix in decoding, or too few reads would be under way


def multiply_packed(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """For decoding."""
    return [multiply_tiles(x, _alone(in_arrays(matrix)), None) for matrix in matrices]


def multiply_widened(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """For a prompt."""
    return [multiply_tiles(x, _alone(_widened(matrix)), None) for matrix in matrices]


def _reads_packed(kernels: Kernels) -> bool:
    return kernels.multiply is multiply_packed


def _alone(matrix: Matrix) -> Matrix:
    return jax.tree.map(lambda part: part[None], matrix)


def multiply_transposed(x: Float[Array, "tokens rows"], matrix: Matrix) -> Float[Array, "tokens columns"]:
    return multiply_tiles_transposed(x, _alone(_widened(matrix)), None)


def multiply_tiles_transposed(
    x: Float[Array, "tokens rows"], widened: Matrix, owners: Int[Array, "tiles"] | None
) -> Float[Array, "tokens columns"]:
    """The gradient of `multiply_tiles` for a prompt, in float32."""
    if isinstance(widened, Int8):
        scales: Any = widened.scales
        x = x * (scales if owners is None else jnp.repeat(scales[owners], len(x) // len(owners), axis=0))
        widened = Dense(widened.codes)
    each = terms.split(x)
    return tiled_product.multiply(each, widened, len(each), owners, PROMPT[x.dtype.name], transposed=True)[0][0]


def multiply_by_head(
    x: Float[Array, "tokens heads inputs"], matrix: Matrix, part: range, transposed: bool
) -> Float[Array, "tokens heads outputs"]:
    """Each head's rows are a matrix of a stack."""
    tokens, heads, _ = x.shape
    weights, scales = (
        whole.reshape(heads, -1, *whole.shape[1:])[:, part.start : part.stop] for whole in unscaled(matrix)
    )
    x = x * scales if transposed else x
    size = tile_rows(matrix.kernels, x.dtype)
    rows = jnp.pad(x, ((0, -tokens % size), (0, 0), (0, 0))).swapaxes(0, 1)
    owners = jnp.repeat(count_up(heads), pl.cdiv(tokens, size))
    stacked = Dense(weights.swapaxes(1, 2) if transposed else weights, matrix.kernels)
    found = multiply_tiles(rows.reshape(-1, x.shape[-1]), stacked, owners).reshape(heads, rows.shape[1], -1)
    return found.swapaxes(0, 1)[:tokens] * (1 if transposed else scales)


def stack(matrices: list[Matrix]) -> Matrix:
    """Along a new first axis, in the form that their kernels multiply."""
    each = [in_arrays(matrix) if _reads_packed(matrix.kernels) else _widened(matrix) for matrix in matrices]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *each)


def tile_rows(kernels: Kernels, dtype: Any) -> int:
    return DECODING.rows // terms.count(dtype) if _reads_packed(kernels) else PROMPT[jnp.dtype(dtype).name].rows


def multiply_tiles(
    x: Float[Array, "tokens columns"], stacked: Matrix, owners: Int[Array, "tiles"] | None
) -> Float[Array, "tokens rows"]:
    """Each `tile_rows` of x times their owner in the stack. Where that is negative, the result is undefined.

    Without `owners`, all rows meet the first matrix.
    """
    count, tiles = terms.count(x.dtype), 1 if owners is None else len(owners)
    if not _reads_packed(stacked.kernels):
        is_large = owners is None and x.dtype == jnp.bfloat16 and len(x) >= LARGE.rows and is_hopper()
        tiling = LARGE if is_large else PROMPT[x.dtype.name]
        return tiled_product.multiply(terms.split(x), stacked, count, owners, tiling, lambda s: [s.astype(x.dtype)])[0][
            0
        ]
    # A tile has room to spare, so each term is a row of its own, and the weights are decoded once for all.
    rows = jnp.stack(terms.split(x), axis=1).reshape(tiles, -1, x.shape[1])
    padded = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % DECODING.rows), (0, 0))).reshape(-1, x.shape[1])
    most = pl.cdiv(LEAST_PROGRAMS, pl.cdiv(stacked.shape[1], DECODING.outputs)) if owners is None else 1
    [parts] = tiled_product.multiply([padded], stacked, count, owners, DECODING._replace(parts=most))
    by_term = sum(parts[1:], parts[0]).reshape(tiles, -1, parts.shape[-1])[:, : rows.shape[1]]
    sums = _smallest_first(list(by_term.reshape(len(x), count, -1).swapaxes(0, 1)))
    return jax.lax.optimization_barrier(sums.astype(x.dtype))


def _widened(matrix: Matrix) -> Matrix:
    weights, scales = unscaled(matrix)
    return replace(matrix, codes=weights, scales=scales) if isinstance(matrix, Int8) else Dense(weights, matrix.kernels)


def _smallest_first(by_term: list[Array]) -> Array:
    return sum(by_term[-2::-1], by_term[-1])
