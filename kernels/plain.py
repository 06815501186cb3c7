"""The product in plain JAX: the reference, and the path that runs on any back end."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimi_k3.kernels.formats import Index, Matrix

BAND_WEIGHTS = 1 << 21


def multiply(x: Float[Array, "tokens columns"], matrix: Matrix) -> Float[Array, "tokens rows"]:
    """Multiply at the precision of `x`, and accumulate in float32 or wider."""
    rows, columns = matrix.shape

    def band(start: Index, count: int) -> Float[Array, "tokens count"]:
        weights = matrix.rows(start, count).astype(x.dtype)
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return jnp.einsum("tc,rc->tr", x, weights, precision="highest", preferred_element_type=wide)

    def whole() -> Float[Array, "tokens rows"]:
        return band(0, rows)

    def in_bands() -> Float[Array, "tokens rows"]:
        count = max(n for n in range(1, max(1, BAND_WEIGHTS // columns) + 1) if rows % n == 0)
        bands = jax.lax.map(lambda start: band(start, count), jnp.arange(0, rows, count, dtype=jnp.int32))
        return bands.swapaxes(0, 1).reshape(-1, rows)

    if rows * columns <= BAND_WEIGHTS:
        return whole()
    # XLA's CPU back end writes the decoded matrix out before it multiplies; bands keep that small.
    return jax.lax.platform_dependent(cpu=in_bands, default=whole)
