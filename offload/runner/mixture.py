"""Running `mixture_half` for all the groups of a pass, so that each expert is brought in once for them all."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels.formats import STATIC
from kimi_k3.layer import Carry, after_experts, before_experts, mixture_half
from kimi_k3.moe import ExpertOutputs, MoEWeights
from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.experts.routed import Applied, RoutedExperts
from kimi_k3.offload.runner.finite_check import SoFar, first_non_finite
from kimi_k3.offload.runner.forecasts import prefetch
from kimi_k3.offload.runner.routing import EachPolicy, OnePolicy, by_policy, choose, note_routes
from kimi_k3.ops import MLPWeights
from kimi_k3.router import Routes, TopK
from kimi_k3.sites import NO_SITES, Sites
from kimi_k3.stages import Call, Stage, part, stage


def run_mixture(layer: int, block: LeasedBlock, calls: list[GroupCall], context: Context) -> None:
    stack = context.weights.stack_of(layer)
    lent = dict.fromkeys(member.chunk.routes_from for call in calls for member in call.live if member.chunk.routes_from)
    paged, routers = [], []
    for call in calls:
        router = None if lent else _joined_router(context.weights.config, call)
        if router and stack and _can_use_stack(context.weights.config, call):
            _run_on_stack(call, block, router, stack, context)
        else:
            paged.append(call)
            previous = context.activations[call.group].previous_mlp_in
            routers.append(router or EachPolicy(previous, lent, context.weights.index, context.states))
    if paged or context.data_parallel:  # other devices may have rows for this one's experts
        EveryGroup(layer, paged, context).run(block, routers)


def _joined_router(config: Config, call: GroupCall) -> OnePolicy | None:
    """If the group's routing can be in one program with its other stages. Not a policy that is for this layer alone."""
    if not call.joins or call.touches("lookahead_ids") or len(by_policy(call.live, call.layer)) > 1:
        return None
    spec = call.live[0].chunk.sequence.spec
    if spec.first_state or (spec.by_layer and not isinstance(spec.policy_in(call.layer), TopK)):
        return None
    return OnePolicy.of(config, call, call.live, call.layer)


class EveryGroup:
    """The `call` that runs each step of the half for every group before the next. Each value has an item for each."""

    def __init__(self, layer: int, calls: list[GroupCall], context: Context) -> None:
        self._layer = layer
        self._calls = calls
        self._context = context

    def run(self, block: Any, routers: Any) -> None:
        """Each group takes its own form of the weights from the `block`."""
        streams: Any = (carry.stream.without_bank() for carry in self._carries())
        inputs = (carry.mlp_in for carry in self._carries())
        experts: Any = self._apply_experts
        mixture_half(self, self._context.weights.config, block, Carry(streams, inputs), routers, experts)

    def __call__(self, step: Stage, *arguments: Any) -> Any:
        ways: dict[Stage, Call] = {before_experts: self._before_experts, after_experts: self._after_experts}
        return ways[step](*arguments)

    def _before_experts(
        self, config: Config, block: LeasedBlock, inputs: Iterable[Array], routers: list[Any]
    ) -> tuple[list[Any], list[Array], Iterator[Array]]:
        activations = self._context.activations
        routes, latents = [], []
        arriving = self._context.weights.between(activations.visit(inputs))
        for call, router, mlp_in in zip(self._calls, routers, arriving, strict=True):
            weights = call.group.weights(block)
            if call.group.cpu.shared:
                weights = replace(weights, shared=None)
            if isinstance(router, OnePolicy):
                chosen, latent_in, shared_out = call(route_and_prepare, config, weights, mlp_in, router)
            else:
                chosen, latent_in, shared_out = before_experts(call, config, weights, mlp_in, router)
            activations.put(call.group, activations[call.group]._replace(shared_out=shared_out))
            routes.append(chosen)
            latents.append(latent_in)
        return routes, latents, (carry.shared_out for carry in self._carries())

    def _apply_experts(self, _: Call, config: Config, routes: list[Any], latents: list[Array]) -> Iterator[Applied]:
        experts = RoutedExperts(self._layer, self._calls, routes, latents, self._context)  # the reads start here
        prefetch(self._layer + 1, self._calls, self._context)
        return experts.apply()

    def _after_experts(
        self,
        config: Config,
        block: LeasedBlock,
        streams: Iterable[Stream],
        _: list[Any],
        results: Iterator[Applied],
        shared_outs: Iterable[Array],
    ) -> None:
        """The results have the routes as they were read."""
        activations, check = self._context.activations, self._context.check
        arriving = activations.visit(zip(streams, shared_outs, strict=True))
        for call, (stream, shared_out), applied in zip(self._calls, arriving, results, strict=True):
            if applied.shared_from_cpu is not None:
                shared_out = applied.shared_from_cpu
                shared_out = call(visit_shared, shared_out) if call.touches("shared_out") else shared_out
            routes = applied.routes
            if call.joins and applied.outputs.each is None:
                routes = Routes(None, None, routes.logits)  # or the program would follow k
            arguments = call.group.weights(block), stream, routes, applied.outputs, shared_out
            stream, first = call(checked_after_experts, config, *arguments, check.so_far(self._layer, call.group))
            check.note(call.group, first)
            activations.end_layer(call.group, stream)

    def _carries(self) -> Iterator[Carry]:
        """Each is looked up when it is needed, so that no list holds arrays that stages have replaced."""
        return (self._context.activations[call.group] for call in self._calls)


