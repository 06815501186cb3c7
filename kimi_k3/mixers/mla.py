"""Gated multi-head latent attention, without positions.

A token's entry in the cache is its normalised latent, and then a key that all heads share.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels, Matrix, matmul, matmuls
from kimi_k3.mixers.cache import KEY_BLOCK, CacheState, keys_of
from kimi_k3.mixers.interface import Mixer, State, States, Workspace
from kimi_k3.mixers.latents import GPU_KEY_BLOCK, MOST_SCORES, attend_keys, show_pattern
from kimi_k3.ops import rms_norm, widen
from kimi_k3.segments import Segments
from kimi_k3.sites import Sites
from kimi_k3.tensor_specs import Scope

LATENT_EPS = 1e-6  # whatever the config says


class Projected(NamedTuple):
    entries: Float[Array, "tokens entry"]  # for the cache
    query: Float[Array, "tokens heads*size"]
    gate: Float[Array, "tokens heads*value"] | None


@register_dataclass
@dataclass(frozen=True)
class MLAWeights(Mixer):
    name = "mla"
    site_names: ClassVar[tuple[str, ...]] = ("mla_pattern",)

    query_down: Matrix | None
    query_norm: Float[Array, "rank"] | None
    query: Matrix
    compress: Matrix  # to the latent and the shared key
    latent_norm: Float[Array, "latent"]
    expand: Matrix  # from the latent to each head's key and value
    gate: Matrix | None
    output: Matrix

    def project(self, config: Config, x: Float[Array, "tokens width"]) -> Any:
        return self.project_latents(config, x)[0]

    @jax.named_scope("mla")
    def project_latents(
        self, config: Config, x: Float[Array, "tokens width"]
    ) -> tuple[Projected, Float[Array, "tokens rank"]]:
        """Also returns the query's latent, after its norm."""
        kernels = self.output.kernels
        compressed, query, gate = matmuls(x, self.compress, self.query_down or self.query, self.gate)
        query_latent = x
        if self.query_norm is not None:
            query_latent = rms_norm(query, self.query_norm, LATENT_EPS, kernels)
            query = matmul(query_latent, self.query)
        latent, shared_key = jnp.split(compressed, [config.mla.latent_size], axis=-1)
        latent = rms_norm(latent, self.latent_norm, LATENT_EPS, kernels)
        return Projected(jnp.concatenate([latent, shared_key], axis=-1), query, gate), query_latent

    def attend(
        self, config: Config, projected: Any, segments: Segments, states: States, sites: Sites
    ) -> tuple[Float[Array, "tokens heads*value"], States]:
        return self.attend_among(config, projected, segments, states, sites, kept=None)

    @jax.named_scope("mla")
    def attend_among(
        self,
        config: Config,
        projected: Projected,
        segments: Segments,
        states: States,
        sites: Sites,
        kept: Int[Array, "tokens k"] | None,
    ) -> tuple[Float[Array, "tokens heads*value"], States]:
        """With `kept`, each row attends to only those positions."""
        sizes, rows, kernels = config.mla, segments.rows, self.output.kernels
        keys = keys_of(projected.entries, segments, states, kernels)._replace(kept=kept)
        query = widen(projected.query).reshape(rows, sizes.heads, -1)
        per_head, shared = jnp.split(query * query.shape[-1] ** -0.5, [sizes.key_size], axis=-1)
        values = attend_keys(self.expand, self.latent_norm, per_head, shared, segments, keys)
        if sites.wants("mla_pattern"):
            values = show_pattern(sites, self.expand, per_head, shared, segments, keys, values)
        values = values.reshape(rows, -1)
        if projected.gate is not None:
            values *= jax.nn.sigmoid(widen(projected.gate))
        values = segments.without_padding(values)
        values = sites("attn_heads", values.reshape(rows, sizes.heads, -1)).reshape(values.shape)
        if states:
            values = jnp.where(keys.overflows(segments)[:, None], jnp.nan, values)
        return values, keys.after(segments, kernels)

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
    def init_state(config: Config, capacity: int, dtype: np.dtype[Any]) -> State:
        return CacheState.empty(capacity, _entry_size(config), dtype)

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
