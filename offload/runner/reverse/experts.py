"""Taking gradients back through a layer's routed experts. They are read and batched as on the way up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.machine.backend import WHOLE, ExpertWork
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.experts.exchange import apply_arriving, spread
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.learned import Learned
from kimi_k3.router import Routes

NEXT_TO_ZERO = np.finfo(np.float32).tiny  # a weight of 0 would keep its expert from being read


class Choices(NamedTuple):
    """A group's routes, and which of its choices need their expert."""

    group: Group
    routes: Routes
    live: NDArray[np.bool_]
    apart: bool  # whether each choice's output has a gradient of its own, in which its weight is already
    step: str = WHOLE

    def work(self, config: Config, layer: int, learned: Learned) -> ExpertWork:
        group = self.group
        weights = np.where(self.routes.weights == 0, NEXT_TO_ZERO, self.routes.weights)
        routes = Routes(self.routes.ids, np.where(self.live, weights, 0).astype(np.float32))
        changes = group.spec.changes.of_experts(config, layer)
        work = ExpertWork(
            routes,
            group.backend,
            group.rows,
            group.spec.dtype.name,
            False,
            True,
            changes,
            is_reverse=True,
            learned=learned,
        )
        return work.by_choice(self.live, self.step) if self.apart else work


class ReverseExperts:
    """Making one starts the reads."""

    def __init__(self, source: LayerSource, layer: int, groups: list[Choices], learned: Learned) -> None:
        self.groups = groups
        self._source = source
        self._layer = layer
        works = [choices.work(source.config, layer, learned) for choices in groups]
        self._devices = spread(source.config, source.settings.parallel, works, None, source.settings.piece_rows)
        for number, batches in source.on_each_device(self._devices.batches):
            source.request_experts(layer, number, batches.wanted, batches.any_order)

    def pull(self, inputs: list[Array], gradients: list[Array]) -> list[tuple[Array, Any]]:
        """For each group, the gradients of its input and of its weights, given that of its experts' outputs.

        An input or a gradient is for each row, or for each of its choices.
        """
        self._devices.put_inputs(map(side_by_side, self._source.between(inputs), gradients))
        apply_arriving(self._source, self._layer, self._devices.batches)
        sums = self._devices.sums()
        del self._devices
        return [
            (as_input(total, x), None if of_weights is None else of_weights.reshape(choices.live.shape))
            for (total, of_weights), x, choices in zip(sums, inputs, self.groups, strict=True)
        ]


@compiled()
def side_by_side(x: Float[Array, "... given"], gradient: Float[Array, "... result"]) -> Float[Array, "_ given+result"]:
    rows, each = (array.reshape(-1, array.shape[-1]).astype(jnp.float32) for array in (x, gradient))
    return jnp.concatenate([jnp.repeat(rows, len(each) // len(rows), axis=0), each], axis=1)


@compiled()
def as_input(total: Float[Array, "_ given"], x: Float[Array, "... given"]) -> Float[Array, "... given"]:
    return total.reshape(*x.shape[:-1], -1, x.shape[-1]).sum(axis=-2).astype(x.dtype)
