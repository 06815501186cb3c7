"""The model's functions, compiled one by one so that weights can be paged between them.

Weights are arguments, so a stage compiles once for each kind of layer and shape of tile, whatever the depth.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kimi_k3 import attnres, model, moe, router
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.ops import MLPWeights

begin = jax.jit(attnres.begin, static_argnames="config")
init_layer_state = jax.jit(model.init_layer_state, static_argnums=(0, 1, 2, 3))
attend = jax.jit(model.attend, static_argnames="config", donate_argnames=("stream", "state"))
route = jax.jit(router.route, static_argnames=("config", "policy"))
prepare = jax.jit(moe.prepare, static_argnames="config")
combine = jax.jit(moe.combine, static_argnames="config", donate_argnames="stream")
dense = jax.jit(model.dense, static_argnames="config", donate_argnames="stream")
unembed = jax.jit(model.unembed)


@partial(jax.jit, static_argnames="config")
def expert(
    config: Config,
    weights: MLPWeights,
    pool: Float[Array, "pool latent"],
    rows: Int[Array, "rows"],
    shares: Float[Array, "rows"],
) -> Float[Array, "rows latent"]:
    """An expert's weighted output for some rows of a pool. Rows past the pool's end are padding."""
    return shares[:, None] * moe.expert(config, weights, pool.at[rows].get(mode="fill", fill_value=0))


@partial(jax.jit, static_argnames="config")
def replay(config: Config, routing: router.Routing, ids: Int[Array, "rows k"]) -> router.Routing:
    """Another sequence's choice of experts, weighted by this one's scores."""
    return router.Routing(ids, router.weigh(config, routing.scores, ids), routing.scores)


@partial(jax.jit, donate_argnames="pool")
def add_rows(
    pool: Float[Array, "pool latent"], rows: Int[Array, "rows"], values: Float[Array, "rows latent"]
) -> Float[Array, "pool latent"]:
    return pool.at[rows].add(values, mode="drop")


@partial(jax.jit, static_argnames="rows")
def new_pools(first: Float[Array, "tile latent"], rows: int) -> tuple[Float[Array, "pool latent"], ...]:
    """A pool of inputs that begins with `first`, and one of zeros for the sums."""
    inputs = jnp.pad(first, ((0, rows - len(first)), (0, 0)))
    return inputs, jnp.zeros(inputs.shape, jnp.promote_types(first.dtype, jnp.float32))


put_rows = jax.jit(partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)
get_rows = jax.jit(partial(jax.lax.dynamic_slice_in_dim, axis=0), static_argnums=2)


@partial(jax.jit, static_argnames="config")
def final_hidden(config: Config, weights: model.TapWeights, stream: Stream, first: int) -> Float[Array, "tile width"]:
    """The head's input from row `first` on, moved to the top; the rest is zeros, which cost the kernels nothing."""
    hidden = model.tap(config, weights, stream)
    return hidden.at[first + jnp.arange(len(hidden))].get(mode="fill", fill_value=0)


@jax.jit
def is_sound(stream: Stream, routing: router.Routing | None) -> Bool[Array, ""]:
    """A NaN among the router's scores changes the route without always reaching the stream."""
    return jnp.isfinite(stream.total).all() & (routing is None or ~jnp.isnan(routing.scores.selection).any())
