"""The latent mixture of experts, cut into the stages between which weights can be paged."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, matmul, matmuls
from kimi_k3.ops import MLPWeights, activate, mlp, rms_norm, widen
from kimi_k3.router import RouterWeights, Routing
from kimi_k3.sites import NO_SITES, Sites, redone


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
    config: Config, weights: MoEWeights, x: Float[Array, "tokens width"], sites: Sites = NO_SITES
) -> tuple[Float[Array, "tokens latent"], Float[Array, "tokens width"]]:
    """The routed experts' input, and the shared experts' output: the work that needs no routed expert."""
    shared = weights.shared
    z, *inner = matmuls(x, weights.down, *((shared.gate, shared.up) if shared else ()))
    output = sites("shared_out", matmul(activate(config, *inner), shared.down)) if shared else jnp.zeros_like(x)
    return sites("latent_in", x if z is None else z), output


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
    sites: Sites = NO_SITES,
) -> Stream:
    """Add the mixture's output to the stream, given the weighted sum `y` of the routed experts."""
    y = sites("latent_out", y)
    if weights.norm is not None:
        y = rms_norm(y, weights.norm, config.eps, stream.kernels)
    y = y.astype(shared.dtype)
    return end_layer(stream, (y if weights.up is None else matmul(y, weights.up)) + shared, sites)


def end_layer(stream: Stream, update: Float[Array, "tokens width"], sites: Sites) -> Stream:
    return replace(stream, total=sites("block_sum", stream.total + sites("mlp_out", update)))


def visit_experts(
    y: Float[Array, "tokens latent"],
    outputs: Float[Array, "tokens k latent"],
    weights: Float[Array, "tokens k"],
    sites: Sites = NO_SITES,
) -> Float[Array, "tokens latent"]:
    """`y` is the weighted sum of these outputs, which a plain run never holds apart. Returns it after their site."""
    return redone(y, outputs, sites("expert_out", outputs), lambda new: jnp.sum(weights[..., None] * new, axis=1))


def weighted_sum(
    config: Config, experts: MLPWeights, routing: Routing, z: Float[Array, "tokens latent"], sites: Sites = NO_SITES
) -> Float[Array, "tokens latent"]:
    """The routed experts' sum when all are in memory, stacked along a leading axis.

    A few tokens gather the experts that they chose. Many tokens go through every expert, with a weight
    of zero where it was not chosen, which keeps shapes static.
    """
    if routing.ids.size < config.moe.experts:
        chosen = jax.tree.map(lambda stacked: stacked[routing.ids], experts)
        outputs = jax.vmap(jax.vmap(partial(expert, config), (0, None)))(chosen, z[:, None])[:, :, 0]
        return visit_experts(jnp.sum(routing.weights[..., None] * outputs, axis=1), outputs, routing.weights, sites)
    chose = routing.ids == jnp.arange(config.moe.experts)[:, None, None]
    shares = jnp.sum(chose * routing.weights, axis=-1, keepdims=True)
    every = jax.vmap(partial(expert, config), (0, None))(experts, z)
    outputs = every[routing.ids, jnp.arange(len(z))[:, None]]
    return visit_experts(jnp.sum(shares * every, axis=0), outputs, routing.weights, sites)
