"""Gated multi-head latent attention, without positions.

Only each token's latent is cached. The matrix that would expand latents into keys is applied to the
query, and the one for values is applied after the weighted sum.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, backend, cpu_rows, matmul, matmul_by_head, matmuls
from kimi_k3.ops import einsum, rms_norm, tuned, widen
from kimi_k3.sites import NO_SITES, Sites

KEY_BLOCK = 128
GPU_KEY_BLOCK, GPU_ROW_KEY_BLOCK = 512, 8192  # on a GPU, a step of the loop costs more than 128 keys
LATENT_EPS = 1e-6  # whatever the config says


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
    to_key, to_value = range(sizes.key_size), range(sizes.key_size, sizes.key_size + sizes.value_size)
    query = jnp.concatenate([matmul_by_head(own, weights.expand, to_key, transposed=True), shared], axis=-1)
    kernel, definition = (partial(f, latent_size=sizes.latent_size) for f in (_attention_kernel, causal_attention))
    attended = tuned(weights.output.kernels, kernel, definition, query, positions, state)
    if sites.wants("mla_pattern"):
        attended = _show_pattern(sites, query, positions, widen(cache), attended)
    values = valid[:, None] * matmul_by_head(attended, weights.expand, to_value).reshape(len(valid), -1)
    if projected.gate is not None:
        values *= jax.nn.sigmoid(widen(projected.gate))
    values = sites("attn_heads", values.reshape(len(valid), sizes.heads, -1)).reshape(values.shape)
    return jnp.where(state.length > len(cache), jnp.nan, values), state  # a full cache must not pass for a result


def _show_pattern(
    sites: Sites,
    query: Float[Array, "tokens heads entry"],
    positions: Int[Array, "tokens"],
    cache: Float[Array, "keys entry"],
    attended: Float[Array, "tokens heads latent"],
) -> Float[Array, "tokens heads latent"]:
    """Attention never holds all its weights, so they are computed again for the rows that were asked for."""
    rows = sites.hooks.queries
    seen = jnp.arange(len(cache)) <= positions[rows, None, None]
    scores = einsum(query[rows], cache, "rows heads entry, keys entry -> rows heads keys")
    pattern = jax.lax.stop_gradient(jax.nn.softmax(scores, where=seen))
    if (probed := sites("mla_pattern", pattern)) is pattern:
        return attended
    change, latents = seen * (probed - pattern), cache[:, : attended.shape[-1]]  # zeros, which carry its gradient
    return attended.at[rows].add(einsum(change, latents, "rows heads keys, keys latent -> rows heads latent"))


def _attention_kernel(kernels: str, query: Array, positions: Array, state: MLAState, latent_size: int) -> Array:
    return cpu_rows.attend(kernels, query, state.cache, positions[0], state.length, latent_size)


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
    (_, mass, weighted), _ = jax.lax.scan(step, empty, jnp.arange(0, len(cache), keys, dtype=jnp.int32))
    return weighted / mass
