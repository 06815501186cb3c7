"""Choosing each token's experts on the device, and reading the choices back to the host."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels import PLAIN
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.forms import LeasedBlock, formats_in
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.experts.routes import Route
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.offload.runner.hooks import STAGE_SITES, at_sites
from kimi_k3.offload.runner.spec import FrozenPolicy
from kimi_k3.router import RouterWeights, Routing, TopK

PREFETCHED_SHARE = 3 / 8  # of a token's experts; the next router's later choices are more often wrong than right
MEMBERS_SITES = (*STAGE_SITES["choose"], "router_selection", "expert_norms", "lookahead_ids", "expert_out")


def route(config: Config, layer: int, block: LeasedBlock, groups: Iterable[Group]) -> None:
    """Give each group a `choice`, or else each of its members a `routing`."""
    chosen: dict[Chunk, Routing] = {}
    for group in groups:
        router = group.weights(block).router
        group.forget_routes()
        if policy := common_policy(config, layer, group):
            arguments = group.mlp_in, group.live_rows, group.rows if group.is_decoding else 1
            group.router_logits, group.choice = stages.route(config, policy, router, *arguments)
            continue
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


def count_choices(layer: int, groups: list[Group]) -> int:
    """How many choices top-k will make among all the experts. Another policy may keep to a few of them.

    With a share for the CPU this is 0, since where an expert goes then depends on the routes.
    """
    if any(group.cpu for group in groups):
        return 0
    chunks = (member.chunk for group in groups for member in group.live)
    return sum(len(c.ids) * (own.k or 0) for c in chunks if isinstance(own := c.sequence.spec.policy_in(layer), TopK))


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


def read_routes(config: Config, layer: int, group: Group, fetch: Callable[[list[Any]], list[Any]]) -> list[Route]:
    """The group's route. For `expert_out`, each of its k places then goes again by itself, with a weight of 1."""
    ids, weights = (own[: group.members[-1].tokens.stop] for own in _read(config, group, fetch))
    kind = group.spec.dtype.name, group.kernels, group.is_decoding, group.captures("expert_norms")
    route = Route(
        ids, weights, group.rows, *kind, formats_in(group.spec.simulated, layer).get("experts", ""), group.choice
    )
    if not group.touches("expert_out", layer):
        return [route]
    ones = np.zeros_like(weights)
    for member in group.live:
        ones[member.tokens, : group.k_of(member)] = member.chunk.wants("expert_out", layer) or bool(group.spec.edits)
    alone = route._replace(with_norms=False, on_device=None)
    return [route, *(alone._replace(ids=ids[:, [n]], weights=ones[:, [n]]) for n in range(ones.shape[1]))]


def choice_arguments(layer: int, router: RouterWeights, logits: Any, member: Member) -> tuple[Any, ...]:
    chunk, policy = member.chunk, member.chunk.sequence.spec.policy_in(layer)
    return policy, router.bias, logits, member.place, chunk.rows, chunk.at(integers(layer))


def common_policy(config: Config, layer: int, group: Group) -> TopK | None:
    """Top-k treats each row by itself, so one call can serve a whole group. A softmax's sum would follow its shape."""
    policy, *others = {member.chunk.sequence.spec.policy_in(layer) for member in group.live}
    if others or group.lends_routes or group.kernels == PLAIN or config.moe.softmax or not isinstance(policy, TopK):
        return None
    if not group.is_decoding and (group.members[1:] or group.rows != group.members[0].chunk.rows):
        return None
    return None if group.has_hooks and any(group.touches(site, layer) for site in MEMBERS_SITES) else policy


def _read(config: Config, group: Group, fetch: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Ids and weights. Padding, and places past a member's own k, have a weight of 0."""
    if group.choice:
        return fetch(list(group.choice))
    routings = [member.routing for member in group.live if member.routing]
    values = fetch([array for routing in routings for array in (routing.ids, routing.weights)])
    shape = group.rows, max(map(group.k_of, group.live))
    ids, weights = np.zeros(shape, np.int32), np.zeros(shape, np.result_type(np.float32, group.spec.dtype))
    for member, routing, *own in zip(group.live, routings, values[::2], values[1::2], strict=True):
        own_ids, own_weights = (array[: len(member.chunk.ids)] for array in own)
        if not 0 <= own_ids.min() <= own_ids.max() < config.moe.experts:
            raise K3Error(f"A routing policy or an edit chose an expert outside 0 to {config.moe.experts - 1}.")
        if not np.isfinite(own_weights).all() and np.isfinite(routing.scores.affinity).all():
            raise K3Error("A routing policy gave a weight that is NaN or infinite.")
        place = member.tokens, slice(own_ids.shape[1])
        ids[place], weights[place] = own_ids, own_weights
    return [ids, weights]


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
