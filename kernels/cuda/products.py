"""The products on NVIDIA's tensor cores.

Decoding is bound by memory, so its products read the packed bytes. A prompt's are bound by arithmetic, so its weights
are first widened to bf16; one matrix then goes to cuBLAS, and a stack of experts to our own kernel.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kimi_k3.kernels import plain
from kimi_k3.kernels.cuda import terms, tiled_product
from kimi_k3.kernels.cuda.tiled_product import Tiling
from kimi_k3.kernels.cuda.tiles import Schedule
from kimi_k3.kernels.formats import Dense, Int8, Matrix, in_arrays, unscaled
from kimi_k3.kernels.kernel_set import Kernels

# All fit the 99 kB of shared memory that the smallest GPUs give a program.
DECODING = Tiling(8, 64, 256, Schedule(4, 3))
PROMPT = {"bfloat16": Tiling(128, 128, 64, Schedule(4, 3)), "float32": Tiling(128, 128, 32, Schedule(4, 3))}
LEAST_PROGRAMS = 384  # for one matrix in decoding, or too few reads would be under way


def multiply_packed(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """For decoding."""
    return [multiply_tiles(x, jax.tree.map(lambda part: part[None], in_arrays(matrix)), None) for matrix in matrices]


def multiply_widened(x: Float[Array, "tokens columns"], matrices: list[Matrix]) -> list[Float[Array, "tokens rows"]]:
    """For a prompt."""
    return [_multiply_widened(x, matrix) for matrix in matrices]


def _reads_packed(kernels: Kernels) -> bool:
    return kernels.multiply is multiply_packed


def _multiply_widened(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    weights, scales = unscaled(matrix)
    if weights.dtype != jnp.bfloat16:
        return plain.multiply(x, matrix)
    return _scaled(_product(x, weights), scales) if isinstance(matrix, Int8) else _product(x, weights)


def multiply_transposed(x: Float[Array, "tokens rows"], matrix: Matrix) -> Float[Array, "tokens columns"]:
    weights, scales = unscaled(matrix)
    if weights.dtype != jnp.bfloat16:
        return jnp.dot(x.astype(jnp.float32), weights, precision="highest")
    return _product(x * scales if isinstance(matrix, Int8) else x, weights.T)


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
        dtype = jnp.float32 if isinstance(stacked, Int8) else x.dtype
        [[sums]] = tiled_product.multiply(
            terms.split(x), stacked, count, owners, PROMPT[x.dtype.name], lambda s: [s.astype(dtype)]
        )
    else:  # a tile has room to spare, so each term is a row of its own, and the weights are decoded once for all
        rows = jnp.stack(terms.split(x), axis=1).reshape(tiles, -1, x.shape[1])
        padded = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % DECODING.rows), (0, 0))).reshape(-1, x.shape[1])
        most = pl.cdiv(LEAST_PROGRAMS, pl.cdiv(stacked.shape[1], DECODING.outputs)) if owners is None else 1
        [parts] = tiled_product.multiply([padded], stacked, count, owners, DECODING._replace(parts=most))
        by_term = sum(parts[1:], parts[0]).reshape(tiles, -1, parts.shape[-1])[:, : rows.shape[1]]
        sums = _smallest_first(list(by_term.reshape(len(x), count, -1).swapaxes(0, 1)))
    if not isinstance(stacked, Int8):
        return jax.lax.optimization_barrier(sums.astype(x.dtype))
    scales: Any = stacked.scales
    return _scaled(sums, scales if owners is None else jnp.repeat(scales[owners], len(x) // tiles, axis=0)).astype(
        x.dtype
    )


def _widened(matrix: Matrix) -> Matrix:
    weights, scales = unscaled(matrix)
    return replace(matrix, codes=weights, scales=scales) if isinstance(matrix, Int8) else Dense(weights, matrix.kernels)


def _scaled(sums: Array, scales: Array) -> Array:
    """Without the barrier, the scaling would be fused into a later addition, unless an edit came between."""
    return jax.lax.optimization_barrier(sums * scales)


def _product(x: Float[Array, "tokens columns"], weights: Float[Array, "rows columns"]) -> Float[Array, "tokens rows"]:
    each = terms.split(x)
    products = jnp.einsum("tc,rc->tr", jnp.concatenate(each), weights, preferred_element_type=jnp.float32)
    return _smallest_first(jnp.split(products, len(each)))


def _smallest_first(by_term: list[Array]) -> Array:
    return sum(by_term[-2::-1], by_term[-1])
