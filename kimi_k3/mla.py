"""Gated multi-head latent attention, without positions.

Only each token's latent is cached. The matrix that would expand latents into keys is applied to the
query, and the one for values is applied after the weighted sum.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, backend, matmul
from kimi_k3.kernels.plain import multiply_by_head
from kimi_k3.ops import einsum, rms_norm, widen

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


@jax.named_scope("mla")
def mla(
    config: Config, weights: MLAWeights, x: Float[Array, "tokens width"], valid: Bool[Array, "tokens"], state: MLAState
) -> tuple[Float[Array, "tokens width"], MLAState]:
    """Tokens that are not `valid` come last. They leave the state alone and give zeros."""
    sizes = config.mla
    latent, shared_key = jnp.split(matmul(x, weights.compress), [sizes.latent_size], axis=-1)
    entries = jnp.concatenate([rms_norm(latent, weights.latent_norm, LATENT_EPS), shared_key], axis=-1)
    positions = state.length + jnp.arange(len(x), dtype=jnp.int32)
    cache = state.cache.at[jnp.where(valid, positions, len(state.cache))].set(entries, mode="drop")
    state = MLAState(cache, state.length + valid.sum(dtype=jnp.int32))

    query = x
    if weights.query_down is not None and weights.query_norm is not None:
        query = rms_norm(matmul(x, weights.query_down), weights.query_norm, LATENT_EPS)
    query = widen(matmul(query, weights.query)).reshape(len(x), sizes.heads, -1)
    own, shared = jnp.split(query * query.shape[-1] ** -0.5, [sizes.key_size], axis=-1)

    to_key, to_value = range(sizes.key_size), range(sizes.key_size, sizes.key_size + sizes.value_size)
    absorbed = multiply_by_head(own, weights.expand, to_key, transposed=True)
    attended = causal_attention(jnp.concatenate([absorbed, shared], axis=-1), positions, state, sizes.latent_size)
    values = multiply_by_head(attended, weights.expand, to_value)

    values = valid[:, None] * values.reshape(len(x), -1)
    if weights.gate is not None:
        values *= jax.nn.sigmoid(widen(matmul(x, weights.gate)))
    output = matmul(values.astype(x.dtype), weights.output)
    return jnp.where(state.length > len(cache), jnp.nan, output), state  # a full cache must not pass for a result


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
