"""Choosing each token's experts on the device, and reading the choices back to the host."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3 import router
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels.formats import STATIC
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.compiling import alone
from kimi_k3.offload.runner.groups import Member
from kimi_k3.offload.runner.spec import FrozenPolicy
from kimi_k3.router import ROUTER_SITES, Policy, RouterWeights, Routes, Routing, TopK, router_logits, weigh
from kimi_k3.sites import NO_SITES, At, Sites
from kimi_k3.stages import Call, stage

# A chunk that captures or edits one of these is routed by itself, and its routes come to the host.
MEMBERS_SITES = (*ROUTER_SITES, "router_selection", "expert_norms", "lookahead_ids", "expert_out")

Fetch = Callable[[list[Any]], list[Any]]


@register_dataclass
@dataclass(frozen=True)
class WholeGroup:
    """The router of a group whose chunks have one top-k, which treats each row by itself."""

    live: Int[Array, "rows"]  # the other rows get weights of 0
    policy: TopK = field(metadata=STATIC)
    chunks: int = field(metadata=STATIC)  # which are equally long

    def __call__(self, call: Call, config: Config, weights: RouterWeights, x: Array) -> Routes:
        return call(route, config, self, weights, x)


@stage()
def route(config: Config, group: WholeGroup, weights: RouterWeights, x: Float[Array, "rows width"]) -> Routes:
    """Each chunk is weighed by itself, since XLA's sums follow an array's shape."""
    apart = jax.lax.optimization_barrier
    logits = apart(router_logits(weights, x))
    routing = router.choose(config, group.policy, weights.bias, logits, At(0, group.live, group.live))
    affinities, ids = (jnp.split(array, group.chunks) for array in apart((routing.scores.affinity, routing.ids)))
    weighed = [
        apart(weigh(config, replace(routing.scores, affinity=affinity), chosen))
        for affinity, chosen in zip(affinities, ids, strict=True)
    ]
    return Routes(routing.ids, jnp.where(group.live[:, None], jnp.concatenate(weighed), 0), logits)


def whole_group(config: Config, call: GroupCall) -> WholeGroup | None:
    """None if the members must be routed one by one. A softmax's sum would follow the group's shape."""
    group = call.group
    policy, *others = {member.chunk.sequence.spec.policy_in(call.layer) for member in call.live}
    if others or not isinstance(policy, TopK) or config.moe.softmax or not group.backend.is_tuned:
        return None
    is_one_whole_chunk = len(group.members) == 1 and group.rows == group.members[0].chunk.rows
    if not (group.is_decoding or is_one_whole_chunk) or any(map(call.touches, MEMBERS_SITES)):
        return None
    return WholeGroup(group.flags_of(call.live), policy, group.rows if group.is_decoding else 1)


class Unread(NamedTuple):
    """What each member's policy has chosen. `read_routes` makes it the group's `Routes`, on the host."""

    routings: list[Routing]
    logits: Float[Array, "rows experts"]


class EachMember(NamedTuple):
    """The router of any group. It notes the values of MEMBERS_SITES."""

    previous_mlp_in: Any  # for `lookahead_ids`
    lent: dict[Chunk, Routing | None]  # the layer's choices for the chunks whose experts some other chunk takes

    def __call__(self, call: Any, config: Config, weights: RouterWeights, x: Array) -> Any:
        logits = call(router_logits, weights, x)
        earlier = None if self.previous_mlp_in is None else call(router_logits, weights, self.previous_mlp_in)
        routings = []
        for member in call.live:
            chunk = member.chunk
            routing = call.run(choose, config, *choice_arguments(call.layer, weights, logits, member), member=member)
            if chunk.routes_from:
                routing = _replay(config, chunk, routing, self.lent[chunk.routes_from])
            if chunk in self.lent:
                self.lent[chunk] = routing
            routings.append(routing)
            if chunk.capture:
                noted = call.visit(member).values
                noted["router_selection"] = routing.scores.selection
                noted["expert_ids"] = routing.ids
                noted["expert_weights"] = routing.weights
                if earlier is not None:
                    noted["lookahead_ids"] = guess(config, call.layer, weights, earlier, member)
        return Unread(routings, logits)


@stage(sites=ROUTER_SITES, static=["policy", "rows"])
def choose(
    config: Config,
    policy: Policy,
    rows: int,
    bias: Float[Array, "experts"],
    place: Int[Array, "2"],
    at: At,
    logits: Float[Array, "all experts"],
    sites: Sites = NO_SITES,
) -> Routing:
    """A policy sees one chunk, with all its padding, wherever in its group the chunk's `place` is."""
    start, tokens = place
    order = jnp.arange(rows)
    of_chunk = logits.at[jnp.where(order < tokens, start + order, len(logits))].get(mode="fill", fill_value=0)
    routing = router.choose(config, policy, bias, of_chunk, at, sites)
    return replace(routing, scores=replace(routing.scores, tokens=None, positions=None))  # so that none need be sent


