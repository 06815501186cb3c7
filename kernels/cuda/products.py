"""The products on NVIDIA's tensor cores.

Decoding is bound by memory, so its products read the packed bytes. A prompt's are bound by arithmetic, so its weights
are first widened to 16 bits. Both go to our own kernel, since cuBLAS chooses its sums by the number of rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.cuda import terms, tiled_product
from kimi_k3.kernels.cuda.rounding import rounded
from kimi_k3.kernels.cuda.tiled_product import Tiling
from kimi_k3.kernels.cuda.tiles import Schedule, count_up, is_hopper
from kimi_k3.kernels.cuda.widening import Widened, pair, widen, widen_mxfp4
from kimi_k3.kernels.formats import MXFP4, Dense, Matrix, in_arrays, unscaled
from kimi_k3.kernels.kernel_set import Kernels
from kimi_k3.kernels.simulated import Grid

# All but the last fit the 99 kB of shared memory that the smallest GPUs give a program.
DECODING = Tiling(8, 64, 256, Schedule(4, 3))
PROMPT = Tiling(128, 128, 64, Schedule(4, 3))
PAIRED = Tiling(256, 64, 32, Schedule(4, 3))  # as many tokens, in two halves each
LARGE = Tiling(256, 128, 64, Schedule(8, 3))  # for Hopper. In bf16 it gives the bits of PROMPT
LEAST_PROGRAMS = 384  # for one matrix in decoding, or too few reads would be under way

Stack = Matrix | Widened


def multiply_packed(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """For decoding."""
    return [_multiply_packed(x, _alone(in_arrays(matrix)), None) for matrix in matrices]


def multiply_widened(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """For a prompt."""
    return [_multiply_widened(x, _alone(widen(matrix, x.dtype)), None, x.dtype) for matrix in matrices]


def multiply_transposed(x: Float[Array, "tokens rows"], matrix: Matrix) -> Float[Array, "tokens columns"]:
    return multiply_tiles_transposed(x, _alone(widen(matrix, x.dtype)), None)


def multiply_by_head(
    x: Float[Array, "tokens heads inputs"], matrix: Matrix, part: range, transposed: bool
) -> Float[Array, "tokens heads outputs"]:
    """Each head's rows are a matrix of a stack."""
    tokens, heads, _ = x.shape
    weights, scales = (
        whole.reshape(heads, -1, *whole.shape[1:])[:, part.start : part.stop] for whole in unscaled(matrix)
    )
    x = (x * scales).astype(x.dtype) if transposed else x
    size = tile_rows(matrix.kernels, x.dtype)
    rows = jnp.pad(x, ((0, -tokens % size), (0, 0), (0, 0))).swapaxes(0, 1)
    owners = jnp.repeat(count_up(heads), pl.cdiv(tokens, size))
    weights = weights.swapaxes(1, 2) if transposed else weights
    stacked = _in_parts(_as_multiplied(Dense(weights.reshape(-1, x.shape[-1]), matrix.kernels), x.dtype), heads)
    found = multiply_tiles(rows.reshape(-1, x.shape[-1]), stacked, owners).reshape(heads, rows.shape[1], -1)
    return found.swapaxes(0, 1)[:tokens] * (1 if transposed else scales)


def stack(matrices: list[Matrix], dtype: Any, grid: Grid | None = None) -> Stack:
    """Along a new first axis, in the form that their kernels multiply by rows of that type; and rounded to any grid."""
    dtype = jnp.dtype(dtype)
    is_packed = _reads_packed(matrices[0].kernels)
    whole: Any
    if isinstance(matrices[0], MXFP4) and not (grid or is_packed):
        whole = widen_mxfp4(matrices, dtype)
    else:
        whole = jax.tree.map(_end_to_end, *map(in_arrays, matrices))
        whole = rounded(whole, grid, dtype) if grid else whole
        whole = whole if is_packed else widen(whole, dtype)
    return _in_parts(whole, len(matrices))