@part(choose, before_experts)
def route_and_prepare(call: Call, config: Config, weights: MoEWeights, mlp_in: Array, router: OnePolicy) -> Any:
    """`before_experts`, with its router's sites."""
    return before_experts(call, config, weights, mlp_in, router)


@stage(sites=["shared_out"])
def visit_shared(output: Float[Array, "rows width"], sites: Sites = NO_SITES) -> Float[Array, "rows width"]:
    return sites("shared_out", output)


@part(after_experts, overwrites=["stream"])
def checked_after_experts(
    call: Call,
    config: Config,
    weights: MoEWeights,
    stream: Stream,
    routes: Routes,
    outputs: ExpertOutputs,
    shared_out: Float[Array, "rows width"],
    so_far: SoFar,
) -> tuple[Stream, Int[Array, "rows"]]:
    stream = call(after_experts, config, weights, stream, routes, outputs, shared_out)
    return stream, call(first_non_finite, so_far, stream.total, (routes.logits, weights.router.bias))


@register_dataclass
@dataclass(frozen=True)
class InStack:
    """All of a layer's experts, on the device. The host need not learn the routes, so the half is one program."""

    weights: MLPWeights
    backend: Backend = field(metadata=STATIC)

    def __call__(self, call: Call, config: Config, routes: Routes, z: Float[Array, "rows latent"]) -> ExpertOutputs:
        return call(self.backend.apply_stack, config, self.weights, routes, z)


def _can_use_stack(config: Config, call: GroupCall) -> bool:
    """A prompt's experts are widened a few at a time, which needs its routes on the host."""
    group = call.group
    if group.cpu or any(map(call.touches, ("expert_hidden", "expert_out", "expert_norms"))):
        return False
    return bool(group.backend.apply_stack) and not group.spec.changes.of_experts(config, call.layer)


def _run_on_stack(call: GroupCall, block: LeasedBlock, router: OnePolicy, stack: MLPWeights, context: Context) -> None:
    group = call.group
    carry = context.activations[group]
    arguments = carry.stream.without_bank(), carry.mlp_in, router, InStack(stack, group.backend)
    so_far = context.check.so_far(call.layer, group)
    config = context.weights.config
    stream, routes, first, used = call(mixture_on_stack, config, group.weights(block), *arguments, so_far)
    note_routes(call, routes)
    context.check.note(group, first)
    context.stack_hits.append(used)
    context.activations.end_layer(group, stream)


@part(choose, mixture_half, overwrites=["stream"])
def mixture_on_stack(
    call: Call,
    config: Config,
    weights: MoEWeights,
    stream: Stream,
    mlp_in: Float[Array, "rows width"],
    router: OnePolicy,
    experts: InStack,
    so_far: SoFar,
) -> tuple[Stream, Routes, Int[Array, "rows"], Int[Array, ""]]:
    """The last result counts the experts that were used."""
    stream, routes = mixture_half(call, config, weights, Carry(stream, mlp_in), router, experts)
    first = call(first_non_finite, so_far, stream.total, (routes.logits, weights.router.bias))
    is_chosen = (routes.ids[..., None] == jnp.arange(config.moe.experts)) & (routes.weights[..., None] != 0)
    return stream, routes._replace(logits=None), first, is_chosen.any(axis=(0, 1)).sum()
