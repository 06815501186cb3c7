"""What the pass up keeps of a group, and what the pass down holds of it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.attention import after_attention, before_attention
from kimi_k3.attnres import Stream, TapWeights
from kimi_k3.config import Config
from kimi_k3.moe import ExpertOutputs, add_experts
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.compiling import copied
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Members
from kimi_k3.offload.runner.reverse.pullbacks import Pulled, pullback_of
from kimi_k3.router import Routes
from kimi_k3.site_table import site_table
from kimi_k3.stages import Stage


class Keeper:
    """Keeps copies for the pass down: on a GPU if the plan has found room there, or else in host memory."""

    def __init__(self, settings: Settings, on_gpu: bool) -> None:
        self._settings = settings
        self._on_gpu = on_gpu

    def keep(self, tree: Any, is_overwritten: bool = False) -> Any:
        if self._on_gpu:
            return copied(tree) if is_overwritten else tree
        return jax.tree.map(np.array, tree)

    def wait(self, tree: Any) -> Any:
        """Unless the host may run ahead. Queued work would hold memory, and buffers that are about to be reused."""
        return tree if self._settings.runs_ahead else jax.block_until_ready(tree)


@dataclass(init=False)
class KeptLayer:
    """A layer without experts has no `routes` or `outputs`."""

    before: Any  # the running sum, before attention
    middle: Any  # and after it
    after_weights: TapWeights  # so that the layer's two halves need not be in memory together
    routes: Routes  # with the ids and weights on the host
    outputs: ExpertOutputs


class KeepingCall(GroupCall):
    """The `call` of the pass up. It keeps what passes between stages."""

    def __init__(self, layer: int, group: Group, check: FiniteCheck, keeper: Keeper, kept: KeptLayer) -> None:
        super().__init__(layer, group, check)
        self.joins = False
        self._keep = keeper.keep
        self._kept = kept

    def __call__(self, stage: Stage, *arguments: Any) -> Any:
        kept = self._kept
        if stage is before_attention:
            _, weights, stream = arguments
            kept.before = self._keep(stream.total, is_overwritten=True)
            kept.after_weights = self._keep(weights.after)
        if stage is add_experts:
            kept.routes, kept.outputs = self._keep(arguments)
        result = super().__call__(stage, *arguments)
        if stage is after_attention:
            kept.middle = self._keep(result[0].total, is_overwritten=True)
        return result


class Tape:
    gradient: Stream  # of the stream, at the point that the pass down has reached

    def __init__(self, config: Config, group: Group, keeper: Keeper, layers: list[KeptLayer], last: Stream) -> None:
        """`last` is the stream after the top layer. Its bank serves every layer, since later entries are masked."""
        self.group = group
        self.wait = keeper.wait
        self.output: Any = last.total  # of the current layer
        self._layers = layers
        self._bank = last.bank
        self._sites = site_table(config).keys()
        self.enter(config.layers - 1)

    def enter(self, layer: int) -> None:
        """From the top layer down."""
        del self._layers[layer + 1 :]
        self.kept = self._layers[layer]
        self.again = GroupCall(layer, self.group, not_captured=self._sites)  # for computing values once more
        self.pulling = GroupCall(layer, self.group, not_captured=())  # whose visits have the values and the gradients

    def stream(self, total: Any, entered: int) -> Stream:
        return Stream(jnp.asarray(total), self._bank, integers(entered), self.group.kernels)

    def pull(
        self,
        stage: Stage,
        statics: tuple[Any, ...],
        constants: tuple[Any, ...],
        inputs: tuple[Any, ...],
        gradient: Any,
        members: Members | None = None,
    ) -> Pulled:
        """Take the gradient of a stage's result back to its inputs, and to its sites."""
        return self.pulling.visit(members).run(stage, pullback_of(stage), statics, constants, inputs, gradient)
