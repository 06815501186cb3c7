"""Random values with the statistics of K3's weights, for benchmarks."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Kind = Literal["bf16", "int8", "row_scales", "codes", "group_scales", "ones_bf16", "ones_f32", "f32", "bias"]
DTYPES: dict[Kind, np.dtype[Any]] = {
    **dict.fromkeys(("bf16", "ones_bf16"), np.dtype(ml_dtypes.bfloat16)),
    **dict.fromkeys(("f32", "ones_f32", "bias", "row_scales"), np.dtype(np.float32)),
    **dict.fromkeys(("codes", "group_scales"), np.dtype(np.uint8)),
    "int8": np.dtype(np.int8),
}

SAMPLE = (1 << 22) + 1  # odd, so that repeats never fall on the same place of a row or a disk block
DEVIATION = 0.02
INT8_DEVIATION = 32  # a row's largest weight, code 127, lies about four deviations out
# Measured on 64 rows of a real expert, published by the kimi-k3-in-c project.
MAGNITUDE_SHARES = np.array([11.6, 22.1, 19.2, 15.3, 15.3, 10.5, 5.0, 1.0]) / 100
SCALE_SHARES = {120: 0.154, 121: 0.841, 122: 0.005}


def sample(kind: Kind) -> NDArray[Any]:
    """A few million values of one kind, to be repeated."""
    return _values(kind, np.random.default_rng(list(kind.encode()))).astype(DTYPES[kind])


def _values(kind: Kind, rng: np.random.Generator) -> NDArray[Any]:
    match kind:
        case "bf16":
            return DEVIATION * rng.standard_normal(SAMPLE, np.float32)
        case "f32":
            return 0.3 * rng.standard_normal(SAMPLE, np.float32)
        case "ones_bf16" | "ones_f32":
            return np.ones(SAMPLE, np.float32)
        case "bias":  # small, since a large random bias would send every token to the same few experts
            return 0.001 * rng.standard_normal(SAMPLE, np.float32)
        case "int8":
            return np.rint(INT8_DEVIATION * rng.standard_normal(SAMPLE, np.float32)).clip(-127, 127)
        case "row_scales":
            return rng.uniform(0.9, 1.1, SAMPLE) * DEVIATION / INT8_DEVIATION
        case "codes":
            low, high = rng.choice(np.arange(16, dtype=np.uint8), (2, SAMPLE), p=np.tile(MAGNITUDE_SHARES, 2) / 2)
            return low | high << 4
        case "group_scales":
            return rng.choice(list(SCALE_SHARES), SAMPLE, p=list(SCALE_SHARES.values()))
