"""The product on NVIDIA's tensor cores, which multiply bf16 many times faster than the GPU does float32.

BF16, int8 and MXFP4 weights are all exact in bf16, and a float32 is the exact sum of three bf16. So three
products with float32 sums give float32's accuracy, with no TF32.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimi_k3.kernels import plain
from kimi_k3.kernels.formats import Dense, Int8, Matrix, dequantize, take_rows

CUDA = "cuda"


def multiply(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    if isinstance(matrix, Dense) and matrix.values.dtype != jnp.bfloat16:
        return plain.multiply(x, matrix)
    if isinstance(matrix, Int8):
        codes, scales = (take_rows(part, 0, matrix.shape[0]) for part in (matrix.codes, matrix.scales))
        # Or the scaling would be fused into a later addition, unless an edit came between, and round differently.
        return jax.lax.optimization_barrier(_product(x, codes) * scales)
    return _product(x, dequantize(matrix))


def multiply_transposed(x: Float[Array, "tokens rows"], matrix: Matrix) -> Float[Array, "tokens columns"]:
    if isinstance(matrix, Dense) and matrix.values.dtype != jnp.bfloat16:
        return jnp.dot(x.astype(jnp.float32), dequantize(matrix), precision="highest")
    if isinstance(matrix, Int8):
        codes, scales = (take_rows(part, 0, matrix.shape[0]) for part in (matrix.codes, matrix.scales))
        return _product(x * scales, codes.T)
    return _product(x, dequantize(matrix).T)


def _product(x: Float[Array, "tokens columns"], weights: Array) -> Float[Array, "tokens rows"]:
    if len(x) == 1:  # bound by memory: this fuses with the decoding, and reads only the packed bytes
        return jnp.sum(x.astype(jnp.float32) * weights.astype(jnp.float32), axis=-1)[None]
    terms = [x] if x.dtype == jnp.bfloat16 else split(x)
    products = jnp.einsum(
        "tc,rc->tr", jnp.concatenate(terms), weights.astype(jnp.bfloat16), preferred_element_type=jnp.float32
    )
    smallest, *others = jnp.split(products, len(terms))[::-1]
    return sum(others, smallest)


def split(x: Float[Array, "..."]) -> list[Float[Array, "..."]]:
    """Three bf16 that add up to `x`, the largest first. XLA would drop a cast there and back as needless."""
    terms = []
    for _ in range(3):
        terms.append(jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in terms]
