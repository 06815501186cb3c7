"""Rounding weights into the packed formats."""

import numpy as np
from numpy.typing import NDArray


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
