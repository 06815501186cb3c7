"""What the pass up keeps of a group, and what the pass down holds of it."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.tree_util import register_dataclass

from kimi_k3.attention import before_attention
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.hooks import Earlier
from kimi_k3.model import embedded
from kimi_k3.moe import add_experts, show_hidden
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner.calls import AT_HAND, GroupCall
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Members
from kimi_k3.offload.runner.learned import Learned
from kimi_k3.offload.runner.reverse.keeper import Keeper
from kimi_k3.offload.runner.reverse.pullbacks import Pulled, pull
from kimi_k3.ops import by_row
from kimi_k3.router import Routes
from kimi_k3.site_table import site_table
from kimi_k3.stages import Stage, has_site

BY_CHOICE = ("expert_hidden", "expert_out")  # where one is touched, each choice's output is kept by itself


@register_dataclass
@dataclass
class KeptLayer:
    """All the rest of a layer is computed again from these. Most layers have only the first two."""

    before: Any = None  # the running sum, before attention
    outputs: Any = None  # of the routed experts
    hidden: Any = None  # `expert_hidden`, before any edit and after
    embedding: Any = None  # before any edit
    read: dict[str, Any] = field(default_factory=dict)  # the values that edits read


class ReverseCall(GroupCall):
    """A choice's own sites need each choice's gradient, which is that of `expert_out`."""

    def __init__(
        self,
        layer: int,
        group: Group,
        check: FiniteCheck | None = None,
        not_captured: Container[str] = AT_HAND,
        earlier: Earlier | None = None,
    ) -> None:
        super().__init__(layer, group, check, not_captured, earlier)
        if any(map(self.touches, BY_CHOICE)):
            self._captures |= {"expert_out"}


class KeepingCall(ReverseCall):
    """The `call` of the pass up. It keeps what passes between stages."""

    def __init__(self, layer: int, group: Group, check: FiniteCheck, keeper: Keeper) -> None:
        super().__init__(layer, group, check)
        self.joins = False
        self.kept = KeptLayer()
        self.routes: Routes | None = None  # on the host
        self._keep = keeper.keep

    def __call__(self, stage: Stage, *arguments: Any) -> Any:
        kept = self.kept
        if stage is embedded:
            kept.embedding = self._keep(arguments[0].total, is_overwritten=True)
        if stage is before_attention:
            kept.before = self._keep(arguments[2].total, is_overwritten=True)
        if stage is add_experts:
            routes, outputs = arguments
            self.routes, kept.outputs = routes._replace(logits=None), self._keep(outputs)
        result = super().__call__(stage, *arguments)
        if stage is show_hidden:
            kept.hidden = self._keep((arguments[0], result[0]))
        return result

    def end(self) -> tuple[KeptLayer, Routes | None]:
        return replace(self.kept, read=self._keep(self.earlier.values)), self.routes


class Tape:
    gradient: Stream  # of the stream, at the point that the pass down has reached

    def __init__(
        self,
        config: Config,
        group: Group,
        keeper: Keeper,
        learned: Learned,
        layers: list[tuple[KeptLayer, Routes | None]],
        last: Stream,
    ) -> None:
        """`last` is the stream after the top layer. Its bank serves every layer, since later entries are masked."""
        self.group = group
        self.wait = keeper.wait
        self.learned = learned
        self.output: Any = last.total  # of the current layer
        self._bring = keeper.bring
        self._layers = layers
        self._brought: dict[int, KeptLayer] = {}
        self._bank = last.bank
        self._sites = site_table(config).keys()
        self.kept = KeptLayer()
        self.enter(config.layers - 1)

    def routes_in(self, layer: int) -> Routes:
        routes = self._layers[layer][1]
        assert routes
        return routes

    def bring(self, layer: int) -> None:
        """Start copying what was kept of a layer."""
        if layer not in self._brought:
            self._brought[layer] = self._bring(self._layers[layer][0])

    def enter(self, layer: int) -> None:
        """From the top layer down."""
        del self._layers[layer + 1 :]
        self.learned.pop(self.kept.read)
        self.bring(layer)
        self.kept = self._brought.pop(layer)
        self.learned.watch(self.kept.read)
        read = Earlier(self.kept.read)
        self.again = GroupCall(layer, self.group, None, self._sites, read)  # for computing values once more
        self.pulling = ReverseCall(layer, self.group, None, (), read)  # whose visits have the values and the gradients

    def stream(self, total: Any, entered: int) -> Stream:
        return Stream(total, self._bank, integers(entered), self.group.kernels)

    def pull(
        self,
        stage: Stage,
        statics: tuple[Any, ...],
        constants: tuple[Any, ...],
        inputs: tuple[Any, ...],
        gradient: Any,
        members: Members | None = None,
    ) -> Pulled:
        """Take the gradient of a stage's result back to its inputs, to its sites and to the learned arrays."""
        program = partial(pull, self.learned, stage, of_reads=self._of_reads(stage, members))
        return self.pulling.visit(members).run(stage, program, statics, constants, inputs, gradient)

    def has_been_read(self, site: str) -> bool:
        """Whether an edit that read the site has given it a gradient which is yet to be taken back."""
        return site in self.kept.read and self.learned.gradient(self.kept.read[site]) is not None

    def _of_reads(self, stage: Stage, members: Members | None) -> dict[str, Any]:
        """A stage that runs in turns takes each turn's rows."""
        values = {
            site: value for site, value in self.kept.read.items() if has_site(stage, site) and self.has_been_read(site)
        }
        if members is None:
            gradients = self.learned.pop(values)
            self.learned.watch(values)
            return gradients
        flags = self.group.flags_of(members)
        gradients = {site: self.learned.gradient(value) for site, value in values.items()}
        return {site: jnp.where(by_row(flags != 0, gradient), gradient, 0) for site, gradient in gradients.items()}
