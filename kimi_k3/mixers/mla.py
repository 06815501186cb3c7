"""Gated multi-head latent attention, without positions.

Only each token's latent is cached. The matrix that would expand latents into keys is applied to the
query, and the one for values is applied after the weighted sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels, Matrix, matmul, matmul_by_head, matmuls, target
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.fusion import apart
from kimi_k3.mixers.interface import Mixer, State, States, Stored, Workspace
from kimi_k3.ops import einsum, rms_norm, tuned, widen
from kimi_k3.segments import Segments, each_segment, stacked, unstacked
from kimi_k3.sites import Sites
from kimi_k3.tensor_specs import Scope

KEY_BLOCK = 128
GPU_KEY_BLOCK, GPU_ROW_KEY_BLOCK = 512, 8192  # on a GPU, a step of the loop costs more than 128 keys
MOST_SCORES = 1 << 26  # that a GPU's gradient holds at once, unless one head has more
LATENT_EPS = 1e-6  # whatever the config says

Query = Float[Array, "tokens heads size"]


@register_dataclass
@dataclass(frozen=True)
class MLAState(State):
    """Tokens only add to it, so an earlier state is this one cut short."""

    cache: Float[Array, "capacity entry"]  # a normalised latent, then the shared key
    length: Int[Array, ""]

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

    @property
    def firsts(self) -> Int[Array, "segments"]:
        """Each one's first entry, with the caches laid end to end."""
        count, capacity, _ = self.entries.shape
        return capacity * jnp.arange(count, dtype=jnp.int32) if self.offsets is None else self.offsets

    def spans(self, segments: Segments) -> Int[Array, "tokens 2"]:
        """Likewise each row's first key, and the number that it sees. Padding sees none."""
        counts = jnp.minimum(self.positions[segments.owners] + segments.offsets + 1, self.entries.shape[1])
        return jnp.stack([self.firsts[segments.owners], segments.live * counts], axis=1)


class Projected(NamedTuple):
    entries: Float[Array, "tokens entry"]  # for the cache
    query: Float[Array, "tokens heads*size"]
    gate: Float[Array, "tokens heads*value"] | None


