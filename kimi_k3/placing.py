"""Which tokens a ready edit acts on, and which row of another run's values each of them takes."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from kimi_k3.captures import Positions, check_positions
from kimi_k3.errors import K3Error
from kimi_k3.sites import Lengths

NO_END = 2**31 - 1


@dataclass(frozen=True)
class Placement:
    """A list of positions, or a slice of them. A negative one counts from the prompt's end."""

    chosen: tuple[int, ...] | slice

    @staticmethod
    def of(positions: Positions) -> "Placement":
        ends = check_positions(positions)
        if not ends:
            raise K3Error("The edit's `positions` are empty, so it would change nothing.")
        return Placement(positions if isinstance(positions, slice) else tuple(ends))

    @property
    def from_end(self) -> int:
        """How many of the prompt's last tokens it counts back over."""
        return -min([0, *check_positions(self.chosen)])

    @property
    def last(self) -> int:
        """The last position from 0 that must exist. A slice may run past the end."""
        return max([0, *([self.chosen.start or 0] if isinstance(self.chosen, slice) else self.chosen)])

    def is_reached(self, lengths: Lengths) -> bool:
        if isinstance(self.chosen, slice):
            return bool(self.count(lengths.prompt, lengths.total) if self.from_end else self.last < lengths.total)
        return self.from_end <= lengths.prompt and self.last < lengths.total

    def first(self, prompt: int) -> int:
        """No earlier token is acted on."""
        if isinstance(self.chosen, slice):
            return self._ends(prompt)[0]
        return max(0, min(position + prompt * (position < 0) for position in self.chosen))

    def count(self, prompt: Any, stop: Any) -> Any:
        """How many positions it has before `stop`. A list has all of its own."""
        if not isinstance(self.chosen, slice):
            return len(self.chosen)
        start, end, step = self._ends(prompt)
        return _at_least_0(-((start - stop + _at_least_0(stop - end)) // step))

    def has(self, positions: Int[Array, "rows"], prompt: Any) -> Bool[Array, "rows"]:
        if not isinstance(self.chosen, slice):
            return self._matches(positions, prompt).any(axis=1)
        ends = self._ends(prompt)
        start, stop, step = ends if self.from_end else jnp.asarray(np.array(ends, np.int32))
        return (start <= positions) & (positions < stop) & ((positions - start) % step == 0)

    def rank(self, positions: Int[Array, "rows"], prompt: Any) -> Int[Array, "rows"]:
        """Each one's place among the chosen positions."""
        if not isinstance(self.chosen, slice):
            return jnp.argmax(self._matches(positions, prompt), axis=1)
        start, _, step = self._ends(prompt)
        return (positions - start) // step

    def _matches(self, positions: Int[Array, "rows"], prompt: Any) -> Bool[Array, "rows chosen"]:
        chosen: Any = np.array(self.chosen, np.int32)
        if self.from_end:
            chosen = jnp.where(chosen < 0, chosen + prompt[:, None], chosen)
        return positions[:, None] == chosen

    def _ends(self, prompt: Any) -> tuple[Any, Any, int]:
        assert isinstance(self.chosen, slice)
        given = int(self.chosen.start or 0), NO_END if self.chosen.stop is None else int(self.chosen.stop)
        start, stop = (end if end >= 0 else _at_least_0(end + prompt) for end in given)
        return start, stop, int(self.chosen.step or 1)


def _at_least_0(number: Any) -> Any:
    """For Python's integers and for traced ones."""
    return number * (number > 0)
