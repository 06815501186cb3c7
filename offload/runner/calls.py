"""The runner's `call`: it runs a group's stages in one layer, with the captures and edits of the group's chunks."""

from collections.abc import Container
from functools import partial
from typing import Any

import jax
import numpy as np

from kimi_k3.hooks import Visit
from kimi_k3.moe import add_experts
from kimi_k3.offload.machine.compiled import Program
from kimi_k3.offload.runner.compiling import copied, program_of
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.sites import NO_SITES, READ_ONLY, Hooks
from kimi_k3.stages import TRAITS, Stage

# These sites' values are at hand when a layer ends, so capturing them changes no stage.
AT_HAND = frozenset({"block_sum", "mlp_in", "expert_ids", "expert_weights"})


class GroupCall:
    """A stage is a program of its own. A part is one too, if the back end joins stages and it has no hooks."""

    def __init__(self, layer: int, group: Group, not_captured: Container[str] = AT_HAND) -> None:
        self.layer = layer
        self.group = group
        self.live = group.live()  # as the layer begins, since another thread may drop a sequence at any time
        self._edits = group.spec.edits.by_rows[group.rows].get(layer, {}) if group.spec.edits else {}
        capturing = (member.chunk for member in self.live if member.chunk.capture)
        self._captures = {site for chunk in capturing for site in chunk.captured_in(layer)}
        self._not_captured = not_captured
        self._visits: dict[Member | None, Visit] = {}

    def __call__(self, stage: Stage, *arguments: Any) -> Any:
        if TRAITS[stage].is_part:
            return program_of(stage)(*arguments) if self.joins(stage) else stage(self, *arguments)
        if stage is add_experts:
            _, outputs = arguments
            if len(outputs.sums) == 1 and outputs.each is None:  # not worth a call
                return outputs.sums[0]
        return self.run(stage, *arguments)

    def run(self, stage: Stage, *arguments: Any, member: Member | None = None) -> Any:
        """A stage that takes the whole group's rows, or one `member`'s."""
        program = program_of(stage)
        if not self._has_hooks(stage, member):
            return program(*arguments)
        hooked = program if self.group.backend.hooks_keep_bits else partial(_beside_plain, stage, program)
        return self.visit(member).run(stage, hooked, *arguments)

    def joins(self, stage: Stage) -> bool:
        return self.group.backend.joins_stages and not self._has_hooks(stage, None)

    def touches(self, site: str) -> bool:
        """Whether the site is captured or edited."""
        return site in self._edits or site in self._captures

    def visit(self, member: Member | None = None) -> Visit:
        """It has what the stages saw of the whole group, or of one member."""
        if member not in self._visits:
            self._visits[member] = Visit(self.layer, self._hooks(member))
        return self._visits[member]

    def _has_hooks(self, stage: Stage, member: Member | None) -> bool:
        return bool(self._edits or self._captures) and self.visit(member).touches(stage)

    def _hooks(self, member: Member | None) -> Hooks:
        wanted = member.chunk.captured_in(self.layer) if member else self._captures
        if not (wanted or self._edits):
            return NO_SITES.hooks
        capture = frozenset(site for site in wanted if site not in self._not_captured)
        queries = None
        if member and READ_ONLY in capture:
            queries = np.arange(member.rows) if member.chunk.queries is None else member.chunk.queries
        if not self._edits:
            return Hooks(capture, queries=queries)
        [chunk] = (only.chunk for only in self.group.members)
        at = chunk.at(np.int32(self.layer))
        return Hooks(capture, self._edits, at, np.int32(len(chunk.ids)), queries, chunk.sequence.lengths)


def _beside_plain(stage: Stage, program: Program, *arguments: Any, hooks: Hooks) -> Any:
    """XLA fuses a stage otherwise once it has hooks, and on a GPU its sums then round otherwise.

    So it runs on copies of what it overwrites, and unless an edit changed a value, the plain stage gives the result.
    """
    overwritten = TRAITS[stage].overwritten
    copies = (copied(value) if place in overwritten else value for place, value in enumerate(arguments))
    result, seen = program(*copies, hooks=hooks)
    is_changed = any(jax.device_get(seen.changed).values())
    return result if is_changed else program(*arguments), seen
