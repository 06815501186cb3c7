"""What the pass up keeps of a group, and what the pass down holds of it."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from kimi_k3.attention import after_attention, before_attention
from kimi_k3.attnres import Stream, TapWeights
from kimi_k3.config import Config
from kimi_k3.moe import ExpertOutputs, add_experts
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Members
from kimi_k3.offload.runner.reverse.pullbacks import Pulled, pullback_of
from kimi_k3.router import Routes
from kimi_k3.site_table import site_table
from kimi_k3.stages import Stage


@dataclass(init=False)
class KeptLayer:
    """In host memory. A layer without experts has no `routes` or `outputs`."""

    before: NDArray[Any]  # the running sum, before attention
    middle: NDArray[Any]  # and after it
    after_weights: TapWeights  # so that the layer's two halves need not be in memory together
    routes: Routes
    outputs: ExpertOutputs


class KeepingCall(GroupCall):
    """The `call` of the pass up. It copies what passes between stages, which the next one may overwrite."""

    def __init__(self, layer: int, group: Group, check: FiniteCheck, kept: KeptLayer) -> None:
        super().__init__(layer, group, check)
        self._kept = kept

    def __call__(self, stage: Stage, *arguments: Any) -> Any:
        kept = self._kept
        if stage is before_attention:
            _, weights, stream = arguments
            kept.before, kept.after_weights = _on_host((stream.total, weights.after))
        if stage is add_experts:
            kept.routes, kept.outputs = _on_host(arguments)
        result = super().__call__(stage, *arguments)
        if stage is after_attention:
            kept.middle = _on_host(result[0].total)
        return result


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


class Tape:
    gradient: Stream  # of the stream, at the point that the pass down has reached

    def __init__(self, config: Config, group: Group, layers: list[KeptLayer], last: Stream) -> None:
        """`last` is the stream after the top layer. Its bank serves every layer, since later entries are masked."""
        self.group = group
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
        return Stream(jnp.asarray(total), self._bank, jnp.int32(entered), self.group.kernels)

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
