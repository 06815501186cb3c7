"""Float32's accuracy from the tensor cores, which multiply 16-bit floats many times faster than the GPU does float32.

A float32 is the exact sum of three bf16, its terms. BF16, int8 and MXFP4 weights are exact in one. No TF32 is used.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Terms = Sequence[Array]  # the largest first
HALF_PEAK = 14  # what is split into float16 is first scaled to less than 2 to this power


def count(dtype: Any) -> int:
    return 1 if jnp.dtype(dtype) == jnp.bfloat16 else 3


def split(x: Float[Array, "..."]) -> list[Array]:
    """Rounded by their bits, since XLA would drop a cast there and back as needless."""
    terms = []
    for _ in range(count(x.dtype) - 1):
        bits = jax.lax.bitcast_convert_type(x, jnp.uint32) + jnp.uint32(0x8000) & jnp.uint32(0xFFFF0000)
        terms.append(jax.lax.bitcast_convert_type(bits, jnp.float32))
        x -= terms[-1]
    return [term.astype(jnp.bfloat16) for term in (*terms, x)]


def split_halves(x: Float[Array, "..."]) -> list[Array]:
    """Two float16 that hold 23 of a float32's 24 bits, if it is scaled to lie well inside float16's range."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32) + jnp.uint32(0x1000) & jnp.uint32(0xFFFFE000)
    first = jax.lax.bitcast_convert_type(bits, jnp.float32)
    return [first.astype(jnp.float16), (x - first).astype(jnp.float16)]


def rounded(x: Float[Array, "..."]) -> list[Array]:
    """The one term that `approx` has."""
    return [x.astype(jnp.bfloat16)]


def fitting(bound: Float[Array, "..."]) -> Float[Array, "..."]:
    """A factor for `split_halves`. The product of two is still a float32."""
    return two_to(fitting_power(bound, 60))


def fitting_power(bound: Float[Array, "..."], most: int) -> Int[Array, "..."]:
    """The power of two that brings `bound` to just under 2^HALF_PEAK, or else `most` or its negative."""
    return jnp.clip(HALF_PEAK - jnp.frexp(bound)[1], -most, most).astype(jnp.int32)


def two_to(power: Int[Array, "..."]) -> Float[Array, "..."]:
    return jax.lax.bitcast_convert_type(127 + power << 23, jnp.float32)


def dot(left: Terms, right: Terms, axes: tuple[int, int], total: Array | None = None) -> Float[Array, "left right"]:
    """Add the product to `total`, the smallest pairs of terms first. Pairs too small for float32 are left out."""
    orders = reversed(range(max(len(left), len(right))))
    for i, j in ((i, order - i) for order in orders for i in range(order + 1)):
        if i < len(left) and j < len(right):
            dimensions = ((axes[0],), (axes[1],)), ((), ())
            product = jax.lax.dot_general(left[i], right[j], dimensions, preferred_element_type=jnp.float32)
            total = product if total is None else total + product
    assert total is not None
    return total
