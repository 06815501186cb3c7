"""The programs of the reverse pass. Each takes a gradient back through a piece of a layer, which it computes again.

XLA drops what the gradient does not need of that, such as a last product.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.layer import Carry, after_experts, before_experts, mixture_half
from kimi_k3.moe import ExpertOutputs, MoEWeights, prepare
from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.offload.runner.learned import Learned, Places, added, at_places, with_arrays
from kimi_k3.router import Chosen, Routes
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
    `gradient` is that of the result, with None in the place of any part that has none. `of_reads` has that of any site
    which a later stage's edit has read. `places` and `sums` are as `Learned.run` gives them, for the constants and
    the hooks.
    """

    def pullback(
        statics: tuple[Any, ...],
        constants: Any,
        inputs: Any,
        gradient: Any,
        hooks: Hooks | None = None,
        of_reads: dict[str, Array] | None = None,
        places: Places = (),
        sums: Sequence[Array] = (),
    ) -> Any:
        def run(floats: Any, probes: dict[str, Array], arrays: list[Array]) -> Any:
            varied = jax.tree.map(lambda given, new: given if new is None else new, inputs, floats)
            fixed, given_hooks = with_arrays((constants, hooks), places, arrays)
            sites = Sites(replace(given_hooks or NO_SITES.hooks, probes=probes))
            result = Inline(sites)(function, *statics, *fixed, *varied)
            result, kept = result if isinstance(result, Kept) else (result, None)
            differentiated = jax.tree.map(_if_given, gradient, result, is_leaf=lambda node: node is None)
            return (differentiated, {site: sites.seen.values[site] for site in of_reads or ()}), (sites.seen, kept)

        arrays = at_places((constants, hooks), places)
        _, (outline, _) = jax.eval_shape(run, floats_of(inputs), {}, arrays)
        captured = floats_of({site: like for site, like in outline.values.items() if hooks and site in hooks.capture})
        probes = {site: jnp.zeros(like.shape, like.dtype) for site, like in captured.items() if like}
        _, back, (seen, kept) = jax.vjp(run, floats_of(inputs), probes, arrays, has_aux=True)
        of_inputs, of_probes, of_arrays = back((gradient, of_reads or {}))
        pulled = Pulled(of_inputs, kept)
        result = pulled if hooks is None else (pulled, seen._replace(sound={}, gradients=of_probes))
        return result, added(sums, of_arrays)

    pullback.__name__ = f"pull_{function.__name__}"
    return Program(pullback, static_argnames=("statics", "places"), donate_argnames="sums")


def pull(
    learned: Learned,
    function: Stage,
    statics: tuple[Any, ...],
    constants: tuple[Any, ...],
    inputs: tuple[Any, ...],
    gradient: Any,
    hooks: Hooks | None = None,
    of_reads: dict[str, Array] | None = None,
) -> Any:
    """Run its pullback, and add to the gradients of the learned arrays among the constants and the hooks."""
    program = functools.partial(pullback_of(function), statics, constants, inputs, gradient, hooks, of_reads)
    return learned.run((constants, hooks), program)


def _if_given(gradient: Any, value: Any) -> Any:
    return None if gradient is None else value


class Kept(NamedTuple):
    """A result, and a value beside it that the pullback returns."""

    result: Any
    beside: Any


@part(before_experts, after_experts)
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
    """`prepare`, without the shared experts."""
    return prepare(config, replace(weights, shared=None), mlp_in, sites)


@compiled()
def zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, floats_of(tree))


@compiled()
def add(*trees: Any) -> Any:
    return jax.tree.map(lambda first, *others: sum(others, first), *trees)
