"""One layer: bring each weight in once, and do all the work that needs it while it is here."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from kimi_k3.attnres import starts_block
from kimi_k3.config import Config
from kimi_k3.model import AttentionWeights, Mixer, Projected
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import fusing, stages
from kimi_k3.offload.runner.experts.routed import Outputs, RoutedExperts
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.hooks import at_sites
from kimi_k3.offload.runner.offloading import STREAM, Activations
from kimi_k3.offload.runner.routing import count_choices, prefetch, route
from kimi_k3.offload.runner.states import StateStore


class Context(NamedTuple):
    """What all the layers of a pass work with."""

    weights: LayerSource
    states: StateStore
    activations: Activations
    check: FiniteCheck
    data_parallel: bool  # whether each device has groups of its own, as in a sweep


def run_layer(layer: int, groups: list[Group], context: Context) -> None:
    """Move the groups' activations through a layer, in place."""
    weights, config, visit = context.weights, context.weights.config, context.activations.visit
    with weights.attention(layer) as block:
        weights.expect_experts(layer, count_choices(layer, groups) if context.data_parallel else 0)
        waits = not runs_ahead(weights, groups)
        banked = layer // config.block_size if config.block_size and starts_block(config, layer) else None
        for group in weights.sending(visit(groups, STREAM, ["total", "mlp_in"], banked)):
            attend(config, layer, group.weights(block), group, context.states)
            if waits:
                jax.block_until_ready(group.mlp_in)
    with weights.feed_forward(layer) as block:
        if layer in config.moe_layers:
            mix(layer, block, groups, context)
        else:
            for group in visit(groups, ["total", "mlp_in"], ["total"]):
                dense(config, layer, block, group, context.check)
        context.check.end_block()


def runs_ahead(weights: LayerSource, groups: list[Group]) -> bool:
    """Whether stages may be queued without waiting. On a CPU they must hold little memory, and no reused buffer."""
    if weights.settings.gpu:
        return weights.settings.runs_ahead
    return len(groups) == 1 and groups[0].is_decoding and weights.is_backbone_resident


def attend(config: Config, layer: int, weights: AttentionWeights, group: Group, states: StateStore) -> None:
    group.previous_mlp_in = group.mlp_in if group.captures("lookahead_ids") else None
    if layer == 0 and group.touches("embedding", 0):
        group.stream = at_sites(stages.embedded, 0, group)(group.stream)
    group.keep(before=group.stream.total, after_weights=weights.after)
    if starts_block(config, layer):
        group.stream = stages.bank_sum(config, group.stream)
    if fusing.allows(layer, group, "before_attention", "attend", "after_attention"):
        fusing.attention(config, layer, weights, group, states)
        return
    group.stream, projected, heads = at_sites(stages.before_attention, layer, group)(config, weights, group.stream)
    heads = attend_each(config, layer, weights.mixer, group, projected, heads, states)
    group.stream, group.mlp_in = at_sites(stages.after_attention, layer, group)(config, weights, group.stream, heads)
    group.keep(middle=group.stream.total)


def attend_each(
    config: Config, layer: int, mixer: Mixer, group: Group, projected: Projected, heads: Array, states: StateStore
) -> Float[Array, "rows channels"]:
    """Fill in `heads` a chunk at a time, each from its own sequence's state."""
    for member in group.live:
        state, stage = states.take(member.chunk, layer), at_sites(stages.attend, layer, group, member)
        heads, state = stage(config, mixer, projected, member.place, member.rows, heads, state)
        states.put(member.chunk, layer, state)
    return heads


def dense(config: Config, layer: int, block: LeasedBlock, group: Group, check: FiniteCheck) -> None:
    group.stream = at_sites(stages.dense, layer, group)(config, group.weights(block), group.stream, group.mlp_in)
    group.forget_routes()
    check.after_layer(layer, group, block)


def mix(layer: int, block: LeasedBlock, groups: list[Group], context: Context) -> None:
    """The second half of a layer that has experts."""
    weights, config, visit = context.weights, context.weights.config, context.activations.visit
    paged, unrouted = fusing.begin_mixture(weights, layer, block, groups, context.check)
    if not (paged or context.data_parallel):
        return
    route(config, layer, block, weights.sending(visit(unrouted, ["mlp_in"])))
    preparing = weights.sending(visit(paged, ["mlp_in"], ["shared_out"]))
    inputs: Iterator[Array] = (prepare(config, layer, block, group) for group in preparing)
    if runs_ahead(weights, groups):  # the device works on while the host reads the routes
        inputs = _emptying(list(inputs))
    experts = RoutedExperts(weights, layer, paged, context.data_parallel)  # the reads start here
    prefetch(weights, layer + 1, paged)
    experts.put_inputs(inputs)
    sums = experts.sums()
    for group in visit(paged, ["total", "shared_out"], ["total"]):
        combine(config, layer, block, group, next(sums), context.check)


def prepare(config: Config, layer: int, block: LeasedBlock, group: Group) -> Float[Array, "rows latent"]:
    """Apply the shared experts, and return the routed experts' input."""
    if group.latent_in is not None:  # it came with the routes
        return group.latent_in
    latent_in, group.shared_out = at_sites(stages.prepare, layer, group)(config, group.mixture(block), group.mlp_in)
    group.latent_in = latent_in if group.cpu else None
    return latent_in


def combine(config: Config, layer: int, block: LeasedBlock, group: Group, outputs: Outputs, check: FiniteCheck) -> None:
    sums, group.expert_norms, route, each, from_cpu = outputs
    shared: Any = group.shared_out if from_cpu is None else from_cpu
    group.shared_out = group.latent_in = None
    if from_cpu is not None and group.touches("shared_out", layer):
        shared = at_sites(stages.visit_shared, layer, group)(shared)
    if each is None and fusing.allows(layer, group, "combine"):
        fusing.combine(config, layer, block, group, sums, shared, check)
        return
    latent_out = stages.add(*sums) if sums[1:] else sums[0]
    group.keep(router_logits=group.router_logits, route=route, experts_sum=latent_out, each_expert=each)
    if each is not None:
        latent_out = at_sites(stages.visit_experts, layer, group)(latent_out, each, route.padded_weights())
    stage = at_sites(stages.combine, layer, group)
    group.stream = stage(config, group.weights(block), group.stream, latent_out, shared)
    check.after_layer(layer, group, block)


def _emptying(arrays: list[Array]) -> Iterator[Array]:
    """Each is let go of as it is taken."""
    return (arrays.pop(0) for _ in range(len(arrays)))
