"""The latent mixture of experts, cut into the stages between which weights can be paged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, matmul, matmuls
from kimi_k3.ops import MLPWeights, activate, gated, mlp, rms_norm, widen
from kimi_k3.router import RouterWeights, Routes
from kimi_k3.sites import NO_SITES, Sites, has_changed, where_changed
from kimi_k3.stages import Call, stage


@register_dataclass
@dataclass(frozen=True)
class MoEWeights:
    """All of a mixture but its routed experts. A model without a latent has no `down`, `norm` or `up`."""

    router: RouterWeights
    down: Matrix | None
    norm: Float[Array, "latent"] | None
    up: Matrix | None
    shared: MLPWeights | None


class ExpertOutputs(NamedTuple):
    """Of the routed experts."""

    sums: list[Float[Array, "tokens latent"]]  # weighted: one for each engine that applied some of them
    each: Float[Array, "tokens k latent"] | None = None  # before their weights; needed only for the site `expert_out`


@stage(sites=["latent_in", "shared_out"])
@jax.named_scope("prepare")
def prepare(
    config: Config, weights: MoEWeights, x: Float[Array, "tokens width"], sites: Sites = NO_SITES
) -> tuple[Float[Array, "tokens latent"], Float[Array, "tokens width"]]:
    """The routed experts' input, and the shared experts' output: the work that needs no routed expert."""
    shared = weights.shared
    z, *inner = matmuls(x, weights.down, *((shared.gate, shared.up) if shared else ()))
    z = sites("latent_in", x if z is None else z)
    return z, sites("shared_out", matmul(activate(config, *inner), shared.down)) if shared else jnp.zeros_like(x)


@jax.named_scope("expert")
def expert(config: Config, weights: MLPWeights, z: Float[Array, "tokens latent"]) -> Float[Array, "tokens latent"]:
    return widen(mlp(config, weights, z))


def expert_hidden(
    config: Config, weights: MLPWeights, z: Float[Array, "tokens latent"]
) -> Float[Array, "tokens inner"]:
    """The first part of `expert`."""
    return widen(gated(config, weights, z))


def expert_down(config: Config, weights: MLPWeights, h: Float[Array, "tokens inner"]) -> Float[Array, "tokens latent"]:
    """And the second."""
    return widen(matmul(h, weights.down))


@stage(sites=["expert_hidden"])
def show_hidden(
    hidden: Float[Array, "tokens k inner"], sites: Sites = NO_SITES
) -> tuple[Float[Array, "tokens k inner"], Bool[Array, "tokens"]]:
    """Also returns the tokens for which an edit has changed it."""
    after = sites("expert_hidden", hidden)
    return after, has_changed(hidden, after)


@stage(sites=["expert_hidden"])
def from_hidden(
    routes: Routes,
    outputs: ExpertOutputs,
    is_changed: Bool[Array, "tokens"],
    each: Float[Array, "tokens k latent"],
    sites: Sites = NO_SITES,
) -> ExpertOutputs:
    """`each` is made of the edited `expert_hidden`. The tokens for which that is unchanged keep their bits."""
    total = sum(outputs.sums[1:], outputs.sums[0])
    total = where_changed(is_changed, sites.by_token(_weighted_sum, each, routes.weights), total)
    return ExpertOutputs([total], None if outputs.each is None else where_changed(is_changed, each, outputs.each))


@stage(sites=["expert_out"])
def add_experts(routes: Routes, outputs: ExpertOutputs, sites: Sites = NO_SITES) -> Float[Array, "tokens latent"]:
    """The routed experts' weighted sum. It is made again for the rows in which an edit changed an expert's output."""
    total = sum(outputs.sums[1:], outputs.sums[0])
    if outputs.each is None:
        return total
    return sites.redone("expert_out", total, outputs.each, _weighted_sum, routes.weights)


def _weighted_sum(each: Float[Array, "tokens k latent"], weights: Float[Array, "tokens k"]) -> Array:
    return jnp.sum(weights[..., None] * each, axis=1)


@stage(sites=["latent_out", "mlp_out", "block_sum"], overwrites=["stream"])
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


@stage(sites=["mlp_out", "block_sum"], overwrites=["stream"])
@jax.named_scope("dense")
def dense(
    config: Config, weights: MLPWeights, stream: Stream, x: Float[Array, "tokens width"], sites: Sites = NO_SITES
) -> Stream:
    """The second half of a layer that has no experts."""
    return end_layer(stream, mlp(config, weights, x), sites)


def end_layer(stream: Stream, update: Float[Array, "tokens width"], sites: Sites) -> Stream:
    return replace(stream, total=sites("block_sum", stream.total + sites("mlp_out", update)))


@register_dataclass
@dataclass(frozen=True)
class InMemory:
    """A layer's routed experts, stacked along a leading axis."""

    weights: MLPWeights | None

    def __call__(self, call: Call, config: Config, routes: Routes, z: Float[Array, "tokens latent"]) -> ExpertOutputs:
        return call(apply_in_memory, config, self.weights, routes, z)


@stage(sites=["expert_hidden"])
def apply_in_memory(
    config: Config, experts: MLPWeights, routes: Routes, z: Float[Array, "tokens latent"], sites: Sites = NO_SITES
) -> ExpertOutputs:
    outputs = _whole_experts(config, experts, routes, z)
    if not sites.wants("expert_hidden"):
        return outputs

    def by_choice(function: Callable[..., Array], inputs: Float[Array, "tokens k size"]) -> Array:
        def of_token(token: tuple[Array, Array]) -> Array:
            ids, rows = token
            chosen = jax.tree.map(lambda stacked: stacked[ids], experts)
            return jax.vmap(partial(function, config))(chosen, rows[:, None].astype(z.dtype))[:, 0]

        return jax.lax.map(jax.checkpoint(of_token), (routes.ids, inputs))

    hidden, is_changed = show_hidden(by_choice(expert_hidden, jnp.repeat(z[:, None], routes.ids.shape[1], 1)), sites)
    if not sites.changes("expert_hidden"):
        return outputs
    return from_hidden(routes, outputs, is_changed, by_choice(expert_down, hidden), sites)


def _whole_experts(
    config: Config, experts: MLPWeights, routes: Routes, z: Float[Array, "tokens latent"]
) -> ExpertOutputs:
    """A few tokens gather the experts that they chose.

    Many tokens go through every expert, with a weight of zero where it was not chosen, which keeps shapes static.
    """
    if routes.ids.size < config.moe.experts:
        chosen = jax.tree.map(lambda stacked: stacked[routes.ids], experts)
        each = jax.vmap(jax.vmap(partial(expert, config), (0, None)))(chosen, z[:, None])[:, :, 0]
        return ExpertOutputs([_weighted_sum(each, routes.weights)], each)
    chose = routes.ids == jnp.arange(config.moe.experts)[:, None, None]
    shares = jnp.sum(chose * routes.weights, axis=-1, keepdims=True)
    every = jax.vmap(partial(expert, config), (0, None))(experts, z)
    return ExpertOutputs([jnp.sum(shares * every, axis=0)], every[routes.ids, jnp.arange(len(z))[:, None]])
