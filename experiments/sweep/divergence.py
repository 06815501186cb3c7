"""Each arm's logits against the baseline's, reduced a slice of the vocabulary at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.compat import allow_float64
from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.kernels import target
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.devices import with_float64
from kimi_k3.offload.runner.batch import Chunk

PENDING = 64  # slices whose summaries stay on a GPU, so that it need not wait for the host after each

Floats = NDArray[np.float64]
Outside = Callable[[int, int, int], NDArray[np.floating]]  # document, position, count: another engine's logits


class Slice(NamedTuple):
    """What a slice of the vocabulary adds to each position's softmax."""

    peak: Any
    mass: Any  # relative to the peak
    best: Any  # within the slice
    target: Any  # NaN if the next token lies in another slice


@compiled()
def _summarise(logits: Float[Array, "rows tokens"], targets: Int[Array, "rows"]) -> Slice:
    wide = logits.astype(jnp.float64)
    peak = wide.max(axis=1)
    target = jnp.take_along_axis(wide, targets.clip(0, wide.shape[1] - 1)[:, None], axis=1)[:, 0]
    here = (targets >= 0) & (targets < wide.shape[1])
    mass = jnp.exp(wide - peak[:, None]).sum(axis=1)
    return Slice(peak, mass, logits.argmax(axis=1), jnp.where(here, target, jnp.nan))


@compiled()
def _compare(
    base: Float[Array, "all tokens"], first_row: int, logits: Float[Array, "rows tokens"]
) -> tuple[Array, ...]:
    """The differences from the baseline: weighted as in its `mass`, the least and the greatest."""
    base = jnp.pad(base, ((0, max(0, len(logits) - len(base))), (0, 0)))  # a chunk with edits has all its padding
    base = jax.lax.dynamic_slice_in_dim(base, first_row, len(logits)).astype(jnp.float64)
    difference = base - logits
    gap = (jnp.exp(base - base.max(axis=1, keepdims=True)) * difference).sum(axis=1)
    return gap, difference.min(axis=1), difference.max(axis=1)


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

    def add(self, first_token: int, own: Slice, base: Slice, gap: Floats, least: Floats, greatest: Floats) -> None:
        self._best = np.where(own.peak > self._peak, first_token + own.best, self._best)
        self._peak, old, new = _merge(self._peak, own.peak)
        self._mass = old * self._mass + new * own.mass
        self._base_peak, old, new = _merge(self._base_peak, base.peak)
        self._base_mass = old * self._base_mass + new * base.mass
        self._gap = old * self._gap + new * gap
        self._least = np.minimum(self._least, least)
        self._greatest = np.maximum(self._greatest, greatest)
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


class Divergence(Collector):
    """Stores `positions`: a row for each token under each arm. Another engine's logits count as a last arm."""

    def __init__(self, arms: int, outside: Outside | None = None) -> None:
        self._arms, self._outside = arms, outside
        self._running: dict[tuple[Place, int], Running] = {}
        self._bases: dict[Chunk, tuple[Any, Slice]] = {}  # in this slice, until the last arm has been compared
        self._users, self._seen = Counter[Chunk](), Counter[Chunk]()
        self._pending: list[tuple[Place, int, int, Any]] = []

    def begin_logits(self, places: list[Place]) -> None:
        self._users, self._seen = Counter(place.baseline for place in places), Counter()

    def add_logits(self, place: Place, first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        chunk, device = place.chunk, with_float64(logits.device)
        with allow_float64(True), jax.default_device(device):
            self._add(place, place.arm, first_token, logits if device == logits.device else np.asarray(logits))
            if place.arm == 0 and self._outside and not place.is_repeat:
                theirs = self._outside(place.document, chunk.position, len(chunk.ids))[:, first_token:]
                padding = ((0, len(logits) - len(chunk.ids)), (0, 0))
                self._add(place, self._arms, first_token, np.pad(theirs[:, : logits.shape[1]], padding))
        self._seen[place.baseline] += 1
        if self._seen[place.baseline] % self._users[place.baseline] == 0:
            del self._bases[place.baseline]

    def _add(self, place: Place, arm: int, first_token: int, logits: Any) -> None:
        chunk = place.chunk
        targets, following = np.full(len(logits), -1, np.int32), place.targets[chunk.position + 1 : chunk.stop + 1]
        targets[: len(following)] = following - first_token
        own, differences = _summarise(logits, targets), np.zeros((3, len(logits)))
        if arm:
            differences = _compare(self._bases[place.baseline][0], chunk.position - place.baseline.position, logits)
        else:
            self._bases[chunk] = logits, own
        if not place.is_repeat:
            self._pending.append((place, arm, first_token, (own, self._bases[place.baseline][1], differences)))
        if len(self._pending) >= (PENDING if target.platform() == "gpu" else 1):
            self._take_in()

    def _take_in(self) -> None:
        pending, self._pending = self._pending, []
        fetched = jax.device_get([arrays for *_, arrays in pending])
        for (place, arm, first_token, _), (own, base, differences) in zip(pending, fetched, strict=True):
            count = len(place.chunk.ids)
            if (place, arm) not in self._running:
                self._running[place, arm] = Running(count)
            own, base = (
                Slice(*(v[:count] for v in own)),
                Slice(*(place.chunk.rows_within(place.baseline, v) for v in base)),
            )
            self._running[place, arm].add(first_token, own, base, *(values[:count] for values in differences))

    def tabulate_logits(self) -> Tables:
        self._take_in()
        tables = defaultdict(list)
        for (place, arm), running in self._running.items():
            columns = {
                "document": np.full(len(place.chunk.ids), place.document, np.int32),
                "position": np.arange(place.chunk.position, place.chunk.stop, dtype=np.int32),
                "token": place.chunk.ids,
            }
            tables[f"positions{arm}"].append(pa.table(columns | running.columns(arm == self._arms)))
        self._running = {}
        return tables