@register_dataclass
@dataclass(frozen=True)
class MLAWeights(Mixer):
    name = "mla"
    site_names = ("mla_pattern",)

    query_down: Matrix | None
    query_norm: Float[Array, "rank"] | None
    query: Matrix
    compress: Matrix  # to the latent and the shared key
    latent_norm: Float[Array, "latent"]
    expand: Matrix  # from the latent to each head's key and value
    gate: Matrix | None
    output: Matrix

    @jax.named_scope("mla")
    def project(self, config: Config, x: Float[Array, "tokens width"]) -> Projected:
        kernels = self.output.kernels
        compressed, query, gate = matmuls(x, self.compress, self.query_down or self.query, self.gate)
        if self.query_norm is not None:
            query = matmul(rms_norm(query, self.query_norm, LATENT_EPS, kernels), self.query)
        latent, shared_key = jnp.split(compressed, [config.mla.latent_size], axis=-1)
        latent = rms_norm(latent, self.latent_norm, LATENT_EPS, kernels)
        return Projected(jnp.concatenate([latent, shared_key], axis=-1), query, gate)

    @jax.named_scope("mla")
    def attend(
        self, config: Config, projected: Projected, segments: Segments, states: States, sites: Sites
    ) -> tuple[Float[Array, "tokens heads*value"], States]:
        sizes, rows = config.mla, segments.rows
        keys = _keys_of(projected.entries, segments, states, self.output.kernels)
        query = widen(projected.query).reshape(rows, sizes.heads, -1)
        per_head, shared = jnp.split(query * query.shape[-1] ** -0.5, [sizes.key_size], axis=-1)
        arguments = self.expand, self.latent_norm, per_head, shared, segments, keys
        flash = _flash(self.output.kernels)
        values = tuned(flash, _by_expanding, *arguments) if flash else _through_latents(*arguments)
        if sites.wants("mla_pattern"):
            values = _show_pattern(sites, self.expand, per_head, shared, segments, keys, values)
        values = values.reshape(rows, -1)
        if projected.gate is not None:
            values *= jax.nn.sigmoid(widen(projected.gate))
        values = segments.without_padding(values)
        values = sites("attn_heads", values.reshape(rows, sizes.heads, -1)).reshape(values.shape)
        if not states:
            return values, None
        lengths = keys.positions + segments.counts
        is_full = segments.live & (lengths > states[0].capacity)[segments.owners]
        after = unstacked(MLAState(keys.entries, lengths), self.output.kernels)
        return jnp.where(is_full[:, None], jnp.nan, values), after

    @classmethod
    def specs(cls, config: Config, scope: Scope) -> Self:
        mla, width, rank = config.mla, config.width, config.mla.query_rank
        queries, values = mla.heads * (mla.key_size + mla.shared_key_size), mla.heads * mla.value_size
        return cls(
            query_down=scope.matrix("q_a_proj", rank, width) if rank else None,
            query_norm=scope.gain("q_a_layernorm", rank) if rank else None,
            query=scope.matrix("q_b_proj", queries, rank) if rank else scope.matrix("q_proj", queries, width),
            compress=scope.matrix("kv_a_proj_with_mqa", mla.latent_size + mla.shared_key_size, width),
            latent_norm=scope.gain("kv_a_layernorm", mla.latent_size),
            expand=scope.matrix("kv_b_proj", mla.heads * (mla.key_size + mla.value_size), mla.latent_size),
            gate=scope.matrix("g_proj", values, width) if mla.gated else None,
            output=scope.matrix("o_proj", width, values),
        )

    @staticmethod
    def init_state(config: Config, capacity: int, dtype: np.dtype[Any]) -> MLAState:
        return MLAState(jnp.zeros((capacity + -capacity % KEY_BLOCK, _entry_size(config)), dtype), jnp.int32(0))

    @staticmethod
    def head_shape(config: Config) -> tuple[int, int]:
        return config.mla.heads, config.mla.value_size

    @staticmethod
    def site_shapes(config: Config, keys: int) -> tuple[tuple[int, ...], ...]:
        return ((config.mla.heads, keys),)

    @staticmethod
    def state_floats(config: Config, capacity: int) -> int:
        return capacity * _entry_size(config)

    @staticmethod
    def workspace(config: Config, kernels: Kernels, rows: int, capacity: int) -> Workspace:
        mla = config.mla
        entry = _entry_size(config)
        keys = GPU_KEY_BLOCK if rows > KEY_BLOCK else KEY_BLOCK  # only a GPU has such long chunks
        projected = mla.heads * (2 * mla.value_size + mla.key_size + mla.shared_key_size)
        attending = 3 * entry if kernels.attend else 5 * entry + 3 * keys
        reversing = -(-capacity // keys) * (2 * entry + 3 * keys) + 6 * entry
        if kernels.flash_attention:
            scores = max(min(MOST_SCORES, mla.heads * rows * capacity), rows * capacity)
            return Workspace(projected, rows * mla.heads * attending, 6 * scores + 3 * rows * projected)
        return Workspace(projected, rows * mla.heads * attending, rows * mla.heads * reversing)


def _entry_size(config: Config) -> int:
    return config.mla.latent_size + config.mla.shared_key_size


def _keys_of(entries: Float[Array, "tokens entry"], segments: Segments, states: States, kernels: Kernels) -> Keys:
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


def _through_latents(
    expand: Matrix, _: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys
) -> Float[Array, "tokens heads value"]:
    query = _to_entries(expand, per_head, shared)
    return _to_values(expand, attend_latents(query, segments, keys, expand.shape[1], expand.kernels), per_head)


def attend_latents(
    query: Float[Array, "tokens heads entry"], segments: Segments, keys: Keys, latent_size: int, kernels: Kernels
) -> Float[Array, "tokens heads latent"]:
    def definition(query: Array, segments: Segments, keys: Keys) -> Array:
        def one(segment: Array, query: Array) -> tuple[Array, Array]:
            if keys.offsets is None:
                cache = keys.entries[segment]
            else:  # without the other sequences' entries, since a NaN among them would pass the mask
                is_its = jnp.arange(segments.rows)[:, None] < segments.counts[segment]
                cache = jnp.where(is_its, jnp.roll(keys.entries[0], -keys.offsets[segment], axis=0), 0)
            positions = keys.positions[segment] + jnp.arange(len(query), dtype=jnp.int32)
            # Or XLA would fuse the choice of the cache into attention, and round by the number of segments.
            query, positions, cache = apart((query, positions, cache))
            return segment, causal_attention(query, positions, cache, latent_size)

        return each_segment(one, segments, jnp.arange(len(keys.positions)), query)[1]

    def by_kernel(query: Array, segments: Segments, keys: Keys) -> Array:
        assert kernels.attend
        return kernels.attend(query, keys.entries, keys.spans(segments), value_size=latent_size)

    return tuned(kernels.attend and by_kernel, definition, query, segments, keys)


def _by_expanding(
    expand: Matrix, _: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys
) -> Float[Array, "tokens heads value"]:
    """The same result, from each head's keys and values. For hundreds of queries that is a third of the work."""
    latents, shared_keys = jnp.split(widen(keys.entries).reshape(-1, keys.entries.shape[-1]), [expand.shape[1]], axis=1)
    first, count = keys.spans(segments).T[..., None]
    seen = (first <= jnp.arange(len(latents))) & (jnp.arange(len(latents)) < first + jnp.maximum(count, 1))

    @jax.checkpoint
    def one(head: tuple[Array, ...]) -> Float[Array, "tokens value"]:
        weights, own, shared = head
        expanded = einsum(latents, weights, "keys latent, size latent -> keys size")
        own_keys, values = jnp.split(expanded, [own.shape[-1]], axis=1)
        pairs = jnp.concatenate([own, shared], axis=1), jnp.concatenate([own_keys, shared_keys], axis=1)
        scores = jnp.where(seen, einsum(*pairs, "tokens size, keys size -> tokens keys"), -jnp.inf)
        return einsum(jax.nn.softmax(scores), values, "tokens keys, keys value -> tokens value")

    heads = per_head.shape[1]
    weights = dequantize(expand).astype(latents.dtype).reshape(heads, -1, expand.shape[1])
    together = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or n * seen.size <= MOST_SCORES))
    each = weights, per_head.swapaxes(0, 1), shared.swapaxes(0, 1)
    return jax.lax.map(one, each, batch_size=together).swapaxes(0, 1)


