"""What the host's cores multiply of each decoded token, beside a GPU."""

from dataclasses import dataclass

from kimi_k3.kernels import PLAIN, Kernels


@dataclass(frozen=True)
class CPUShare:
    experts: float = 0.0  # the share of its routed experts: the last of its route
    shared: bool = False  # whether the shared experts too
    kernels: Kernels = PLAIN

    def __bool__(self) -> bool:
        return bool(self.experts or self.shared)

    def __str__(self) -> str:
        parts = [f"{self.experts:g} of the routed experts"] * bool(self.experts) + ["the shared experts"] * self.shared
        return f"{' and '.join(parts)}, by {self.kernels.name}" if self else ""

    def first_of(self, k: int) -> int:
        """The first of a route's k places that is the CPU's."""
        return k - round(self.experts * k)


NO_SHARE = CPUShare()
