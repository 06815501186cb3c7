"""The choices that change a result."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from kimi_k3.errors import K3Error

NUMERICS: dict[str, np.dtype[Any]] = {"exact": np.dtype(np.float32), "approx": np.dtype(ml_dtypes.bfloat16)}
BACKBONES = ("original", "int8")


@dataclass(frozen=True)
class Variant:
    """How a result was computed."""

    numerics: str
    backbone: str
    top_k: int
    kernels: str
    device: str
    as_released: bool  # exact numerics, the original backbone and the config's k

    def __str__(self) -> str:
        name = f"{self.numerics}, {self.backbone} backbone, top-{self.top_k}, {self.kernels} kernels on {self.device}"
        return name if self.as_released else f"{name} (differs from the released model)"


def require_choice(name: str, value: str, choices: Any) -> None:
    if value not in choices:
        raise K3Error(f"{name} must be {' or '.join(choices)}, not {value!r}.")
