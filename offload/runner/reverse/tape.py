"""What the reverse pass holds of a group: what the pass up kept, and the gradients so far."""

from typing import Any

import jax.numpy as jnp

from kimi_k3.attnres import Stream
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.offload.runner.hooks import hooks_for
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.sites import NO_SITES


class Tape:
    """For each layer, `layers` has the values that `Group.keep` was given there."""

    gradient: Stream  # of the stream, at the point that the pass has reached

    def __init__(self, group: Group, up: Group, layers: list[dict[str, Any]]) -> None:
        self.group, self.layers, self._bank = group, layers, up.stream.bank  # entries of later blocks are masked
        self.output: Any = up.stream.total  # of the current layer
        self.found: dict[Group | Member, Captures] = {}  # the gradients at the sites whose values they have `seen`

    def stream(self, total: Any, entered: int) -> Stream:
        return Stream(jnp.asarray(total), self._bank, jnp.int32(entered), self.group.kernels)

    def pull(self, stage: Any, layer: int, *arguments: Any, member: Member | None = None) -> pullbacks.Pulled:
        """`arguments` are the stage's statics, its constants, its inputs, and its result's gradient."""
        owner, hooks = member or self.group, hooks_for(stage.__name__, layer, self.group, member)
        pulled = stage(*arguments, hooks or NO_SITES.hooks)
        owner.seen |= pulled.values
        self.found.setdefault(owner, {}).update(pulled.gradients)
        return pulled
