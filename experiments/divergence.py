"""Each arm's logits against the baseline's, reduced a slice of the vocabulary at a time."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kimi_k3.experiments.sweep import Collector
from kimi_k3.offload.batch import Tile

Floats = NDArray[np.float64]
Outside = Callable[[int, int, int], NDArray[np.floating]]  # document, position, count: another engine's logits


class Running:
    """A running softmax for some positions, in float64.

    With the baseline's logits b, KL(baseline || arm) = E_baseline[b - logits] - (lse(b) - lse(logits)).
    Equal logits make both terms exactly zero.
    """

    def __init__(self, targets: NDArray[np.int32]) -> None:
        self._targets = targets
        self._peak, self._base_peak = np.full((2, len(targets)), -np.inf)
        self._mass, self._base_mass, self._gap, self._error = np.zeros((4, len(targets)))
        self._target = np.full(len(targets), np.nan)
        self._best = np.zeros(len(targets), np.int32)

    def add(self, first_token: int, logits: Floats, base: "Slice") -> None:
        own = base if logits is base.logits else Slice(logits)
        self._best = np.where(own.peak > self._peak, first_token + logits.argmax(axis=1), self._best)
        self._peak, old, new = _merge(self._peak, own.peak)
        self._mass = old * self._mass + new * own.mass
        difference = base.logits - logits
        self._base_peak, old, new = _merge(self._base_peak, base.peak)
        self._base_mass = old * self._base_mass + new * base.mass
        self._gap = old * self._gap + new * np.einsum("tv,tv->t", base.shares, difference)
        self._error = np.maximum(self._error, np.abs(difference, out=difference).max(axis=1))
        [here] = np.nonzero((self._targets >= first_token) & (self._targets < first_token + logits.shape[1]))
        self._target[here] = logits[here, self._targets[here] - first_token]

    def columns(self) -> dict[str, NDArray[np.generic] | pa.Array]:
        total, base_total = self._peak + np.log(self._mass), self._base_peak + np.log(self._base_mass)
        return {
            "nll": pa.array(total - self._target, from_pandas=True),  # null at a document's last position
            "kl": np.maximum(0, self._gap / self._base_mass - (base_total - total)),
            "top1": self._best.astype(np.int32),
            "logit_error": self._error,
        }


class Slice:
    def __init__(self, logits: Floats) -> None:
        self.logits, self.peak = logits, logits.max(axis=1)
        self.shares = logits - self.peak[:, None]
        self.mass = np.exp(self.shares, out=self.shares).sum(axis=1)


def _merge(old: Floats, new: Floats) -> tuple[Floats, Floats, Floats]:
    peak = np.maximum(old, new)
    return peak, np.exp(old - peak), np.exp(new - peak)


class Divergence(Collector):
    """Stores `positions`: a row for each token under each arm. Outside logits count as one more arm, the last."""

    def __init__(self, arms: int, outside: Outside | None = None) -> None:
        self._arms, self._outside = arms, outside
        self._running: dict[tuple[Tile, int], Running] = {}

    def on_logits(self, tile: Tile, first_token: int, logits: NDArray[np.floating]) -> None:
        place, wide = self.places[tile], logits.astype(np.float64)
        if place.arm == 0:
            self._leader, self._base = tile, Slice(wide)
        base = Slice(tile.rows_of(self._leader, self._base.logits)) if tile.feed.decoding else self._base
        self._of(tile, place.arm).add(first_token, wide, base)
        if place.arm == 0 and self._outside:
            theirs = self._outside(place.document, tile.position, len(wide))[:, first_token:][:, : wide.shape[1]]
            self._of(tile, self._arms).add(first_token, theirs.astype(np.float64), base)

    def _of(self, tile: Tile, arm: int) -> Running:
        if (tile, arm) not in self._running:
            self._running[tile, arm] = Running(
                np.append(tile.feed.ids[tile.start + 1 :][: len(tile.ids)], -1)[: len(tile.ids)]
            )
        return self._running[tile, arm]

    def finish_wave(self) -> None:
        by_arm = defaultdict(list)
        for (tile, arm), running in self._running.items():
            count, document = len(tile.ids), self.places[tile].document
            place = {
                "document": np.full(count, document, np.int32),
                "position": np.arange(tile.position, tile.position + count, dtype=np.int32),
                "token": tile.ids,
            }
            by_arm[arm].append(pa.table(place | running.columns()))
        for arm, tables in by_arm.items():
            self.store.add_part(f"positions{arm}", LAST, self.first_document, tables)
        self._running = {}


LAST = 9999  # as a layer's number: after them all
