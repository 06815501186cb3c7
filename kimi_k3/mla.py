"""Gated multi-head latent attention, without positions.

Only each token's latent is cached. The matrix that would expand latents into keys is applied to the
query, and the one for values is applied after the weighted sum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, backend, find_kernel, matmul, matmul_by_head, matmuls
from kimi_k3.ops import einsum, rms_norm, tuned, widen
from kimi_k3.sites import NO_SITES, Sites

KEY_BLOCK = 128
GPU_KEY_BLOCK, GPU_ROW_KEY_BLOCK = 512, 8192  # on a GPU, a step of the loop costs more than 128 keys
LATENT_EPS = 1e-6  # whatever the config says

Query = Float[Array, "tokens heads size"]


@register_dataclass
@dataclass(frozen=True)
class MLAWeights:
    query_down: Matrix | None
    query_norm: Float[Array, "rank"] | None
    query: Matrix
    compress: Matrix  # to the latent and the shared key
    latent_norm: Float[Array, "latent"]
    expand: Matrix  # from the latent to each head's key and value
    gate: Matrix | None
    output: Matrix


@register_dataclass
@dataclass(frozen=True)
class MLAState:
    cache: Float[Array, "capacity entry"]  # a normalised latent, then the shared key
    length: Int[Array, ""]


def init_state(config: Config, capacity: int, dtype: jnp.dtype) -> MLAState:
    shape = (capacity + -capacity % KEY_BLOCK, config.mla.latent_size + config.mla.shared_key_size)
    return MLAState(jnp.zeros(shape, dtype), jnp.int32(0))


class Projected(NamedTuple):
    entries: Float[Array, "tokens entry"]  # for the cache
    query: Float[Array, "tokens heads*size"]
    gate: Float[Array, "tokens heads*value"] | None


@jax.named_scope("mla")
def project(config: Config, weights: MLAWeights, x: Float[Array, "tokens width"]) -> Projected:
    """What each token gives by itself."""
    kernels = weights.output.kernels
    compressed, query, gate = matmuls(x, weights.compress, weights.query_down or weights.query, weights.gate)
    if weights.query_norm is not None:
        query = matmul(rms_norm(query, weights.query_norm, LATENT_EPS, kernels), weights.query)
    latent, shared_key = jnp.split(compressed, [config.mla.latent_size], axis=-1)
    latent = rms_norm(latent, weights.latent_norm, LATENT_EPS, kernels)
    return Projected(jnp.concatenate([latent, shared_key], axis=-1), query, gate)


@jax.named_scope("mla")
def attend(
    config: Config,
    weights: MLAWeights,
    projected: Projected,
    valid: Bool[Array, "tokens"],
    state: MLAState,
    sites: Sites = NO_SITES,
) -> tuple[Float[Array, "tokens heads*value"], MLAState]:
    """The heads' outputs. Tokens that are not `valid` come last. They leave the state alone and give zeros."""
    sizes, positions = config.mla, state.length + jnp.arange(len(valid), dtype=jnp.int32)
    cache = state.cache.at[jnp.where(valid, positions, len(state.cache))].set(projected.entries, mode="drop")
    state = MLAState(cache, state.length + valid.sum(dtype=jnp.int32))

    query = widen(projected.query).reshape(len(valid), sizes.heads, -1)
    own, shared = jnp.split(query * query.shape[-1] ** -0.5, [sizes.key_size], axis=-1)
    arguments = weights.expand, weights.latent_norm, own, shared, positions, state
    values = tuned(_flash(weights.output.kernels), _through_latents, *arguments)
    if sites.wants("mla_pattern"):
        values = _show_pattern(sites, weights.expand, own, shared, positions, widen(cache), values)
    values = valid[:, None] * values.reshape(len(valid), -1)
    if projected.gate is not None:
        values *= jax.nn.sigmoid(widen(projected.gate))
    values = sites("attn_heads", values.reshape(len(valid), sizes.heads, -1)).reshape(values.shape)
    return jnp.where(state.length > len(cache), jnp.nan, values), state  # a full cache must not pass for a result


