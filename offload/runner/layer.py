"""One layer: bring each weight in once, and do all the work that needs it while it is here."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Activations, Chunk, Group
from kimi_k3.offload.runner.expert_batches import Sum
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.routed_experts import RoutedExperts
from kimi_k3.offload.runner.states import StateStore

PREFETCHED_SHARE = 3 / 8  # of a token's experts; the next router's later choices are more often wrong than right


def run_layer(
    layer: int, weights: LayerSource, groups: list[Group], states: StateStore, check: FiniteCheck, data_parallel: bool
) -> None:
    """Move the groups' activations through a layer, in place."""
    config, batch = weights.config, [own for group in groups for own in group.members]
    with weights.attention(layer) as attention:
        for group in groups:
            attend(config, layer, attention, group, states, wait=not weights.settings.runs_ahead)
    with weights.feed_forward(layer) as feed_forward:
        if layer in config.moe_layers:
            route(config, layer, feed_forward, groups)
            experts = RoutedExperts(weights, layer, batch, data_parallel)  # the reads start here
            prefetch(weights, layer + 1, batch)
            experts.put_inputs(prepare(config, feed_forward, groups))
            combine(config, feed_forward, groups, experts.sums())
        else:
            dense(config, feed_forward, groups)
        check.after_layer(layer, batch)  # which waits for the device, so the lease may end


def attend(config: Config, layer: int, block: LeasedBlock, group: Group, states: StateStore, wait: bool) -> None:
    weights = group.weights(block)
    for own in group.members:
        own.previous_mlp_in = own.mlp_in if "lookahead_ids" in own.chunk.capture else None
        own.stream, state, own.mlp_in = stages.attend(config, weights, own.stream, states.take(own.chunk, layer))
        if wait:
            own.mlp_in.block_until_ready()
        states.put(own.chunk, layer, state)


def dense(config: Config, block: LeasedBlock, groups: list[Group]) -> None:
    for group in groups:
        for own in group.members:
            own.stream, own.routing = stages.dense(config, group.weights(block), own.stream, own.mlp_in), None


def route(config: Config, layer: int, block: LeasedBlock, groups: list[Group]) -> None:
    chosen: dict[Chunk, Array] = {}
    for group in groups:
        router = group.weights(block).router
        for own in group.members:
            chunk, policy = own.chunk, own.chunk.sequence.spec.policy
            own.routing = stages.route(config, policy, router, own.mlp_in, integers(layer))
            if chunk.routes_from:
                ids = np.zeros(own.routing.ids.shape, np.int32)
                ids[: len(chunk.ids)] = chunk.rows_within(chunk.routes_from, chosen[chunk.routes_from])
                own.routing = stages.replay(config, own.routing, ids)
            if own.previous_mlp_in is not None:
                own.lookahead_ids = stages.route(config, policy, router, own.previous_mlp_in, integers(layer)).ids
            chosen[chunk] = own.routing.ids


def prefetch(weights: LayerSource, layer: int, batch: list[Activations]) -> None:
    """In decoding, ask a layer's router about the previous layer's input, and start reading its best choices.

    If that router is not resident, the backbone keeps the disk busy anyway. On a GPU, asking costs more than it saves.
    """
    settings, router = weights.settings, weights.resident_router(layer)
    if router is None or settings.gpu or not settings.read_ahead or any(own.chunk.rows > 1 for own in batch):
        return
    config, number = weights.config, integers(layer)
    routings = [stages.route(config, own.chunk.sequence.spec.policy, router, own.mlp_in, number) for own in batch]
    best = (np.asarray(r.ids)[0, : max(1, round(PREFETCHED_SHARE * r.ids.size))].tolist() for r in routings)
    weights.prefetch(layer, list(dict.fromkeys(expert for experts in best for expert in experts)))


def prepare(config: Config, block: LeasedBlock, groups: list[Group]) -> Iterator[Float[Array, "rows latent"]]:
    """Apply the shared experts, and yield the routed experts' input one chunk at a time."""
    for group in groups:
        for own in group.members:
            latent_in, own.shared_out = stages.prepare(config, group.weights(block), own.mlp_in)
            yield latent_in


def combine(config: Config, block: LeasedBlock, groups: list[Group], sums: Iterator[Sum]) -> None:
    for group in groups:
        for own in group.members:
            latent_out, own.expert_norms = next(sums)
            own.stream = stages.combine(config, group.weights(block), own.stream, latent_out, own.shared_out)
            own.shared_out = None
