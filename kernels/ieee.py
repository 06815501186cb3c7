"""Float32 quotients and products with NumPy's bits on every device, computed on integers.

XLA turns a division into a product with the reciprocal, a GPU's own division is approximate, and on a CPU XLA counts
subnormal numbers as zero. Many BF16 weights lie exactly between two codes, where a quotient's last bit decides.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

FRACTION_BITS = 23
LEADING_ONE = 1 << FRACTION_BITS
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000
LEAST_EXPONENT = -149  # of the least subnormal number
ZERO_EXPONENT = -1024  # so low that any quotient or product is zero
QUOTIENT_BITS = 25  # after the point: with one more for what is left over, enough to round by


def bits_of(x: Float[Array, "..."]) -> Int[Array, "..."]:
    return jax.lax.bitcast_convert_type(x, jnp.int32)


def float_of(bits: Int[Array, "..."]) -> Float[Array, "..."]:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def divide(x: Float[Array, "..."], divisor: Float[Array, "..."]) -> Float[Array, "..."]:
    """By a positive number. A divisor that is not finite gives NaN."""
    top, top_exponent = _split(x)
    bottom, bottom_exponent = _split(divisor)
    reciprocal = 1 / bottom.astype(jnp.float32)
    # The estimate is off by a few units at most. So the remainder fits in 32 bits, though its two terms wrap around.
    quotient = (top.astype(jnp.float32) * reciprocal * 2**QUOTIENT_BITS).astype(jnp.int32)
    remainder = (top << QUOTIENT_BITS) - quotient * bottom
    correction = jnp.rint(remainder.astype(jnp.float32) * reciprocal).astype(jnp.int32)
    significand = 2 * (quotient + correction) + jnp.sign(remainder - correction * bottom)
    result = _join(x, significand.astype(jnp.uint32), top_exponent - bottom_exponent - QUOTIENT_BITS - 1)
    return jnp.where(jnp.isfinite(divisor), result, jnp.nan)


def multiply(code: Float[Array, "..."], scale: Float[Array, "..."]) -> Float[Array, "..."]:
    """A number that is exact in bf16, times a positive and finite one."""
    short, short_exponent = _split(code)
    long, long_exponent = _split(scale)
    significand = (short >> 16).astype(jnp.uint32) * long.astype(jnp.uint32)
    return _join(code, significand, short_exponent + 16 + long_exponent)


def _split(x: Float[Array, "..."]) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
    """The magnitude as `significand * 2**exponent`, with a significand of 24 bits."""
    bits = bits_of(x) & MAGNITUDE
    is_subnormal = bits < LEADING_ONE
    normal = jnp.where(is_subnormal, bits_of(bits.astype(jnp.float32)), bits)
    exponent = (normal >> FRACTION_BITS) + LEAST_EXPONENT - 1
    exponent = jnp.where(is_subnormal, exponent + LEAST_EXPONENT, exponent)
    return normal & LEADING_ONE - 1 | LEADING_ONE, jnp.where(bits == 0, ZERO_EXPONENT, exponent)


def _join(x: Float[Array, "..."], significand: UInt32[Array, "..."], exponent: Int[Array, "..."]) -> Array:
    """The float nearest to `significand * 2**exponent`, with the sign of x; or x, if that is not finite.

    The significand has more than 24 bits.
    """
    rounded = bits_of(significand.astype(jnp.float32))
    field = (rounded >> FRACTION_BITS) + exponent
    normal = jnp.where(field < 255, rounded + (exponent << FRACTION_BITS), INFINITY)
    magnitude = jnp.where(field > 0, normal, _shift_to_nearest(significand, LEAST_EXPONENT - exponent))
    return jnp.where(jnp.isfinite(x), float_of(magnitude | bits_of(x) & ~MAGNITUDE), x)


def _shift_to_nearest(value: UInt32[Array, "..."], places: Int[Array, "..."]) -> Int[Array, "..."]:
    """Right by at least one place. Ties go to the even number."""
    below_half = jnp.clip(places - 1, 0, 31).astype(jnp.uint32)
    halves = value >> below_half
    is_inexact = halves << below_half != value
    nearest = (halves >> 1) + (halves & (is_inexact | halves >> 1) & 1)
    return jnp.where(places > 32, 0, nearest.astype(jnp.int32))
