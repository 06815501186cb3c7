"""Rounding weights into the packed formats."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.kernels.formats import GROUP, MXFP4

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between MXFP4's eight magnitudes


def quantize_int8(weights: NDArray[np.floating]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Symmetric codes and scales for each row: `scale = max|w| / 127`, codes rounded half to even.

    This is NumPy because XLA turns a division into a product with the reciprocal, which moves the many
    BF16 weights that lie exactly between two codes. A non-finite weight gives a non-finite scale.
    """
    values = weights.astype(np.float32)
    scales = np.maximum(values.max(axis=1), -values.min(axis=1)) / np.float32(127)
    scales[scales == 0] = 1
    with np.errstate(invalid="ignore"):
        values /= scales[:, None]
        return np.rint(values, out=values).clip(-127, 127, out=values).astype(np.int8), scales


def quantize_mxfp4(weights: Float[Array, "rows columns"]) -> MXFP4:
    """The nearest codes, under the scale that makes a group's largest magnitude 4 or 6, as in the release."""
    groups = weights.reshape(len(weights), -1, GROUP)
    _, exponent = jnp.frexp(jnp.maximum(jnp.abs(groups).max(axis=-1), 1e-30) / 7)
    magnitudes = jnp.abs(groups) * jnp.ldexp(1.0, -exponent)[..., None]
    codes = sum((magnitudes > midpoint for midpoint in MIDPOINTS), 8 * (groups < 0)).reshape(len(weights), -1, 2)
    return MXFP4((codes[..., 0] | codes[..., 1] << 4).astype(jnp.uint8), (exponent + 127).astype(jnp.uint8))
