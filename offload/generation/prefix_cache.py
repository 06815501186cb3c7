"""State that is kept on the host, so that a prefix is computed once. The least recently used goes first."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from kimi_k3.mla import MLAState
from kimi_k3.model import LayerState
from kimi_k3.offload.runner.spec import Variant

MAX_PREFIXES = 64


@dataclass(eq=False)
class Prefix:
    key: NDArray[np.int64]
    variant: Variant
    layers: list[Any]  # a KDA state; or a tuple of runs of MLA's entries, of which all but the last are a parent's too
    logits: NDArray[np.float32] | None  # for the token after it


def keep_entries(state: MLAState, length: int, earlier: tuple[NDArray[Any], ...]) -> tuple[NDArray[Any], ...]:
    return (*earlier, np.asarray(state.cache)[sum(map(len, earlier)) : length].copy())


def restore(kept: Any, capacity: int) -> LayerState:
    """A copy of one of a prefix's layers, on the current device."""
    if not isinstance(kept, tuple):
        return jax.tree.map(jnp.array, kept)
    cache, length = np.zeros((capacity, kept[0].shape[1]), kept[0].dtype), sum(map(len, kept))
    np.concatenate(kept, out=cache[:length])
    return MLAState(jnp.array(cache), jnp.int32(length))


def arrays_of(prefixes: Iterable[Prefix]) -> dict[int, NDArray[Any]]:
    """By identity, since prefixes share them."""
    return {id(array): array for p in prefixes for array in jax.tree.leaves((p.key, p.layers, p.logits))}


class PrefixCache:
    def __init__(self) -> None:
        self.kept: list[Prefix] = []  # the most recently used last
        self.nbytes = 0

    def find(self, key: NDArray[np.int64], variant: Variant) -> Prefix | None:
        """The longest that `key` can go on from."""
        usable = [
            prefix
            for prefix in self.kept
            if prefix.variant == variant
            and np.array_equal(prefix.key, key[: len(prefix.key)])
            and (len(prefix.key) < len(key) or prefix.logits is not None)
        ]
        if (best := max(usable, key=lambda prefix: len(prefix.key), default=None)) is not None:
            self.kept.remove(best)
            self.kept.append(best)
        return best

    def shared_length(self, key: NDArray[np.int64], variant: Variant) -> int:
        """How far `key` agrees with any that is kept."""
        agreements = (p.key[: len(key)] == key[: len(p.key)] for p in self.kept if p.variant == variant)
        return max((int(np.append(same, False).argmin()) for same in agreements), default=0)

    def add(self, prefix: Prefix) -> None:
        others = [p for p in self.kept if p.variant != prefix.variant or not np.array_equal(p.key, prefix.key)]
        self.hold([*others, prefix][-MAX_PREFIXES:])

    def trim(self, limit_bytes: int) -> None:
        while self.kept and self.nbytes > limit_bytes:
            self.hold(self.kept[1:])

    def hold(self, kept: list[Prefix]) -> None:
        self.kept, self.nbytes = kept, sum(array.nbytes for array in arrays_of(kept).values())
