"""Choosing each token's experts on the device, and reading the choices back to the host."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3 import router
from kimi_k3.config import Config
from kimi_k3.fixed_shape import FixedShape
from kimi_k3.kernels.formats import STATIC
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.captures import Fetch
from kimi_k3.offload.runner.compiling import alone
from kimi_k3.offload.runner.groups import Member, Members
from kimi_k3.offload.runner.spec import FrozenPolicy
from kimi_k3.router import ROUTER_SITES, RouterWeights, Routes, Scores, TopK, router_logits, weigh
from kimi_k3.sites import NO_SITES, At, Sites
from kimi_k3.stages import Call, stage


class Choice(NamedTuple):
    """What a policy made of a group's scores. Rows that it was not asked about have weights of 0."""

    ids: Any  # [rows, k]
    weights: Any  # likewise
    affinity: Any  # [rows, experts]


@register_dataclass
@dataclass(frozen=True)
class OnePolicy:
    """The router of the members that have one policy."""

    live: Int[Array, "rows"]  # 1 for their tokens
    at: At | None  # which top-k has no use for
    policy: TopK | FrozenPolicy = field(metadata=STATIC)
    shape: FixedShape = field(metadata=STATIC)

    @staticmethod
    def of(call: GroupCall, members: Members, layer: int) -> "OnePolicy":
        group, policy = call.group, members[0].chunk.sequence.spec.policy_in(layer)
        if isinstance(policy, TopK):
            return OnePolicy(group.flags_of(members), None, policy, group.shape())
        return OnePolicy(group.flags_of(members), group.at(layer), policy, group.shape(policy.calls_back))

    def __call__(self, call: Call, config: Config, weights: RouterWeights, x: Array) -> Routes:
        logits = call(router_logits, weights, x)
        choice = call(choose, config, self, weights.bias, logits)
        return Routes(choice.ids, choice.weights, logits)


@stage(sites=[*ROUTER_SITES, "router_selection"])
def choose(
    config: Config,
    chooser: OnePolicy,
    bias: Float[Array, "experts"],
    logits: Float[Array, "rows experts"],
    sites: Sites = NO_SITES,
) -> Choice:
    is_live = chooser.live != 0
    by_token = partial(chooser.shape.map, live=is_live)
    routing = router.choose(config, chooser.policy, bias, logits, chooser.at or At(0, None, None), by_token, sites)
    sites("router_selection", routing.scores.selection)
    ids = routing.ids.astype(jnp.int32)
    if sites.distrusts("expert_ids"):
        ids = ids.clip(0, router.count_experts(config, bias) - 1)  # the pass goes on for the other sequences
    return Choice(ids, jnp.where(is_live[:, None], routing.weights, 0), routing.scores.affinity)


def by_policy(members: Members, layer: int) -> list[Members]:
    """Those that take another chunk's experts are apart, and come last."""
    alike: dict[Any, list[Member]] = defaultdict(list)
    for member in members:
        lender = member.chunk.routes_from
        alike[member.chunk.sequence.spec.policy_in(layer), lender and lender.sequence.spec.policy_in(layer)].append(
            member
        )
    return sorted(map(tuple, alike.values()), key=lambda some: some[0].chunk.routes_from is not None)


class Unread(NamedTuple):
    """What each policy of a group has chosen. `read_routes` makes it the group's `Routes`, on the host."""

    choices: list[tuple[Members, Choice]]
    logits: Float[Array, "rows experts"]


Lent = dict[Chunk, tuple[Member, Choice] | None]  # a layer's choices for the chunks whose experts some other takes


