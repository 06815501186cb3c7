"""What the host's cores multiply of each decoded token, beside a GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kimi_k3.kernels import PLAIN, Kernels

SPLITS = ("route", "number")
PARTS = 1024  # a share by number is rounded to so many


@dataclass(frozen=True)
class CPUShare:
    """By route it has the end of each token's route, and by number the same experts for every token."""

    experts: float = 0.0  # the share of the routed experts
    shared: bool = False  # whether the shared experts too
    kernels: Kernels = PLAIN
    split: str = SPLITS[0]

    def __bool__(self) -> bool:
        return bool(self.experts or self.shared)

    def __str__(self) -> str:
        return f"{self.weights}, by {self.kernels.name}" if self else ""

    @property
    def weights(self) -> str:
        """In words."""
        routed = f"{self.experts:g} of the routed experts" + " by their numbers" * self.is_by_number
        return " and ".join([routed] * bool(self.experts) + ["the shared experts"] * self.shared)

    @property
    def is_by_number(self) -> bool:
        return self.split == "number"

    def takes(self, ids: Any) -> Any:
        """Which choices of routes [tokens, k] are the CPU's. They may be NumPy's or JAX's.

        By number, its experts are spread evenly. So both engines have work as the experts come in ascending order.
        """
        if self.is_by_number:
            parts = round(self.experts * PARTS)
            return ids * parts % PARTS < parts
        k = ids.shape[1]
        return np.broadcast_to(np.arange(k) >= k - round(self.experts * k), ids.shape)


NO_SHARE = CPUShare()
