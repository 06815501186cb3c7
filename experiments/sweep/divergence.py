"""Each arm's logits against the baseline's, reduced a slice of the vocabulary at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.compat import allow_float64
from kimi_k3.experiments.sweep.sweep import Collector
from kimi_k3.offload.machine.devices import with_float64
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.stages import stage

Floats = NDArray[np.float64]
Outside = Callable[[int, int, int], NDArray[np.floating]]  # document, position, count: another engine's logits


class Slice(NamedTuple):
    """What a slice of the vocabulary adds to each position's softmax."""

    peak: Any
    mass: Any  # relative to the peak
    best: Any  # within the slice
    target: Any  # NaN if the next token lies in another slice


@stage
def _summarise(logits: Float[Array, "rows tokens"], targets: Int[Array, "rows"]) -> Slice:
    wide = logits.astype(jnp.float64)
    peak = wide.max(axis=1)
    target = jnp.take_along_axis(wide, targets.clip(0, wide.shape[1] - 1)[:, None], axis=1)[:, 0]
    here = (targets >= 0) & (targets < wide.shape[1])
    return Slice(
        peak, jnp.exp(wide - peak[:, None]).sum(axis=1), logits.argmax(axis=1), jnp.where(here, target, jnp.nan)
    )


@stage
def _compare(
    base: Float[Array, "all tokens"], first_row: int, logits: Float[Array, "rows tokens"]
) -> tuple[Array, ...]:
    """The differences from the baseline: weighted as in its `mass`, and the largest."""
    base = jax.lax.dynamic_slice_in_dim(base, first_row, len(logits)).astype(jnp.float64)
    difference = base - logits
    return (jnp.exp(base - base.max(axis=1, keepdims=True)) * difference).sum(axis=1), jnp.abs(difference).max(axis=1)


class Running:
    """A running softmax for some positions, in float64.

    With the baseline's logits b, KL(baseline || arm) = E_baseline[b - logits] - (lse(b) - lse(logits)).
    Equal logits make both terms exactly zero.
    """

    def __init__(self, count: int) -> None:
        self._peak, self._base_peak = np.full((2, count), -np.inf)
        self._mass, self._base_mass, self._gap, self._error = np.zeros((4, count))
        self._target = np.full(count, np.nan)
        self._best = np.zeros(count, np.int32)

    def add(self, first_token: int, own: Slice, base: Slice, gap: Floats, error: Floats) -> None:
        self._best = np.where(own.peak > self._peak, first_token + own.best, self._best)
        self._peak, old, new = _merge(self._peak, own.peak)
        self._mass = old * self._mass + new * own.mass
        self._base_peak, old, new = _merge(self._base_peak, base.peak)
        self._base_mass = old * self._base_mass + new * base.mass
        self._gap = old * self._gap + new * gap
        self._error, self._target = np.maximum(self._error, error), np.fmax(self._target, own.target)

    def columns(self) -> dict[str, NDArray[np.generic] | pa.Array]:
        total, base_total = self._peak + np.log(self._mass), self._base_peak + np.log(self._base_mass)
        return {
            # Null at a document's last position, and before an image's token.
            "nll": pa.array(total - self._target, from_pandas=True),
            "kl": np.maximum(0, self._gap / self._base_mass - (base_total - total)),
            "top1": self._best.astype(np.int32),
            "logit_error": self._error,
        }


def _merge(old: Floats, new: Floats) -> tuple[Floats, Floats, Floats]:
    peak = np.maximum(old, new)
    return peak, np.exp(old - peak), np.exp(new - peak)


class Divergence(Collector):
    """Stores `positions`: a row for each token under each arm. Outside logits count as one more arm, the last."""

    def __init__(self, arms: int, outside: Outside | None = None) -> None:
        self._arms, self._outside = arms, outside
        self._running: dict[tuple[Chunk, int], Running] = {}
        self._leader: Chunk
        self._base_logits: Any

    def on_logits(self, chunk: Chunk, first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        place, device = self.places[chunk], with_float64(logits.device)
        with allow_float64(True), jax.default_device(device):
            self._add(chunk, place.arm, first_token, logits if device == logits.device else np.asarray(logits))
            if place.arm == 0 and self._outside:
                theirs = self._outside(place.document, chunk.position, len(chunk.ids))[:, first_token:]
                padding = ((0, chunk.rows - len(chunk.ids)), (0, 0))
                self._add(chunk, self._arms, first_token, np.pad(theirs[:, : logits.shape[1]], padding))

    def _add(self, chunk: Chunk, arm: int, first_token: int, logits: Any) -> None:
        count, targets = len(chunk.ids), np.full(chunk.rows, -1, np.int32)
        following = self.places[chunk].targets[chunk.start + 1 :][:count]
        targets[: len(following)] = following - first_token
        reduced = _summarise(logits, targets), ()
        if arm:
            reduced = reduced[0], _compare(self._base_logits, chunk.position - self._leader.position, logits)
        own, differences = jax.tree.map(lambda values: values[:count], jax.device_get(reduced))
        if not arm:
            self._leader, self._base_logits, self._base, differences = chunk, logits, own, np.zeros((2, count))
        base = Slice(*(chunk.rows_of(self._leader, values) for values in self._base))
        if (chunk, arm) not in self._running:
            self._running[chunk, arm] = Running(count)
        self._running[chunk, arm].add(first_token, own, base, *differences)

    def finish_wave(self) -> None:
        by_arm = defaultdict(list)
        for (chunk, arm), running in self._running.items():
            count, document = len(chunk.ids), self.places[chunk].document
            place = {
                "document": np.full(count, document, np.int32),
                "position": np.arange(chunk.position, chunk.position + count, dtype=np.int32),
                "token": chunk.ids,
            }
            by_arm[arm].append(pa.table(place | running.columns()))
        for arm, tables in by_arm.items():
            self.outbox.add(f"positions{arm}", tables)
        self.clear()

    def clear(self) -> None:
        self._running, self._base_logits = {}, None
