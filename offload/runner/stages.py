"""The model's functions, compiled one by one so that weights can be paged between them.

Weights are arguments, so a stage compiles once for each kind of layer and shape of chunk, whatever the depth.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimi_k3 import attnres, kda, model, moe, router, vision
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.ops import widen

# A GPU's kernels are otherwise chosen by timing them, and another choice rounds differently.
SAME_KERNELS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
stage = partial(jax.jit, compiler_options=SAME_KERNELS if sys.platform == "linux" else None)

begin = stage(attnres.begin, static_argnames="config")
init_layer_state = stage(model.init_layer_state, static_argnums=(0, 1, 2, 3))
attend = stage(model.attend, static_argnames="config", donate_argnames=("stream", "state"))
route = stage(router.route, static_argnames=("config", "policy"))
prepare = stage(moe.prepare, static_argnames="config")
combine = stage(moe.combine, static_argnames="config", donate_argnames="stream")
dense = stage(model.dense, static_argnames="config", donate_argnames="stream")
unembed = stage(model.unembed)
embed_patches = stage(vision.embed)
vision_block = stage(vision.block, static_argnames="config", donate_argnames="x")
project = stage(vision.project, static_argnames="config")
copy = stage(partial(jax.tree.map, jnp.copy))


@partial(stage, static_argnames="config")
def experts(config: Config, group: list[Packed], z: Float[Array, "1 latent"]) -> list[Float[Array, "1 latent"]]:
    """Barriers keep XLA from fusing one expert with another, so each has the bits that it has alone."""
    apart = jax.lax.optimization_barrier if group[1:] else lambda values: values
    return [apart(moe.expert(config, packed.unpack(), own)) for packed, own in (apart((one, z)) for one in group)]


@partial(stage, donate_argnames="memory")
def repeat_step(memory: kda.Memory, terms: kda.Terms) -> kda.Memory:
    return kda.recurrent(memory, terms)[0]


@partial(stage, static_argnames="config")
def replay(config: Config, routing: router.Routing, ids: Int[Array, "rows k"]) -> router.Routing:
    """Another sequence's choice of experts, weighted by this one's scores."""
    return router.Routing(ids, router.weigh(config, routing.scores, ids), routing.scores)


@stage
def weighted_sum(
    outputs: list[Float[Array, "1 latent"]], weights: Float[Array, "1 k"]
) -> tuple[Float[Array, "1 latent"], Float[Array, "1 k"]]:
    """The weighted sum of a token's experts, and the norm of each term.

    They are added one by one, so that further terms with a weight of zero change no bit.
    """
    terms = [jnp.where(weight != 0, weight * widen(y), 0) for y, weight in zip(outputs, weights[0], strict=True)]
    return sum(terms[1:], terms[0]), jnp.linalg.norm(jnp.stack(terms, axis=1), axis=-1).astype(jnp.float32)


class Pieces(NamedTuple):
    """For each piece, the rows of the pool that meet an expert, and their weights. Padding lies past the pool's end."""

    rows: Any
    weights: Any


class Sums(NamedTuple):
    totals: Float[Array, "pool latent"]
    norms: Float[Array, "pieces rows"] | None  # of each term, for a trace
    done: Int[Array, ""]  # pieces


@partial(stage, static_argnames=("rows", "with_norms"))
def new_pools(
    first: Float[Array, "chunk latent"], pieces: Pieces, rows: int, with_norms: bool
) -> tuple[Float[Array, "pool latent"], Sums]:
    """A pool of inputs that begins with `first`, and empty sums."""
    inputs = jnp.pad(first, ((0, rows - len(first)), (0, 0)))
    norms = jnp.zeros(pieces.rows.shape, jnp.float32) if with_norms else None
    return inputs, Sums(jnp.zeros_like(widen(inputs)), norms, jnp.int32(0))


@partial(stage, static_argnames="config", donate_argnames="sums")
def add_piece(config: Config, packed: Packed, inputs: Float[Array, "pool latent"], pieces: Pieces, sums: Sums) -> Sums:
    """Put the next piece through its expert."""
    rows, weights = pieces.rows[sums.done], pieces.weights[sums.done]
    terms = weights[:, None] * moe.expert(config, packed.unpack(), inputs.at[rows].get(mode="fill", fill_value=0))
    norms = sums.norms
    if norms is not None:
        lengths = jnp.linalg.norm(terms, axis=-1).astype(norms.dtype)
        norms = jax.lax.dynamic_update_index_in_dim(norms, lengths, sums.done, axis=0)
    return Sums(sums.totals.at[rows].add(terms, mode="drop"), norms, sums.done + 1)


put_rows = stage(partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)
get_rows = stage(partial(jax.lax.dynamic_slice_in_dim, axis=0), static_argnums=2)


@partial(stage, donate_argnames="pool")
def put_columns(pool: Float[Array, "pool columns"], parts: list[Any], start: Int[Array, ""]) -> Array:
    """Write `parts` side by side into the pool from row `start`, converted to the pool's type."""
    rows = jnp.concatenate([part.astype(pool.dtype) for part in parts], axis=1)
    return jax.lax.dynamic_update_slice_in_dim(pool, rows, start, axis=0)


@partial(stage, static_argnums=(2, 3, 4))
def get_columns(pool: Float[Array, "pool all"], start: Int[Array, ""], rows: int, columns: int, dtype: str) -> Array:
    return jax.lax.dynamic_slice_in_dim(pool, start, rows)[:, :columns].astype(dtype)


@partial(stage, static_argnames="config")
def final_hidden(config: Config, weights: model.TapWeights, stream: Stream, first: int) -> Float[Array, "chunk width"]:
    """The head's input from row `first` on, moved to the top; the rest is zeros, which cost the kernels nothing."""
    hidden = model.tap(config, weights, stream)
    return hidden.at[first + jnp.arange(len(hidden))].get(mode="fill", fill_value=0)


@stage
def first_non_finite(
    first: Int[Array, ""], layer: Int[Array, ""], values: Float[Array, "rows size"], scores: Array | None = None
) -> Int[Array, ""]:
    """The first layer with a non-finite value, or -1. A NaN among the router's scores may not reach the stream."""
    sound = jnp.isfinite(values).all() & (scores is None or ~jnp.isnan(scores).any())
    return jnp.where(sound | (first >= 0), first, layer)
