"""One layer: bring each weight in once, and do all the work that needs it while it is here."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
from jaxtyping import Array, Float

from kimi_k3.attnres import starts_block
from kimi_k3.config import Config
from kimi_k3.model import AttentionWeights, Mixer, Projected
from kimi_k3.moe import MoEWeights
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import fused_stages, fusing, stages
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.hooks import at_sites
from kimi_k3.offload.runner.offloading import STREAM, Activations
from kimi_k3.offload.runner.routed_experts import Outputs, RoutedExperts
from kimi_k3.offload.runner.routing import common_policy, prefetch, route
from kimi_k3.offload.runner.states import StateStore
from kimi_k3.router import TopK


def run_layer(
    layer: int,
    weights: LayerSource,
    groups: list[Group],
    states: StateStore,
    activations: Activations,
    check: FiniteCheck,
    data_parallel: bool,
) -> None:
    """Move the groups' activations through a layer, in place."""
    config, waits, visit = weights.config, not runs_ahead(weights, groups), activations.visit
    with weights.attention(layer) as attention:
        send_experts = weights.expect_experts(layer, _choices(layer, groups) if data_parallel else 0)
        written = "total", "mlp_in", *["bank"] * starts_block(config, layer)
        for done, group in enumerate(visit(groups, STREAM, written), 1):
            attend(config, layer, group.weights(attention), group, states)
            send_experts(done / len(groups))
            if waits:
                jax.block_until_ready(group.mlp_in)
    with weights.feed_forward(layer) as block:
        if layer not in config.moe_layers:
            for group in visit(groups, ["total", "mlp_in"], ["total"]):
                dense(config, layer, block, group, check)
        elif (left := [g for g in groups if not fusing.mix_resident(weights, layer, block, g, check)]) or data_parallel:
            route(
                config, layer, block, visit([g for g in left if not route_early(config, layer, block, g)], ["mlp_in"])
            )
            lazily = (prepare(config, layer, block, group) for group in visit(left, ["mlp_in"], ["shared_out"]))
            inputs = lazily if waits else _emptying(list(lazily))  # the device works on while the host reads the routes
            experts = RoutedExperts(weights, layer, left, data_parallel)  # the reads start here
            prefetch(weights, layer + 1, left)
            experts.put_inputs(inputs)
            sums = experts.sums()
            for group in visit(left, ["total", "shared_out"], ["total"]):
                combine(config, layer, block, group, next(sums), check)
        check.end_block()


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
    if not group.members[1:] and fusing.can_fuse(layer, group, "before_attention", "attend", "after_attention"):
        [member] = group.members
        arguments = weights, group.stream, member.place, states.take(member.chunk, layer)
        group.stream, group.mlp_in, state = fused_stages.attention(config, *arguments)
        states.put(member.chunk, layer, state)
        return
    group.stream, projected, heads = at_sites(stages.before_attention, layer, group)(config, weights, group.stream)
    each = fusing.attend_several if group.is_decoding and fusing.can_fuse(layer, group, "attend") else attend_each
    heads = each(config, layer, weights.mixer, group, projected, heads, states)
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


def route_early(config: Config, layer: int, block: LeasedBlock, group: Group) -> bool:
    """Route and prepare in one call, if the group can. Returns whether it did."""
    if not (group.is_decoding and fusing.can_fuse(layer, group, "prepare")):
        return False
    if not (policy := common_policy(config, layer, group)):
        return False
    group.forget_routes()
    results = fused_stages.route_and_prepare(config, policy, _mixture(block, group), group.mlp_in, group.live_rows)
    group.router_logits, group.choice, group.latent_in, group.shared_out = results
    return True


def prepare(config: Config, layer: int, block: LeasedBlock, group: Group) -> Float[Array, "rows latent"]:
    """Apply the shared experts, and return the routed experts' input."""
    if group.latent_in is not None:
        return group.latent_in
    latent_in, group.shared_out = at_sites(stages.prepare, layer, group)(config, _mixture(block, group), group.mlp_in)
    group.latent_in = latent_in if group.cpu else None
    return latent_in


def combine(config: Config, layer: int, block: LeasedBlock, group: Group, outputs: Outputs, check: FiniteCheck) -> None:
    sums, group.expert_norms, route, each, from_cpu = outputs
    shared: Any = group.shared_out
    group.shared_out = group.latent_in = None
    if from_cpu is not None:
        is_touched = group.touches("shared_out", layer)
        shared = at_sites(stages.visit_shared, layer, group)(from_cpu) if is_touched else from_cpu
    if each is None and fusing.can_fuse(layer, group, "combine"):
        arguments = group.stream, sums, shared, group.router_logits, check.so_far(layer, group)
        group.stream, check.found[group] = fused_stages.combine(config, group.weights(block), *arguments)
        return
    latent_out = stages.add(*sums) if sums[1:] else sums[0]
    group.keep(router_logits=group.router_logits, route=route, experts_sum=latent_out, each_expert=each)
    if each is not None:
        latent_out = at_sites(stages.visit_experts, layer, group)(latent_out, each, route.padded_weights())
    stage = at_sites(stages.combine, layer, group)
    group.stream = stage(config, group.weights(block), group.stream, latent_out, shared)
    check.after_layer(layer, group, block)


def _mixture(block: LeasedBlock, group: Group) -> MoEWeights:
    """Without the shared experts, if they are the CPU's."""
    return replace(group.weights(block), shared=None) if group.cpu.shared else group.weights(block)


def _choices(layer: int, groups: list[Group]) -> int:
    """How many experts are chosen from among all. Another policy may keep to a few."""
    chunks = (member.chunk for group in groups for member in group.live)
    return sum(len(c.ids) * (own.k or 0) for c in chunks if isinstance(own := c.sequence.spec.policy_in(layer), TopK))


def _emptying(arrays: list[Array]) -> Iterator[Array]:
    """Each is let go of as it is taken."""
    return (arrays.pop(0) for _ in range(len(arrays)))
