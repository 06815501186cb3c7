"""Each arm's logits against the baseline's, reduced a slice of the vocabulary at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.compat import allow_float64
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.fixed_shape import FixedShape
from kimi_k3.kernels import target
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.devices import with_float64
from kimi_k3.offload.machine.settings import GPU_CHUNK_ROWS
from kimi_k3.offload.runner.batch import Chunk

PENDING = 64  # slices whose summaries stay on a GPU, so that it need not wait for the host after each
CPU_ROWS = 8  # that are reduced at a time, which stay in the cache

Floats = NDArray[np.float64]
# Another engine's logits in the rows of a group, given each place's first row, the slice's first token and its shape.
Outside = Callable[[dict[Place, int], int, tuple[int, ...]], Any]


class Slice(NamedTuple):
    """What a slice of the vocabulary adds to each position's softmax."""

    peak: Any
    mass: Any  # relative to the peak
    best: Any  # within the slice
    target: Any  # NaN if the next token lies in another slice


class Comparison(NamedTuple):
    """Of a slice with the baseline's."""

    base_peak: Any
    base_mass: Any
    gap: Any  # the differences, weighted as in that mass
    least: Any
    greatest: Any


def _shape() -> FixedShape:
    """No figure may depend on how the documents fell into groups."""
    return FixedShape(GPU_CHUNK_ROWS if target.platform() == "gpu" else CPU_ROWS)


@compiled()
def _summarise(logits: Float[Array, "rows tokens"], targets: Int[Array, "rows"]) -> Slice:
    def summarise(logits: Array, targets: Array) -> Slice:
        wide = logits.astype(jnp.float64)
        peak = wide.max(axis=1)
        target = jnp.take_along_axis(wide, targets.clip(0, wide.shape[1] - 1)[:, None], axis=1)[:, 0]
        here = (targets >= 0) & (targets < wide.shape[1])
        mass = jnp.exp(wide - peak[:, None]).sum(axis=1)
        return Slice(peak, mass, logits.argmax(axis=1), jnp.where(here, target, jnp.nan))

    return _shape().map(summarise, logits, targets)


@compiled()
def _compare(
    base: Float[Array, "all tokens"], of_base: Slice, places: Int[Array, "rows"], logits: Float[Array, "rows tokens"]
) -> Comparison:
    """Each row with the baseline's at its place. A negative place has no result."""

    def compare(places: Array, logits: Array) -> Comparison:
        wide, peak = base[places].astype(jnp.float64), of_base.peak[places]
        difference = wide - logits
        gap = (jnp.exp(wide - peak[:, None]) * difference).sum(axis=1)
        return Comparison(peak, of_base.mass[places], gap, difference.min(axis=1), difference.max(axis=1))

    return _shape().map(compare, places, logits, live=places >= 0)


class Running:
    """A running softmax for some positions, in float64.

    With the baseline's logits b, KL(baseline || arm) = E_baseline[b - logits] - (lse(b) - lse(logits)).
    Equal logits make both terms exactly zero.
    """

    def __init__(self, count: int) -> None:
        self._peak, self._base_peak, self._greatest = np.full((3, count), -np.inf)
        self._least = np.full(count, np.inf)
        self._mass, self._base_mass, self._gap = np.zeros((3, count))
        self._target = np.full(count, np.nan)
        self._best = np.zeros(count, np.int32)

    def add(self, first_token: int, own: Slice, compared: Comparison) -> None:
        self._best = np.where(own.peak > self._peak, first_token + own.best, self._best)
        self._peak, old, new = _merge(self._peak, own.peak)
        self._mass = old * self._mass + new * own.mass
        self._base_peak, old, new = _merge(self._base_peak, compared.base_peak)
        self._base_mass = old * self._base_mass + new * compared.base_mass
        self._gap = old * self._gap + new * compared.gap
        self._least = np.minimum(self._least, compared.least)
        self._greatest = np.maximum(self._greatest, compared.greatest)
        self._target = np.fmax(self._target, own.target)

    def columns(self, may_be_shifted: bool) -> dict[str, NDArray[np.generic] | pa.Array]:
        """Another engine may give log-probabilities, which are all shifted. That is no error, so it is taken out."""
        total, base_total = self._peak + np.log(self._mass), self._base_peak + np.log(self._base_mass)
        is_shifted = may_be_shifted & ((self._least > 0) | (self._greatest < 0))
        shift = np.where(is_shifted, base_total - total, 0)
        return {
            # Null at a document's last position, and before an image's token.
            "nll": pa.array(total - self._target, from_pandas=True),
            "kl": np.maximum(0, self._gap / self._base_mass - (base_total - total)),
            "top1": self._best.astype(np.int32),
            "logit_error": np.maximum(abs(self._least - shift), abs(self._greatest - shift)),
        }


def _merge(old: Floats, new: Floats) -> tuple[Floats, Floats, Floats]:
    peak = np.maximum(old, new)
    return peak, np.exp(old - peak), np.exp(new - peak)