def _through_latents(
    expand: Matrix, _: Array, own: Query, shared: Query, positions: Int[Array, "tokens"], state: MLAState
) -> Float[Array, "tokens heads value"]:
    query = _to_entries(expand, own, shared)
    return _to_values(expand, attend_latents(query, positions, state, expand.shape[1], expand.kernels), own)


def attend_latents(
    query: Float[Array, "tokens heads entry"],
    positions: Int[Array, "tokens"],
    state: MLAState,
    latent_size: int,
    kernels: str,
) -> Float[Array, "tokens heads latent"]:
    kernel = find_kernel(kernels, "attend", value_size=latent_size)
    call = kernel and (lambda query, positions, state: kernel(query, state.cache, positions[0], state.length))
    return tuned(call, partial(causal_attention, latent_size=latent_size), query, positions, state)


def _flash(kernels: str) -> Callable[..., Array] | None:
    """For a prompt on a GPU. It needs a bound on the latents' length, which their norm's gain gives."""
    if not (kernel := find_kernel(kernels, "flash_attention")):
        return None
    return lambda expand, gain, own, shared, positions, state: kernel(
        own, shared, state.cache, positions[0], expand, len(gain) ** 0.5 * jnp.abs(widen(gain)).max()
    )


def _to_entries(expand: Matrix, own: Query, shared: Query) -> Float[Array, "tokens heads entry"]:
    return jnp.concatenate([matmul_by_head(own, expand, range(own.shape[-1]), transposed=True), shared], axis=-1)


def _to_values(
    expand: Matrix, latents: Float[Array, "tokens heads latent"], own: Query
) -> Float[Array, "tokens heads value"]:
    return matmul_by_head(latents, expand, range(own.shape[-1], expand.shape[0] // own.shape[1]))


def _show_pattern(
    sites: Sites,
    expand: Matrix,
    own: Query,
    shared: Query,
    positions: Int[Array, "tokens"],
    cache: Float[Array, "keys entry"],
    values: Float[Array, "tokens heads value"],
) -> Float[Array, "tokens heads value"]:
    """Attention never holds all its weights, so they are computed again for the rows that were asked for."""
    rows = sites.hooks.queries
    seen = jnp.arange(len(cache)) <= positions[rows, None, None]
    query = jax.lax.stop_gradient(_to_entries(expand, own[rows], shared[rows]))
    scores = einsum(query, cache, "rows heads entry, keys entry -> rows heads keys")
    pattern = jax.lax.stop_gradient(jax.nn.softmax(scores, where=seen))
    if (probed := sites("mla_pattern", pattern)) is pattern:
        return values
    change, latents = seen * (probed - pattern), cache[:, : expand.shape[1]]  # zeros, which carry its gradient
    moved = einsum(change, latents, "rows heads keys, keys latent -> rows heads latent")
    return values.at[rows].add(_to_values(expand, moved, own))


def causal_attention(
    query: Float[Array, "tokens heads entry"], positions: Int[Array, "tokens"], state: MLAState, latent_size: int
) -> Float[Array, "tokens heads latent"]:
    """A running softmax over blocks of the cache, so that neither memory nor rounding depends on its capacity."""
    Running = tuple[Float[Array, "tokens heads 1"], Float[Array, "tokens heads 1"], Float[Array, "tokens heads latent"]]
    keys = KEY_BLOCK if backend.platform() != "gpu" else GPU_KEY_BLOCK if len(query) > 1 else GPU_ROW_KEY_BLOCK
    run = min(keys, GPU_KEY_BLOCK)  # one long sum for a few rows would leave most of a GPU idle
    cache = jnp.pad(state.cache, ((0, -len(state.cache) % keys), (0, 0)))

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
    if len(cache) == keys and backend.platform() == "gpu":  # where the host would wait for each `cond`
        _, mass, weighted = include(empty, jnp.int32(0))
    else:
        (_, mass, weighted), _ = jax.lax.scan(step, empty, jnp.arange(0, len(cache), keys, dtype=jnp.int32))
    return weighted / mass
