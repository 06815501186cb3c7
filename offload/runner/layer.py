"""One layer: bring each weight in once, and do all the work that needs it while it is here."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.attnres import starts_block
from kimi_k3.config import Config
from kimi_k3.model import AttentionWeights, Mixer, Projected
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.offload.runner.hooks import at_sites
from kimi_k3.offload.runner.routed_experts import Outputs, RoutedExperts
from kimi_k3.offload.runner.spec import FrozenPolicy
from kimi_k3.offload.runner.states import StateStore
from kimi_k3.router import RouterWeights, Routing

PREFETCHED_SHARE = 3 / 8  # of a token's experts; the next router's later choices are more often wrong than right


def run_layer(
    layer: int, weights: LayerSource, groups: list[Group], states: StateStore, check: FiniteCheck, data_parallel: bool
) -> None:
    """Move the groups' activations through a layer, in place."""
    config, waits = weights.config, not runs_ahead(weights, groups)
    with weights.attention(layer) as attention:
        for group in groups:
            attend(config, layer, group.weights(attention), group, states)
            if waits:
                jax.block_until_ready(group.mlp_in)
    with weights.feed_forward(layer) as feed_forward:
        if layer in config.moe_layers:
            route(config, layer, feed_forward, groups)
            inputs = prepare(config, layer, feed_forward, groups)
            if not (waits or weights.settings.gpu):  # the cores work on while the host reads the routes
                inputs = iter(list(inputs))
            experts = RoutedExperts(weights, layer, groups, data_parallel)  # the reads start here
            prefetch(weights, layer + 1, groups)
            experts.put_inputs(inputs)
            combine(config, layer, feed_forward, groups, experts.sums())
        else:
            dense(config, layer, feed_forward, groups)
        check.after_layer(layer, groups, feed_forward)  # which waits for the device, so the lease may end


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


def dense(config: Config, layer: int, block: LeasedBlock, groups: list[Group]) -> None:
    for group in groups:
        group.stream = at_sites(stages.dense, layer, group)(config, group.weights(block), group.stream, group.mlp_in)
        group.router_logits = None
        for member in group.members:
            member.routing = None


def route(config: Config, layer: int, block: LeasedBlock, groups: list[Group]) -> None:
    chosen: dict[Chunk, Routing] = {}
    for group in groups:
        router = group.weights(block).router
        group.router_logits = stages.router_logits(router, group.mlp_in)
        earlier = None if group.previous_mlp_in is None else stages.router_logits(router, group.previous_mlp_in)
        for member in group.live:
            chunk, stage = member.chunk, at_sites(stages.choose, layer, group, member)
            member.routing = stage(config, *choice_arguments(layer, router, group.router_logits, member))
            if chunk.routes_from:
                member.routing = _replay(config, chunk, member.routing, chosen[chunk.routes_from])
            if earlier is not None:
                member.lookahead_ids = _choose(config, layer, router, earlier, member).ids
            chosen[chunk] = member.routing


def prefetch(weights: LayerSource, layer: int, groups: list[Group]) -> None:
    """In decoding, ask a layer's router about the previous layer's input, and start reading its best choices."""
    if not all(group.is_decoding for group in groups) or not (router := weights.router_for_prefetch(layer)):
        return
    likely: list[Array] = []
    for group in groups:
        logits = stages.router_logits(router, group.mlp_in)
        likely += (_choose(weights.config, layer, router, logits, member).ids for member in group.live)
    best = (ids[0, : max(1, round(PREFETCHED_SHARE * ids.size))].tolist() for ids in jax.device_get(likely))
    weights.prefetch(layer, list(dict.fromkeys(expert for experts in best for expert in experts)))


def prepare(
    config: Config, layer: int, block: LeasedBlock, groups: list[Group]
) -> Iterator[Float[Array, "rows latent"]]:
    """Apply the shared experts, and yield the routed experts' input one group at a time."""
    for group in groups:
        latent_in, group.shared_out = at_sites(stages.prepare, layer, group)(config, group.weights(block), group.mlp_in)
        yield latent_in


def combine(config: Config, layer: int, block: LeasedBlock, groups: list[Group], sums: Iterator[Outputs]) -> None:
    for group in groups:
        (latent_out, group.expert_norms), route, each = next(sums)
        group.keep(router_logits=group.router_logits, route=route, experts_sum=latent_out, each_expert=each)
        if each is not None:
            latent_out = at_sites(stages.visit_experts, layer, group)(latent_out, each, route.padded_weights())
        stage = at_sites(stages.combine, layer, group)
        group.stream = stage(config, group.weights(block), group.stream, latent_out, group.shared_out)
        group.shared_out = None


def choice_arguments(layer: int, router: RouterWeights, logits: Any, member: Member) -> tuple[Any, ...]:
    chunk = member.chunk
    return (
        chunk.sequence.spec.policy_in(layer),
        router.bias,
        logits,
        member.place,
        chunk.rows,
        chunk.at(integers(layer)),
    )


def _choose(config: Config, layer: int, router: RouterWeights, logits: Array, member: Member) -> Routing:
    return stages.choose(config, *choice_arguments(layer, router, logits, member))


def _replay(config: Config, chunk: Chunk, own: Routing, other: Routing) -> Routing:
    def theirs(values: Array) -> np.ndarray:
        assert chunk.routes_from
        return np.pad(chunk.rows_within(chunk.routes_from, values), ((0, chunk.rows - len(chunk.ids)), (0, 0)))

    replayed = stages.replay(config, own, theirs(other.ids))
    if not isinstance(chunk.sequence.spec.policy, FrozenPolicy):
        return replayed
    return stages.reweigh(config, replayed, theirs(other.weights), theirs(other.scores.affinity))
