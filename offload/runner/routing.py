"""Choosing each token's experts on the device, and reading the choices back to the host."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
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
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.captures import Fetch
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy, TracedPolicy
from kimi_k3.offload.runner.groups import Member, Members
from kimi_k3.offload.runner.states import StateStore, policy_slot
from kimi_k3.offload.runner.turns import Segment, policy_turns
from kimi_k3.router import ROUTER_SITES, RouterWeights, Routes, Scores, TopK, router_logits, weigh
from kimi_k3.segments import Segments
from kimi_k3.sites import NO_SITES, At, Sites
from kimi_k3.stages import Call, stage
from kimi_k3.stateful import PolicyState, Sequences


class Choice(NamedTuple):
    """What a policy made of a group's scores. Rows that it was not asked about have weights of 0."""

    ids: Any  # [rows, k]
    weights: Any  # likewise
    affinity: Any  # [rows, experts]
    states: Any = None  # after these rows, if the policy has them


@register_dataclass
@dataclass(frozen=True)
class OnePolicy:
    """The router of the members that have one policy."""

    live: Int[Array, "rows"]  # 1 for their tokens
    at: At | None  # which top-k has no use for
    built_in: TopK | FrozenPolicy | None = field(metadata=STATIC)
    shape: FixedShape = field(metadata=STATIC)
    traced: TracedPolicy | None = None  # a user's, in the place of `built_in`
    segments: Segments | None = None  # if that has a state: the members' sequences
    states: list[PolicyState] | None = None  # and the state before each

    @staticmethod
    def of(config: Config, call: GroupCall, members: Members, layer: int) -> "OnePolicy":
        """For a policy that has a state, give it `segments` and `states`."""
        group, policy = call.group, members[0].chunk.sequence.spec.policy_in(layer)
        if isinstance(policy, TopK):
            return OnePolicy(group.flags_of(members), None, policy, group.shape())
        if policy.is_built_in:
            return OnePolicy(group.flags_of(members), group.at(layer), policy, group.shape())
        traced = policy.traced(config, group.chunk_rows, np.result_type(np.float32, group.spec.dtype))
        return OnePolicy(group.flags_of(members), group.at(layer), None, group.shape(policy.calls_back), traced)

    @staticmethod
    def guessing(config: Config, call: GroupCall, members: Members, layer: int) -> "OnePolicy":
        """For another input than the layer's own. Top-k stands for a policy that has a state."""
        if (spec := members[0].chunk.sequence.spec).first_state:
            return OnePolicy(call.group.flags_of(members), None, TopK(spec.top_k), call.group.shape())
        return OnePolicy.of(config, call, members, layer)

    def input(self, x: Array) -> Array | None:
        """The router's input, if `choose` needs it."""
        return x if self.traced and self.traced.reads_input else None

    def __call__(self, call: Call, config: Config, weights: RouterWeights, x: Array) -> Routes:
        logits = call(router_logits, weights, x)
        choice = call(choose, config, self, weights.bias, logits, self.input(x))
        return Routes(choice.ids, choice.weights, logits)


@stage(sites=[*ROUTER_SITES, "router_selection"])
def choose(
    config: Config,
    chooser: OnePolicy,
    bias: Float[Array, "experts"],
    logits: Float[Array, "rows experts"],
    x: Float[Array, "rows width"] | None,
    sites: Sites = NO_SITES,
) -> Choice:
    is_live = chooser.live != 0
    by_token = partial(chooser.shape.map, live=is_live)
    policy: Any = chooser.built_in or chooser.traced
    if chooser.segments and chooser.states:
        policy = Sequences(policy.step, chooser.segments, chooser.states, chooser.shape)
    routing = router.choose(config, policy, bias, logits, chooser.at or At(0, None, None), x, by_token, sites)
    sites("router_selection", routing.scores.selection)
    ids = routing.ids.astype(jnp.int32)
    if sites.distrusts("expert_ids"):
        ids = ids.clip(0, router.count_experts(config, bias) - 1)  # the pass goes on for the other sequences
    return Choice(ids, jnp.where(is_live[:, None], routing.weights, 0), routing.scores.affinity, routing.states)


class Asked(NamedTuple):
    """One call of `choose`."""

    members: Members
    parts: list[Segment]  # of `chooser.segments`, if its policy has a state
    chooser: OnePolicy
    choice: Choice


def ask_policies(
    call: GroupCall, index: WeightIndex, store: StateStore, bias: Array, logits: Array, x: Array
) -> Iterator[Asked]:
    """Each policy of a group in turn. One that has states takes them from the store, and puts them back."""
    config, layer = index.config, call.layer

    def ask(members: Members, parts: list[Segment], **sequences: Any) -> Asked:
        chooser = replace(OnePolicy.of(config, call, members, layer), **sequences)
        choice = call.run(choose, config, chooser, bias, logits, chooser.input(x), members=members)
        return Asked(members, parts, chooser, choice)

    for members in by_policy(call.live, layer):
        if not (first := members[0].chunk.sequence.spec.first_state):
            yield ask(members, [])
            continue
        slot = policy_slot(index.shortened, layer)
        for parts, segments in policy_turns(call.group, members):
            states = [store.take(part.first, slot) if part.first.position else first for part in parts]
            states += [first] * (len(segments.table) - len(parts))
            asked = ask(
                tuple(member for part in parts for member in part.members), parts, segments=segments, states=states
            )
            for part, state in zip(parts, asked.choice.states, strict=False):
                if not part.last.is_last:
                    store.put(part.last, slot, state)
            yield asked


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
    weight_index: WeightIndex
    store: StateStore

    def __call__(self, call: Any, config: Config, weights: RouterWeights, x: Array) -> Any:
        logits = call(router_logits, weights, x)
        earlier = None if self.previous_mlp_in is None else call(router_logits, weights, self.previous_mlp_in)
        choices = []
        for members, _, chooser, choice in ask_policies(call, self.weight_index, self.store, weights.bias, logits, x):
            if members[0].chunk.routes_from:
                choice = self._replayed(config, chooser, members, choice)
            self.lent.update({member.chunk: (member, choice) for member in members if member.chunk in self.lent})
            choices.append((members, choice))
            if earlier is not None:  # which no edit sees
                guesser = OnePolicy.guessing(config, call, members, call.layer)
                guess = alone(choose, config, guesser, weights.bias, earlier, guesser.input(self.previous_mlp_in))
                call.visit(members).values["lookahead_ids"] = guess.ids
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