def _as_multiplied(matrix: Matrix, dtype: Any) -> Stack:
    return matrix if _reads_packed(matrix.kernels) else widen(matrix, dtype)


def _in_parts(whole: Stack, count: int) -> Stack:
    """A matrix as a stack of equal runs of its rows."""
    return jax.tree.map(lambda part: part.reshape(count, -1, *part.shape[1:]), whole)


def _end_to_end(*parts: Array) -> Array:
    """Bytes are moved four at a time. The barrier keeps XLA from fusing the choice of a part into what follows."""
    first = parts[0]
    if first.dtype.itemsize > 1 or first.size % 4:
        return jax.lax.optimization_barrier(jnp.concatenate(parts))
    words = jnp.concatenate([jax.lax.bitcast_convert_type(part.reshape(-1, 4), jnp.uint32) for part in parts])
    return jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(words), first.dtype).reshape(-1, *first.shape[1:])


def tile_rows(kernels: Kernels, dtype: Any) -> int:
    return DECODING.rows // terms.count(dtype) if _reads_packed(kernels) else PROMPT.rows


def multiply_tiles(
    x: Float[Array, "tokens columns"], stacked: Stack, owners: Int[Array, "tiles"] | None
) -> Float[Array, "tokens rows"]:
    """Each `tile_rows` of x times their owner in the stack. Where that is negative, the result is undefined.

    Without `owners`, all rows meet the first matrix.
    """
    if isinstance(stacked, Widened):
        return _multiply_widened(x, stacked, owners, x.dtype)
    return _multiply_packed(x, stacked, owners)


def multiply_tiles_transposed(
    x: Float[Array, "tokens rows"], stacked: Widened, owners: Int[Array, "tiles"] | None
) -> Float[Array, "tokens columns"]:
    """The gradient of `multiply_tiles` for a prompt, in float32."""
    if (scales := stacked.scales) is not None:
        x = (x * (scales if owners is None else jnp.repeat(scales[owners], len(x) // len(owners), axis=0))).astype(
            x.dtype
        )
    return _multiply_widened(x, stacked._replace(scales=None), owners, jnp.float32, transposed=True)


def _multiply_widened(x: Array, stacked: Widened, owners: Array | None, dtype: Any, transposed: bool = False) -> Array:
    if x.dtype == jnp.bfloat16:
        tiling = LARGE if owners is None and len(x) >= LARGE.rows and is_hopper() else PROMPT
    else:
        tiling = LARGE if is_hopper() else PAIRED
    rows = [x] if x.dtype == jnp.bfloat16 else pair(x)
    [[sums]] = tiled_product.multiply(rows, stacked, 1, owners, tiling, lambda sums: [sums.astype(dtype)], transposed)
    return sums


def _multiply_packed(x: Array, stacked: Matrix, owners: Array | None) -> Array:
    """A tile has room to spare, so each term is a row of its own, and the weights are decoded once for all."""
    count, tiles = terms.count(x.dtype), 1 if owners is None else len(owners)
    rows = jnp.stack(terms.split(x), axis=1).reshape(tiles, -1, x.shape[1])
    padded = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % DECODING.rows), (0, 0))).reshape(-1, x.shape[1])
    most = pl.cdiv(LEAST_PROGRAMS, pl.cdiv(stacked.shape[1], DECODING.outputs)) if owners is None else 1
    [parts] = tiled_product.multiply([padded], stacked, count, owners, DECODING._replace(parts=most))
    by_term = sum(parts[1:], parts[0]).reshape(tiles, -1, parts.shape[-1])[:, : rows.shape[1]]
    smallest, *larger = list(by_term.reshape(len(x), count, -1).swapaxes(0, 1))[::-1]
    return jax.lax.optimization_barrier(sum(larger, smallest).astype(x.dtype))


def _reads_packed(kernels: Kernels) -> bool:
    return kernels.multiply is multiply_packed


def _alone(matrix: Any) -> Any:
    return jax.tree.map(lambda part: part[None], matrix)