@dataclass(eq=False)
class _Base:
    """A group's logits in the present slice, if it has chunks of the baseline."""

    logits: Any
    summary: Slice


class _Rows:
    """A group's positions under its own arms, or under another engine."""

    def __init__(self, starts: dict[Place, int], count: int, arm: int | None) -> None:
        self.starts = starts
        self.arm = arm  # in the place of each one's own
        self.running = Running(count)
        self.targets = np.full(count, -1, np.int32)
        for place, start in starts.items():
            following = place.targets[place.chunk.position + 1 : place.chunk.stop + 1]
            self.targets[start : start + len(following)] = following

    def tables(self) -> Iterator[tuple[int, pa.Table]]:
        """For each arm."""
        figures = pa.table(self.running.columns(may_be_shifted=self.arm is not None))
        by_arm = defaultdict(list)
        for place in (place for place in self.starts if not place.is_repeat):
            by_arm[place.arm if self.arm is None else self.arm].append(place)
        for arm, places in by_arm.items():
            rows = np.concatenate([self.starts[place] + np.arange(len(place.chunk.ids)) for place in places])
            yield arm, positions_table(places, figures.take(rows))


def positions_table(places: list[Place], figures: pa.Table) -> pa.Table:
    """`figures` has a row for each token of the places, in their order."""
    chunks = [place.chunk for place in places]
    counts = [len(chunk.ids) for chunk in chunks]
    columns = {
        "document": np.repeat(np.array([place.document for place in places], np.int32), counts),
        "position": np.concatenate([np.arange(chunk.position, chunk.stop, dtype=np.int32) for chunk in chunks]),
        "token": np.concatenate([chunk.ids for chunk in chunks]),
    }
    return pa.table(columns | dict(zip(figures.column_names, figures.columns, strict=True)))


class Divergence(Collector):
    """Stores `positions`: a row for each token under each arm. Another engine's logits count as a last arm."""

    def __init__(self, arms: int, outside: Outside | None = None) -> None:
        self._arms = arms
        self._outside = outside
        self._rows: dict[tuple[Place, int | None], _Rows] = {}  # by the first place of the group
        self._has_users = False  # whether later groups are compared with the baseline's
        self._first_token = 0
        self._bases: dict[Chunk, tuple[_Base, int]] = {}  # with each one's first row
        self._pending: list[tuple[Running, int, Slice, list[tuple[NDArray[np.int32], Comparison]]]] = []

    def begin_logits(self, places: list[Place]) -> None:
        self._has_users = any(place.arm for place in places)

    def add_logits(self, starts: dict[Place, int], first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        if first_token != self._first_token or not self._has_users:
            self._first_token = first_token
            self._bases.clear()
        device = with_float64(logits.device)
        with allow_float64(True), jax.default_device(device):
            self._add(starts, None, logits if device == logits.device else np.asarray(logits))
            new = {place: start for place, start in starts.items() if place.arm == 0 and not place.is_repeat}
            if self._outside and new:
                self._add(new, self._arms, self._outside(new, first_token, logits.shape))
        if len(self._pending) >= (PENDING if device.platform == "gpu" else 1):
            self._take_in()

    def tabulate_logits(self) -> Tables:
        self._take_in()
        tables = defaultdict(list)
        for arm, table in (found for rows in self._rows.values() for found in rows.tables()):
            tables[f"positions{arm}"].append(table)
        self._rows.clear()
        self._bases.clear()
        return dict(tables)  # a defaultdict would hide the other collectors' tables

    def _add(self, starts: dict[Place, int], arm: int | None, logits: Any) -> None:
        if (key := (next(iter(starts)), arm)) not in self._rows:
            self._rows[key] = _Rows(starts, len(logits), arm)
        rows = self._rows[key]
        own = _Base(logits, _summarise(logits, rows.targets - np.int32(self._first_token)))
        by_base: dict[_Base, NDArray[np.int32]] = defaultdict(lambda: np.full(len(logits), -1, np.int32))
        for place, start in starts.items():
            if place.arm == 0 and arm is None:
                self._bases[place.chunk] = own, start
            else:
                base, top = self._bases[place.baseline]
                top += place.chunk.position - place.baseline.position
                by_base[base][start : start + len(place.chunk.ids)] = range(top, top + len(place.chunk.ids))
        compared = [(places, _compare(base.logits, base.summary, places, logits)) for base, places in by_base.items()]
        self._pending.append((rows.running, self._first_token, own.summary, compared))

    def _take_in(self) -> None:
        pending, self._pending = self._pending, []
        fetched = jax.device_get([arrays for _, _, *arrays in pending])
        for (running, first_token, *_), (own, compared) in zip(pending, fetched, strict=True):
            merged = Comparison(own.peak, own.mass, *np.zeros((3, len(own.peak))))  # as the baseline's rows have it
            for places, comparison in compared:
                merged = Comparison(*np.where(places >= 0, comparison, merged))
            running.add(first_token, own, merged)
