"""The reference's logits against log-probabilities that are clipped from below.

A clipped token's value is only a bound. Taken at that bound, K3's 163,840 tokens could add 2% to a row's mass, and
as much to the KL of an engine that has no error. So the clipped tokens are pooled, on both sides, into one outcome.
That can only lower the KL, and by little, unless the reference favours a token that was clipped.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.divergence import positions_table


class ClippedSlice(NamedTuple):
    """Of one position, in a slice of the vocabulary."""

    log_probabilities: NDArray[np.float64]
    is_kept: NDArray[np.bool_]
    step: float  # between the values that can be stored


ReadSlice = Callable[[int, int, range], ClippedSlice | None]  # given a document, a position and the slice's tokens

FIGURES = pa.schema({"nll": pa.float64(), "kl": pa.float64(), "top1": pa.int32(), "logit_error": pa.float64()})
NO_FIGURES = {"nll": None, "kl": 0.0, "top1": -1, "logit_error": 0.0}  # where the file has no row; none is counted


class Position:
    """Sums over the slices. The reference's are relative to its largest logit so far."""

    def __init__(self) -> None:
        self._peak = -np.inf
        self._kept_mass = self._clipped_mass = self._gap = 0.0
        self._their_kept_mass = self._their_clipped_bound = self._step = 0.0
        self._least, self._greatest = np.inf, -np.inf  # of the differences at the kept tokens
        self._their_peak, self._their_best = -np.inf, -1
        self._nll: float | None = None

    def add(self, first_token: int, logits: NDArray[np.float64], theirs: ClippedSlice, target: int) -> None:
        values, is_kept, self._step = theirs
        peak = max(self._peak, logits.max())
        earlier = np.exp(self._peak - peak)
        self._peak = peak
        masses = np.exp(logits - peak)
        differences = (logits - values)[is_kept]
        self._kept_mass = earlier * self._kept_mass + masses[is_kept].sum()
        self._clipped_mass = earlier * self._clipped_mass + masses[~is_kept].sum()
        self._gap = earlier * self._gap + (masses[is_kept] * differences).sum()
        self._least = differences.min(initial=self._least)
        self._greatest = differences.max(initial=self._greatest)

        probabilities = np.exp(values)
        self._their_kept_mass += probabilities[is_kept].sum()
        self._their_clipped_bound += probabilities[~is_kept].sum()
        if values.max() > self._their_peak:
            self._their_peak = values.max()
            self._their_best = first_token + int(values.argmax())
        if 0 <= target - first_token < len(values):
            self._nll = -values[target - first_token]

    def figures(self) -> dict[str, float | None]:
        mass = self._kept_mass + self._clipped_mass
        log_total = self._peak + np.log(mass)
        kl = (self._gap - self._kept_mass * log_total) / mass
        pooled = self._clipped_mass / mass
        their_pooled = self._their_pooled(pooled)
        if pooled:
            kl += pooled * np.log(pooled / their_pooled)
        kl += np.log(self._their_kept_mass + their_pooled)
        error = max(abs(self._least - log_total), abs(self._greatest - log_total))
        return {"nll": self._nll, "kl": max(0.0, kl), "top1": self._their_best, "logit_error": error}

    def _their_pooled(self, ours: float) -> float:
        """What the kept tokens leave of 1, which their rounding blurs. Of what it may be, the nearest to ours."""
        left = 1 - self._their_kept_mass
        blur = self._step / 2
        return min(max(ours, left - blur), max(left, 0) + blur, self._their_clipped_bound)


class ClippedDivergence(Collector):
    """Stores the `positions` of one more arm, as `Divergence` does for whole logits."""

    def __init__(self, arm: int, read: ReadSlice) -> None:
        self._arm = arm
        self._read = read
        self._positions: dict[Place, dict[int, Position]] = {}  # by the row of the chunk

    def add_logits(self, starts: dict[Place, int], first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        new = {place: start for place, start in starts.items() if place.arm == 0 and not place.is_repeat}
        if not new:
            return
        on_host = np.asarray(logits)
        tokens = range(first_token, first_token + logits.shape[1])
        for place, start in new.items():
            positions = self._positions.setdefault(place, defaultdict(Position))
            for row, position in enumerate(range(place.chunk.position, place.chunk.stop)):
                if theirs := self._read(place.document, position, tokens):
                    ours = on_host[start + row].astype(np.float64)
                    positions[row].add(first_token, ours, theirs, int(place.targets[position + 1]))

    def tabulate_logits(self) -> Tables:
        places = sorted(self._positions, key=lambda place: (place.document, place.chunk.position))
        tables = [self._table(place, self._positions.pop(place)) for place in places]
        return {f"positions{self._arm}": tables} if tables else {}

    @staticmethod
    def _table(place: Place, positions: dict[int, Position]) -> pa.Table:
        rows = [positions[row].figures() if row in positions else NO_FIGURES for row in range(len(place.chunk.ids))]
        return positions_table([place], pa.Table.from_pylist(rows, FIGURES))
