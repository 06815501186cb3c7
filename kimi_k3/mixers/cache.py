"""A cache with an entry for each token, and the keys that packed rows find in their sequences' caches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.kernels import Kernels
from kimi_k3.mixers.interface import State, States, Stored
from kimi_k3.ops import tuned
from kimi_k3.segments import Segments, stacked, unstacked

KEY_BLOCK = 128  # a capacity is a multiple of this


@register_dataclass
@dataclass(frozen=True)
class CacheState(State):
    """Tokens only add to it, so an earlier state is this one cut short."""

    cache: Float[Array, "capacity entry"]
    length: Int[Array, ""]

    @classmethod
    def empty(cls, capacity: int, entry_size: int, dtype: np.dtype[Any]) -> Self:
        return cls(jnp.zeros((capacity + -capacity % KEY_BLOCK, entry_size), dtype), jnp.int32(0))

    @property
    def capacity(self) -> int:
        return self.cache.shape[0]

    @property
    def position(self) -> Int[Array, ""]:
        return self.length

    def grown(self, capacity: int) -> Self:
        if capacity <= self.capacity:
            return self
        return replace(self, cache=jnp.pad(self.cache, ((0, capacity - self.capacity), (0, 0))))

    def by_position(self) -> tuple[Any, ...]:
        return (self.cache,)

    def snapshot(self) -> None:
        return None

    def last_step(self) -> None:
        return None

    def rewound(
        self, length: int, snapshot: Any, steps: Sequence[Any], call: Callable[..., Any], kernels: Kernels
    ) -> Self:
        return replace(self, length=jnp.int32(length))

    def stored(self, length: int, snapshot: Any, earlier: Stored) -> Stored:
        """Runs of entries. Only the last is new."""
        start = sum(map(len, earlier))
        return (*earlier, np.asarray(self.cache)[start:length].copy()) if start < length else earlier

    def restored(self, stored: Stored) -> Self:
        length = sum(map(len, stored))
        cache = np.zeros(self.cache.shape, stored[0].dtype)
        np.concatenate(stored, out=cache[:length])
        return replace(self, cache=jnp.array(cache), length=jnp.int32(length))


class Keys(NamedTuple):
    """The entries of each segment's sequence."""

    entries: Float[Array, "caches capacity entry"]  # a cache for each, or one array for all
    positions: Int[Array, "segments"]  # of each segment's first token
    offsets: Int[Array, "segments"] | None = None  # in that one array, of each one's first entry
    kept: Int[Array, "tokens k"] | None = None  # the only positions that each row sees: ascending, and then -1

    @property
    def firsts(self) -> Int[Array, "segments"]:
        """Each one's first entry, with the caches laid end to end."""
        count, capacity, _ = self.entries.shape
        return capacity * jnp.arange(count, dtype=jnp.int32) if self.offsets is None else self.offsets

    def spans(self, segments: Segments) -> Int[Array, "tokens 2"]:
        """Likewise each row's first key, and the number up to its own. Padding has none."""
        counts = jnp.minimum(self.positions[segments.owners] + segments.offsets + 1, self.entries.shape[1])
        return jnp.stack([self.firsts[segments.owners], segments.live * counts], axis=1)

    def kept_spans(self, segments: Segments) -> Int[Array, "tokens 2"]:
        """With the number that it keeps of those."""
        spans = self.spans(segments)
        if self.kept is None:
            return spans
        return spans.at[:, 1].min(jnp.sum(self.kept >= 0, axis=1, dtype=jnp.int32))

    def after(self, segments: Segments, kernels: Kernels) -> States:
        """Each segment's new state, if it had one."""
        if self.offsets is not None:
            return None
        return unstacked(CacheState(self.entries, self.positions + segments.counts), kernels)

    def overflows(self, segments: Segments) -> Bool[Array, "tokens"]:
        """The rows whose cache had no room for their segment."""
        return segments.live & (self.positions + segments.counts > self.entries.shape[1])[segments.owners]


def among(kept: Int[Array, "tokens k"], count: int, start: Any = 0) -> Bool[Array, "tokens count"]:
    """For so many positions from `start`, whether each row keeps them. `start` may be a column, with one for each."""
    places = jnp.where((kept >= 0) & (kept >= start), kept - start, count)
    rows = jnp.arange(len(kept), dtype=jnp.int32)[:, None]
    return jnp.zeros((len(kept), count), bool).at[rows, places].set(True, mode="drop")


def keys_of(entries: Float[Array, "tokens entry"], segments: Segments, states: States, kernels: Kernels) -> Keys:
    """The caches with the new entries. Whole sequences need none, since their keys are the rows themselves."""
    if not states:
        return Keys(entries[None], jnp.zeros_like(segments.starts), segments.starts)
    past = stacked(states)
    count, capacity, size = past.cache.shape
    positions = past.length[segments.owners] + segments.offsets
    places = jnp.where(segments.live & (positions < capacity), capacity * segments.owners + positions, count * capacity)
    caches = tuned(kernels.put_rows, _put_rows, past.cache.reshape(-1, size), places, entries)
    return Keys(caches.reshape(past.cache.shape), past.length)


def _put_rows(array: Array, places: Int[Array, "rows"], rows: Array) -> Array:
    """A single row is written twice, since XLA would turn a scatter of one into updates of several copies."""
    if len(rows) == 1:
        places, rows = jnp.repeat(places, 2), jnp.repeat(rows, 2, axis=0)
    return array.at[places].set(rows, mode="drop")