def choice_arguments(layer: int, weights: RouterWeights, logits: Any, member: Member) -> tuple[Any, ...]:
    """Those of `choose`, after the config."""
    chunk = member.chunk
    place = integers((member.start, len(chunk.ids)))
    return chunk.sequence.spec.policy_in(layer), chunk.rows, weights.bias, place, chunk.at(integers(layer)), logits


def guess(config: Config, layer: int, weights: RouterWeights, logits: Array, member: Member) -> Int[Array, "rows k"]:
    """The experts that a member would choose for these logits. No edit sees them."""
    return alone(choose, config, *choice_arguments(layer, weights, logits, member)).ids


def read_routes(config: Config, call: GroupCall, routes: Routes | Unread, fetch: Fetch) -> Routes:
    """With the ids and weights on the host. Padding, and places past a member's own k, have a weight of 0."""
    if isinstance(routes, Routes):
        ids, weights = fetch([routes.ids, routes.weights])
        return Routes(ids, weights, routes.logits)
    fetched = iter(fetch([array for routing in routes.routings for array in (routing.ids, routing.weights)]))
    shape = call.group.rows, max(routing.ids.shape[1] for routing in routes.routings)
    ids = np.zeros(shape, np.int32)
    weights = np.zeros(shape, np.result_type(np.float32, call.group.spec.dtype))
    for member, routing in zip(call.live, routes.routings, strict=True):
        chosen = next(fetched)[: len(member.chunk.ids)]
        weighed = next(fetched)[: len(member.chunk.ids)]
        if not 0 <= chosen.min() <= chosen.max() < config.moe.experts:
            raise K3Error(f"A routing policy or an edit chose an expert outside 0 to {config.moe.experts - 1}.")
        if not np.isfinite(weighed).all() and np.isfinite(routing.scores.affinity).all():
            raise K3Error("A routing policy gave a weight that is NaN or infinite.")
        ids[member.tokens, : chosen.shape[1]] = chosen
        weights[member.tokens, : chosen.shape[1]] = weighed
    return Routes(ids, weights, routes.logits)


def _replay(config: Config, chunk: Chunk, routing: Routing, lent: Routing | None) -> Routing:
    def theirs(values: Array) -> np.ndarray:
        assert chunk.routes_from
        return np.pad(chunk.rows_within(chunk.routes_from, values), ((0, chunk.rows - len(chunk.ids)), (0, 0)))

    assert lent, "a chunk comes after the one whose experts it takes"
    replayed = replay(config, routing, theirs(lent.ids))
    if not isinstance(chunk.sequence.spec.policy, FrozenPolicy):
        return replayed
    return reweigh(config, replayed, theirs(lent.weights), theirs(lent.scores.affinity))


@compiled(static_argnames="config")
def replay(config: Config, routing: Routing, ids: Int[Array, "rows k"]) -> Routing:
    """Another sequence's choice of experts, weighted by this one's scores."""
    return Routing(ids, weigh(config, routing.scores, ids), routing.scores)


@compiled(static_argnames="config")
def reweigh(
    config: Config, routing: Routing, weights: Float[Array, "rows k"], affinity: Float[Array, "rows experts"]
) -> Routing:
    """After `replay`, for a policy with weights of its own: the other sequence's, changed as the scores have."""
    theirs = replace(routing.scores, affinity=affinity)
    new, old = (weigh(config, scores, routing.ids, weights != 0) for scores in (routing.scores, theirs))
    return replace(routing, weights=jnp.where(old != 0, weights * (new / old), 0).astype(routing.weights.dtype))
