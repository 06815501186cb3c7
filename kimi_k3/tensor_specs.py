"""The name and shape that a weight has in a checkpoint."""

from dataclasses import dataclass
from typing import Any, Literal

# Of the four kinds of matrix, only a projection is ever rounded.
Role = Literal["projection", "router", "indexer", "expert", "embedding", "gain", "log_rate", "patches", "other"]


@dataclass(frozen=True, slots=True)
class Spec:
    name: str
    shape: tuple[int, ...]
    role: Role
    float32: bool = False  # in the release; either type is read

    @property
    def is_matrix(self) -> bool:
        return self.role in ("projection", "router", "indexer", "expert")


@dataclass(frozen=True)
class Scope:
    """Makes the specs under one name. They are typed Any because they stand in for arrays and matrices."""

    prefix: str

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(f"{self.prefix}{name}.")

    def matrix(self, name: str, rows: int, columns: int, role: Role = "projection") -> Any:
        return Spec(f"{self.prefix}{name}.weight", (rows, columns), role)

    def gain(self, name: str, size: int, float32: bool = False) -> Any:
        return Spec(f"{self.prefix}{name}.weight", (size,), "gain", float32)

    def bias(self, name: str, size: int) -> Any:
        return Spec(f"{self.prefix}{name}.bias", (size,), "other")

    def float32(self, name: str, *shape: int, role: Role = "other") -> Any:
        return Spec(self.prefix + name, shape, role, float32=True)
