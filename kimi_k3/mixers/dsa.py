"""K3.1's sparse attention: MLA over only the positions that an indexer keeps for each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels
from kimi_k3.mixers import indexer
from kimi_k3.mixers.cache import CacheState, keys_of
from kimi_k3.mixers.indexer import Indexed, Indexer, sizes_of
from kimi_k3.mixers.interface import SITE_NAMES, State, States, Stored, Workspace
from kimi_k3.mixers.mla import MLAWeights, Projected
from kimi_k3.segments import Segments
from kimi_k3.sites import Sites
from kimi_k3.tensor_specs import Scope

PAST_THE_END = np.iinfo(np.int32).max
KEPT = "index_kept"  # a site for our own studies. `index_ids` has `top_k` places, however few keys there are
SITE_NAMES.add(KEPT)


@register_dataclass
@dataclass(frozen=True)
class DSAState(State):
    """Two caches of one length. Nothing is evicted, since a later token may keep any position."""

    entries: State  # MLA's
    index_keys: State

    @property
    def capacity(self) -> int | None:
        return self.entries.capacity

    @property
    def position(self) -> Int[Array, ""] | None:
        return self.entries.position

    def grown(self, capacity: int) -> Self:
        entries = self.entries.grown(capacity)
        return self if entries is self.entries else type(self)(entries, self.index_keys.grown(capacity))

    def by_position(self) -> tuple[Any, ...]:
        return self.entries.by_position() + self.index_keys.by_position()

    def snapshot(self) -> None:
        return None

    def last_step(self) -> None:
        return None

    def rewound(
        self, length: int, snapshot: Any, steps: Sequence[Any], call: Callable[..., Any], kernels: Kernels
    ) -> Self:
        caches = self.entries, self.index_keys
        return type(self)(*(cache.rewound(length, snapshot, steps, call, kernels) for cache in caches))

    def stored(self, length: int, snapshot: Any, earlier: Stored) -> Stored:
        """The two caches' runs, in turns."""
        entries = self.entries.stored(length, snapshot, earlier[::2])
        index_keys = self.index_keys.stored(length, snapshot, earlier[1::2])
        return tuple(chain.from_iterable(zip(entries, index_keys, strict=True)))

    def restored(self, stored: Stored) -> Self:
        return type(self)(self.entries.restored(stored[::2]), self.index_keys.restored(stored[1::2]))


@register_dataclass
@dataclass(frozen=True)
class DSAWeights(MLAWeights):
    name = "dsa"
    site_names = ("index_scores", "index_ids", *MLAWeights.site_names)

    indexer: Indexer

    def project(self, config: Config, x: Float[Array, "tokens width"]) -> tuple[Projected, Indexed]:
        projected, query_latent = self.project_latents(config, x)
        return projected, self.indexer.project(config, x, query_latent)

    def attend(
        self, config: Config, projected: tuple[Projected, Indexed], segments: Segments, states: States, sites: Sites
    ) -> tuple[Float[Array, "tokens heads*value"], States]:
        of_mla, indexed = projected
        kernels = self.output.kernels
        index_keys = keys_of(indexed.key, segments, states and [state.index_keys for state in states], kernels)
        spans = index_keys.spans(segments)
        if sites.wants("index_scores"):
            asked, asked_spans = jax.tree.map(lambda array: array[sites.hooks.queries], (indexed, spans))
            sites("index_scores", self.indexer.scores(asked, asked_spans, index_keys))

        kept, is_sound = self.indexer.choose(config, indexed, segments, index_keys)
        can_drop = kept.shape[1] < index_keys.entries.shape[1] or sites.changes("index_ids")
        if sites.wants("index_ids"):
            kept, is_valid = _show_kept(sites, kept, spans[:, 1], sizes_of(config).top_k)
            is_sound &= is_valid
        if sites.wants(KEPT):
            sites(KEPT, kept)

        caches = states and [state.entries for state in states]
        heads, caches = self.attend_among(config, of_mla, segments, caches, sites, kept if can_drop else None)
        heads = jnp.where((is_sound | ~segments.live)[:, None], heads, jnp.nan)  # or a NaN would only change the choice
        return heads, caches and list(map(DSAState, caches, index_keys.after(segments, kernels) or ()))

    @classmethod
    def specs(cls, config: Config, scope: Scope) -> Self:
        return cls(**vars(MLAWeights.specs(config, scope)), indexer=Indexer.specs(config, scope / "indexer"))

    @staticmethod
    def init_state(config: Config, capacity: int, dtype: np.dtype[Any]) -> DSAState:
        index_keys = CacheState.empty(capacity, sizes_of(config).head_size, dtype)
        return DSAState(MLAWeights.init_state(config, capacity, dtype), index_keys)

    @staticmethod
    def site_shapes(config: Config, keys: int) -> tuple[tuple[int, ...], ...]:
        top_k = config.indexer.top_k if config.indexer else 0
        return (keys,), (top_k,), *MLAWeights.site_shapes(config, keys)

    @staticmethod
    def state_floats(config: Config, capacity: int) -> int:
        return MLAWeights.state_floats(config, capacity) + capacity * sizes_of(config).head_size

    @staticmethod
    def workspace(config: Config, kernels: Kernels, rows: int, capacity: int) -> Workspace:
        sizes, dense = sizes_of(config), MLAWeights.workspace(config, kernels, rows, capacity)
        projected = sizes.head_size + (config.mla.query_rank or 0) + sizes.heads
        block = min(rows, indexer.QUERY_BLOCK) * indexer.KEY_BLOCK * (sizes.head_size + 2 * sizes.heads)
        choosing = rows * (2 * sizes.heads * sizes.head_size + 4 * sizes.top_k) + block
        return Workspace(dense.projected + projected, dense.attending + choosing, dense.reversing + choosing)


def _show_kept(
    sites: Sites, kept: Int[Array, "tokens k"], counts: Int[Array, "tokens"], top_k: int
) -> tuple[Int[Array, "tokens k"], Bool[Array, "tokens"]]:
    """An edit gives a set: in any order, with any position twice, and with a negative number for none.

    Returns it in the form that `kept` has, and whether each row's was valid.
    """
    width = kept.shape[1]
    shown = sites("index_ids", jnp.pad(kept, ((0, 0), (0, top_k - width)), constant_values=-1))
    if not sites.changes("index_ids"):
        return kept, jnp.ones(len(kept), bool)
    last = shown.max(axis=1)
    is_valid = ((last >= 0) & (last < counts)) | (counts == 0)
    sites.require(is_valid, "The edit of index_ids@{layer} left a token no position, or gave it one after its own.")
    ascending = jnp.sort(jnp.where(shown < 0, PAST_THE_END, shown), axis=1)
    is_repeat = ascending == jnp.pad(ascending, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
    distinct = jnp.sort(jnp.where(is_repeat, PAST_THE_END, ascending), axis=1)[:, :width]
    edited = jnp.where(distinct < counts[:, None], distinct, -1)
    return jnp.where(is_valid[:, None], edited, kept), is_valid
