"""The runner's `call`: it runs a group's stages in one layer, with the captures and edits of the group's chunks."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from kimi_k3.edits import needs_lengths
from kimi_k3.hooks import Earlier, Visit, reads_of
from kimi_k3.moe import add_experts
from kimi_k3.offload.machine.compiling import program_of
from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.offload.runner.batch import sites_in
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Member, Members
from kimi_k3.sites import OF_QUERIES, Hooks
from kimi_k3.stages import TRAITS, Stage

# These sites' values are at hand when a layer ends, so capturing them changes no stage.
AT_HAND = frozenset({"block_sum", "block_bank", "mlp_in", "expert_ids", "expert_weights"})
POLICY_SITES = frozenset({"expert_ids", "expert_weights"})


class GroupCall:
    """A stage is a program of its own, with its hooks inside. So is a part, where the back end joins stages."""

    def __init__(
        self,
        layer: int,
        group: Group,
        check: FiniteCheck | None = None,
        not_captured: Container[str] = AT_HAND,
        earlier: Earlier | None = None,
    ) -> None:
        """Without a `check`, the results of users' functions are taken on trust."""
        self.layer = layer
        self.group = group
        self.live = group.live()  # as the layer begins, since another thread may drop a sequence at any time
        self.joins = group.backend.joins_stages(group.is_decoding)
        self._check = check
        self._parts_everywhere = not group.backend.is_tuned  # since XLA then has the sums on both sides of a site
        self._edits = group.edits_in(layer) if group.by_edits else {}
        self._reads = reads_of(self._edits)
        self.earlier = earlier or Earlier()
        self._captures = frozenset[str]().union(*(sites_in(capture, layer) for capture in group.captures))
        self._not_captured = not_captured
        self._visits: dict[Members, Visit] = {}
        self._visits_of: dict[Member, list[Visit]] = defaultdict(list)  # those that are not of the whole group

    def __call__(self, stage: Stage, *arguments: Any) -> Any:
        if TRAITS[stage].is_part and not self.joins:
            return stage(self, *arguments)
        if stage is add_experts:
            _, outputs = arguments
            if len(outputs.sums) == 1 and outputs.each is None:  # not worth a call
                return outputs.sums[0]
        return self.run(stage, *arguments)

    def run(self, stage: Stage, *arguments: Any, members: Members | None = None) -> Any:
        """A stage takes all the group's rows. Its results may count only for some `members`."""
        if not (self._edits or self._captures or self._has_users_policy or self._parts_everywhere):
            return program_of(stage)(*arguments)
        return self.visit(members).run(stage, program_of(stage), *arguments)

    def touches(self, site: str) -> bool:
        """Whether the site is captured, edited or read by an edit."""
        return site in self._edits or site in self._captures or site in self._reads

    def edits(self, site: str) -> bool:
        return site in self._edits

    def visit(self, members: Members | None = None) -> Visit:
        """It has what the stages saw for the whole group, or for some members."""
        members = self.live if members is None or len(members) == len(self.live) else members
        if members not in self._visits:
            require = partial(self._check.require, members) if self._check else lambda *_: None
            self._visits[members] = visit = Visit(self.layer, self._hooks(members), require, self.earlier)
            for member in () if members is self.live else members:
                self._visits_of[member].append(visit)
        return self._visits[members]

    def visits_of(self, member: Member) -> list[Visit]:
        """A later one's value of a site takes the place of an earlier one's."""
        return [self.visit(), *self._visits_of.get(member, ())]

    @cached_property
    def _has_users_policy(self) -> bool:
        return any(member.chunk.sequence.spec.has_users_policy for member in self.live)

    def _hooks(self, members: Members) -> Hooks:
        group = self.group
        capture = frozenset(site for site in self._captures if site not in self._not_captured)
        asked = {site for site in OF_QUERIES if len(members) == 1 and members[0].chunk.wants(site, self.layer)}
        queries = members[0].start + _queries(members[0]) if asked else None
        capture -= OF_QUERIES.keys() - asked
        checked = POLICY_SITES if self._has_users_policy else frozenset[str]()
        shape = group.shape(group.spec.edits.calls_back)
        hooks = Hooks(capture, queries=queries, checked=checked, shape=shape, parts_everywhere=self._parts_everywhere)
        if not self._edits:
            return hooks
        lengths = group.lengths if any(needs_lengths(edits.given) for edits in group.by_edits) else None
        live = group.flags_of(members)
        return replace(hooks, edits=self._edits, read=self._reads, at=group.at(self.layer), live=live, lengths=lengths)


def _queries(member: Member) -> Any:
    """Its rows that the sites in OF_QUERIES have."""
    count = len(member.chunk.ids)
    every = np.minimum(np.arange(power_of_two(count)), count - 1)
    return every if member.chunk.queries is None else member.chunk.queries