def _flash(kernels: Kernels) -> Callable[..., Array] | None:
    """For a prompt on a GPU. It needs a bound on the latents' length, which their norm's gain gives."""
    if not (kernel := kernels.flash_attention):
        return None

    def call(expand: Matrix, gain: Array, per_head: Query, shared: Query, segments: Segments, keys: Keys) -> Array:
        table = jnp.stack([segments.starts, segments.counts, keys.firsts, keys.positions], axis=1)
        return kernel(per_head, shared, keys.entries, table, expand, len(gain) ** 0.5 * jnp.abs(widen(gain)).max())

    return call


def _to_entries(expand: Matrix, per_head: Query, shared: Query) -> Float[Array, "tokens heads entry"]:
    return jnp.concatenate(
        [matmul_by_head(per_head, expand, range(per_head.shape[-1]), transposed=True), shared], axis=-1
    )


def _to_values(
    expand: Matrix, latents: Float[Array, "tokens heads latent"], per_head: Query
) -> Float[Array, "tokens heads value"]:
    return matmul_by_head(latents, expand, range(per_head.shape[-1], expand.shape[0] // per_head.shape[1]))


def _show_pattern(
    sites: Sites,
    expand: Matrix,
    per_head: Query,
    shared: Query,
    segments: Segments,
    keys: Keys,
    values: Float[Array, "tokens heads value"],
) -> Float[Array, "tokens heads value"]:
    """Attention never holds all its weights, so they are computed again for the rows that were asked for.

    There must be one segment, with a state.
    """
    rows, [cache] = sites.hooks.queries, widen(keys.entries)
    seen = jnp.arange(len(cache)) <= (keys.positions + segments.offsets)[rows, None, None]
    query = jax.lax.stop_gradient(_to_entries(expand, per_head[rows], shared[rows]))
    scores = einsum(query, cache, "rows heads entry, keys entry -> rows heads keys")
    pattern = jax.lax.stop_gradient(jax.nn.softmax(scores, where=seen))
    probed = sites("mla_pattern", pattern)
    if not sites.changes("mla_pattern"):
        return values
    change, latents = seen * (probed - pattern), cache[:, : expand.shape[1]]  # zeros, which carry its gradient
    moved = einsum(change, latents, "rows heads keys, keys latent -> rows heads latent")
    return values.at[rows].add(_to_values(expand, moved, per_head))


def causal_attention(
    query: Float[Array, "tokens heads entry"],
    positions: Int[Array, "tokens"],
    cache: Float[Array, "capacity entry"],
    latent_size: int,
) -> Float[Array, "tokens heads latent"]:
    """A running softmax over blocks of the cache, so that neither memory nor rounding depends on its capacity."""
    Running = tuple[Float[Array, "tokens heads 1"], Float[Array, "tokens heads 1"], Float[Array, "tokens heads latent"]]
    keys = KEY_BLOCK if target.platform() != "gpu" else GPU_KEY_BLOCK if len(query) > 1 else GPU_ROW_KEY_BLOCK
    run = min(keys, GPU_KEY_BLOCK)  # one long sum for a few rows would leave most of a GPU idle
    cache = jnp.pad(cache, ((0, -len(cache) % keys), (0, 0)))

    def include(running: Running, start: Int[Array, ""]) -> Running:
        peak, mass, weighted = running
        block = widen(jax.lax.dynamic_slice_in_dim(cache, start, keys))
        scores = einsum(query, block, "tokens heads entry, keys entry -> tokens heads keys")
        scores = jnp.where(start + jnp.arange(keys) <= positions[:, None, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True))
        shares, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        runs = shares.reshape(*peak.shape[:2], -1, run), block[:, :latent_size].reshape(-1, run, latent_size)
        added = einsum(*runs, "tokens heads run keys, run keys latent -> run tokens heads latent").sum(axis=0)
        return new_peak, rescale * mass + shares.sum(axis=-1, keepdims=True), rescale * weighted + added

    def step(running: Running, start: Int[Array, ""]) -> tuple[Running, None]:
        return jax.lax.cond(start <= positions[-1], include, lambda running, _: running, running, start), None

    zeros = jnp.zeros_like(query[..., :latent_size])
    empty = (zeros[..., :1] - jnp.inf, zeros[..., :1], zeros)
    if len(cache) == keys and target.platform() == "gpu":  # where the host would wait for each `cond`
        _, mass, weighted = include(empty, jnp.int32(0))
    else:
        (_, mass, weighted), _ = jax.lax.scan(step, empty, jnp.arange(0, len(cache), keys, dtype=jnp.int32))
    return weighted / mass