class EachPolicy(NamedTuple):
    """The router of any group. The host calls its stages."""

    previous_mlp_in: Any  # for `lookahead_ids`
    lent: Lent

    def __call__(self, call: Any, config: Config, weights: RouterWeights, x: Array) -> Any:
        logits = call(router_logits, weights, x)
        earlier = None if self.previous_mlp_in is None else call(router_logits, weights, self.previous_mlp_in)
        choices = []
        for members in by_policy(call.live, call.layer):
            chooser = OnePolicy.of(call, members, call.layer)
            choice = call.run(choose, config, chooser, weights.bias, logits, members=members)
            if members[0].chunk.routes_from:
                choice = self._replayed(config, chooser, members, choice)
            self.lent.update({member.chunk: (member, choice) for member in members if member.chunk in self.lent})
            choices.append((members, choice))
            if earlier is not None:  # which no edit sees
                call.visit(members).values["lookahead_ids"] = alone(choose, config, chooser, weights.bias, earlier).ids
        return Unread(choices, logits) if choices[1:] else Routes(choice.ids, choice.weights, logits)

    def _replayed(self, config: Config, chooser: OnePolicy, members: Members, choice: Choice) -> Choice:
        def theirs(field: str) -> Any:
            rows = None
            for member in members:
                source = member.chunk.routes_from
                lent = source and self.lent[source]
                assert source and lent, "a chunk comes after the one whose experts it takes"
                values = np.asarray(getattr(lent[1], field))[lent[0].tokens]
                rows = np.zeros((len(choice.ids), values.shape[1]), values.dtype) if rows is None else rows
                rows[member.tokens] = member.chunk.rows_within(source, values)
            return rows

        has_own_weights = isinstance(members[0].chunk.sequence.spec.policy, FrozenPolicy)
        weighed = (theirs("weights"), theirs("affinity")) if has_own_weights else (None, None)
        return replay(config, chooser.shape, chooser.live, choice.affinity, Choice(theirs("ids"), *weighed))


@compiled(static_argnames=("config", "shape"))
def replay(
    config: Config, shape: FixedShape, live: Int[Array, "rows"], affinity: Float[Array, "rows experts"], theirs: Choice
) -> Choice:
    """Another sequence's choice of experts, weighed by this one's scores.

    Where the choice has weights of a policy's own, those are changed as the scores have.
    """

    def weights_for(affinity: Array, theirs: Choice) -> Array:
        def weighed(scores: Array) -> Array:
            keep = True if theirs.weights is None else theirs.weights != 0
            return weigh(config, Scores(scores, scores, jnp.int32(0)), theirs.ids, keep)

        if theirs.weights is None:
            return weighed(affinity)
        old = weighed(theirs.affinity)
        return jnp.where(old != 0, theirs.weights * (weighed(affinity) / old), 0).astype(affinity.dtype)

    weights = shape.map(weights_for, affinity, theirs, live=live != 0)
    return Choice(theirs.ids, jnp.where(live[:, None] != 0, weights, 0), affinity)


def read_routes(call: GroupCall, routes: Routes | Unread, fetch: Fetch) -> Routes:
    """With the ids and weights on the host. Padding, and places past a member's own k, have a weight of 0."""
    dtype = np.result_type(np.float32, call.group.spec.dtype)
    if isinstance(routes, Routes):
        ids, weights = fetch([routes.ids, routes.weights])
        return Routes(ids, weights.astype(dtype, copy=False), routes.logits)
    fetched = iter(fetch([array for _, choice in routes.choices for array in (choice.ids, choice.weights)]))
    shape = call.group.rows, max(choice.ids.shape[1] for _, choice in routes.choices)
    ids, weights = np.zeros(shape, np.int32), np.zeros(shape, dtype)
    for members, _ in routes.choices:
        chosen, weighed = next(fetched), next(fetched)
        for member in members:
            ids[member.tokens, : chosen.shape[1]] = chosen[member.tokens]
            weights[member.tokens, : chosen.shape[1]] = weighed[member.tokens]
    return Routes(ids, weights, routes.logits)


def note_routes(call: GroupCall, routes: Routes) -> None:
    """For the captures."""
    if call.group.captures:
        call.visit().values |= {"expert_ids": routes.ids, "expert_weights": routes.weights}
