"""The programs of the reverse pass. Each takes a gradient back through a piece of a layer, which it computes again.

XLA drops what the gradient does not need of that, such as a last product.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels import Matrix
from kimi_k3.layer import Carry, before_experts, mixture_half
from kimi_k3.model import unembed
from kimi_k3.moe import ExpertOutputs, MoEWeights
from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.router import Chosen, RouterWeights, Routes, router_logits
from kimi_k3.sites import NO_SITES, Hooks, Sites
from kimi_k3.stages import Call, Inline, Stage, part, stage


class Pulled(NamedTuple):
    gradients: tuple[Any, ...]  # of each of the inputs
    kept: Any  # if the result was `Kept`


def floats_of(tree: Any) -> Any:
    """The tree with None for its integers, which have no gradient. Gradients are passed around in this form."""
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else None, tree)


@functools.cache
def pullback_of(function: Stage) -> Program:
    """The program that runs a stage or a part under `vjp`, with `hooks` as `stages.traceable` takes them.

    The stage's arguments come in three runs: static ones, constants, and the inputs whose gradients are wanted.
    `gradient` is that of the result, with None in the place of any part that has none.
    """

    def pull(statics: tuple[Any, ...], constants: Any, inputs: Any, gradient: Any, hooks: Hooks | None = None) -> Any:
        def run(floats: Any, probes: dict[str, Array]) -> Any:
            varied = jax.tree.map(lambda given, new: given if new is None else new, inputs, floats)
            sites = Sites(replace(hooks or NO_SITES.hooks, probes=probes))
            result = Inline(sites)(function, *statics, *constants, *varied)
            result, kept = result if isinstance(result, Kept) else (result, None)
            differentiated = jax.tree.map(_if_given, gradient, result, is_leaf=lambda node: node is None)
            return differentiated, (sites.seen, kept)

        _, (outline, _) = jax.eval_shape(run, floats_of(inputs), {})
        probes = {site: jnp.zeros(like.shape, like.dtype) for site, like in floats_of(outline.values).items() if like}
        _, back, (seen, kept) = jax.vjp(run, floats_of(inputs), probes, has_aux=True)
        of_inputs, of_probes = back(gradient)
        pulled = Pulled(of_inputs, kept)
        return pulled if hooks is None else (pulled, seen._replace(sound={}, gradients=of_probes))

    pull.__name__ = f"pull_{function.__name__}"
    return Program(pull, static_argnums=0)


def _if_given(gradient: Any, value: Any) -> Any:
    return None if gradient is None else value


class Kept(NamedTuple):
    """A result, and a value beside it that the pullback returns."""

    result: Any
    beside: Any


@part(mixture_half)
def around_experts(
    call: Call,
    config: Config,
    weights: MoEWeights,
    carry: Carry,
    routes: Routes,
    outputs: ExpertOutputs,
) -> Kept:
    """The mixture, given what its routed experts gave. Their input is kept."""
    latents = []

    def given(call: Call, config: Config, routes: Routes, latent_in: Array) -> ExpertOutputs:
        latents.append(latent_in)
        return outputs

    stream: Stream = mixture_half(call, config, weights, carry, Chosen(routes), given)[0]
    return Kept(stream, latents[0])


@stage(sites=["latent_in"])
def to_experts(config: Config, weights: MoEWeights, mlp_in: Array, sites: Sites = NO_SITES) -> tuple[Array, Array]:
    """What the routed experts are given: their input, and the router's logits."""

    def only_logits(call: Call, config: Config, router: RouterWeights, x: Array) -> Routes:
        return Routes(None, None, call(router_logits, router, x))

    routes, latent_in, _ = before_experts(Inline(sites), config, replace(weights, shared=None), mlp_in, only_logits)
    return latent_in, routes.logits


@compiled()
def zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, floats_of(tree))


@compiled()
def add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


@compiled(donate_argnames="total")
def add_unembedded(total: Array | None, head: Matrix, of_logits: Float[Array, "rows tokens"]) -> Array:
    """Add what a slice of the vocabulary gives to the gradient of the head's input. The head is linear."""
    zeros = jnp.zeros((len(of_logits), head.shape[1]), jnp.float32)
    [gradient] = jax.vjp(functools.partial(unembed, head), zeros)[1](of_logits)
    return gradient if total is None else total + gradient
