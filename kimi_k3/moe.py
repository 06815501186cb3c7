"""The latent mixture of experts, cut into the stages between which weights can be paged."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.ops import MLPWeights, mlp, rms_norm, widen
from kimi_k3.router import RouterWeights, Routing


@register_dataclass
@dataclass(frozen=True)
class MoEWeights:
    """All of a mixture but its routed experts. A model without a latent has no `down`, `norm` or `up`."""

    router: RouterWeights
    down: Matrix | None
    norm: Float[Array, "latent"] | None
    up: Matrix | None
    shared: MLPWeights | None


@jax.named_scope("prepare")
def prepare(
    config: Config, weights: MoEWeights, x: Float[Array, "tokens width"]
) -> tuple[Float[Array, "tokens latent"], Float[Array, "tokens width"]]:
    """The routed experts' input, and the shared experts' output: the work that needs no routed expert."""
    z = x if weights.down is None else matmul(x, weights.down)
    return z, jnp.zeros_like(x) if weights.shared is None else mlp(config, weights.shared, x)


@jax.named_scope("expert")
def expert(config: Config, weights: MLPWeights, z: Float[Array, "tokens latent"]) -> Float[Array, "tokens latent"]:
    return widen(mlp(config, weights, z))


@jax.named_scope("combine")
def combine(
    config: Config,
    weights: MoEWeights,
    stream: Stream,
    y: Float[Array, "tokens latent"],
    shared: Float[Array, "tokens width"],
) -> Stream:
    """Add the mixture's output to the stream, given the weighted sum `y` of the routed experts."""
    if weights.norm is not None:
        y = rms_norm(y, weights.norm, config.eps)
    y = y.astype(shared.dtype)
    return stream.add((y if weights.up is None else matmul(y, weights.up)) + shared)


def weighted_sum(
    config: Config, experts: MLPWeights, routing: Routing, z: Float[Array, "tokens latent"]
) -> Float[Array, "tokens latent"]:
    """The routed experts' sum when all are in memory, stacked along a leading axis.

    A few tokens gather the experts that they chose. Many tokens go through every expert, with a weight
    of zero where it was not chosen, which keeps shapes static.
    """
    if routing.ids.size < config.moe.experts:
        chosen = jax.tree.map(lambda stacked: stacked[routing.ids], experts)
        outputs = jax.vmap(jax.vmap(partial(expert, config), (0, None)))(chosen, z[:, None])[:, :, 0]
        return jnp.sum(routing.weights[..., None] * outputs, axis=1)
    chose = routing.ids == jnp.arange(config.moe.experts)[:, None, None]
    shares = jnp.sum(chose * routing.weights, axis=-1, keepdims=True)
    return jnp.sum(shares * jax.vmap(partial(expert, config), (0, None))(experts, z), axis=0)
