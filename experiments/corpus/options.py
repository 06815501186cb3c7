"""The flags that say how a corpus is read, cut and drawn."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from kimi_k3.errors import K3Error

SEQ_LEN = 512
SCORES = ("assistant", "all")


@dataclass(frozen=True, kw_only=True)
class Options:
    seq_len: int = SEQ_LEN
    max_tokens: int | None = None
    column: str | None = None
    prompt_column: str | None = None
    score: str = SCORES[0]
    join: bool = False
    stride: int | None = None
    context: int = 0
    group_by: str | None = None
    ignore: str | Sequence[str] = ()

    def check(self, max_positions: int) -> None:
        if not 2 <= self.seq_len <= max_positions:
            raise K3Error(f"seq_len must be from 2 to {max_positions:,}, not {self.seq_len}.")
        if self.max_tokens is not None and self.max_tokens < 2:
            raise K3Error(f"max_tokens must be 2 or more, not {self.max_tokens}.")
        if self.score not in SCORES:
            raise K3Error(f"score must be {' or '.join(SCORES)}, not {self.score!r:.40}.")
        if self.stride is not None and not 1 <= self.stride <= self.seq_len:
            raise K3Error(f"stride must be from 1 to seq_len, which is {self.seq_len:,}, not {self.stride}.")
        if not 0 <= self.context < self.seq_len:
            raise K3Error(f"context must be from 0 to below seq_len, which is {self.seq_len:,}, not {self.context}.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "ignore", (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore))

    @property
    def reshapes_rows(self) -> bool:
        """Whether it pairs, joins, overlaps or groups them, which has no meaning without a corpus."""
        return bool(self.prompt_column or self.join or self.stride or self.context or self.group_by)

    @cached_property
    def columns(self) -> list[str]:
        """Those that `column` may name. A name may itself have a comma."""
        return [] if self.column is None else [key_of(name) for name in (self.column, *self.column.split(","))]

    @cached_property
    def ignored(self) -> frozenset[str]:
        return frozenset(key_of(name) for names in self.ignore for name in (names, *str(names).split(",")))

    def described(self) -> dict[str, Any]:
        return asdict(self) | {"ignore": sorted(self.ignored)}


def key_of(name: Any) -> str:
    """Columns and keys are known in any letter case."""
    return str(name).strip().lower()
