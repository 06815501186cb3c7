"""Taking gradients back through a layer's routed experts. They are read and batched as on the way up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.offload.machine.backend import ExpertWork
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.experts.exchange import apply_arriving, spread
from kimi_k3.offload.runner.groups import Group
from kimi_k3.router import Routes

NEXT_TO_ZERO = np.finfo(np.float32).tiny  # a weight of 0 would keep its expert from being read


class Choices(NamedTuple):
    """A group's routes, and which of its choices need their expert."""

    group: Group
    routes: Routes
    live: NDArray[np.bool_]
    apart: bool  # whether each choice's output has a gradient of its own, in which its weight is already

    def work(self) -> ExpertWork:
        """Choices that are apart have a row each."""
        ids, weights = self.routes.ids, np.where(self.routes.weights == 0, NEXT_TO_ZERO, self.routes.weights)
        routes = Routes(ids, np.where(self.live, weights, 0).astype(np.float32))
        if self.apart:
            routes = Routes(ids.reshape(-1, 1), self.live.reshape(-1, 1).astype(np.float32))
        dtype = self.group.spec.dtype.name
        return ExpertWork(routes, self.group.backend, len(routes.ids), dtype, False, with_norms=True, is_reverse=True)


class ReverseExperts:
    """Making one starts the reads."""

    def __init__(self, source: LayerSource, layer: int, groups: list[Choices]) -> None:
        self._source = source
        self._layer = layer
        self._groups = groups
        works = [choices.work() for choices in groups]
        self._devices = spread(source.config, source.settings.parallel, works, None, source.settings.piece_rows)
        for number, batches in source.on_each_device(self._devices.batches):
            source.request_experts(layer, number, batches.wanted, batches.any_order)

    def pull(
        self, inputs: list[Float[Array, "rows latent"]], gradients: list[Float[Array, "... latent"]]
    ) -> list[tuple[Float[Array, "rows latent"], Any]]:
        """For each group, the gradients of its input and of its weights, given that of its experts' outputs."""
        self._devices.put_inputs(map(side_by_side, inputs, gradients))
        apply_arriving(self._source, self._layer, self._devices.batches)
        return [
            (as_input(total, z), None if of_weights is None else of_weights.reshape(choices.live.shape))
            for (total, of_weights), z, choices in zip(self._devices.sums(), inputs, self._groups, strict=True)
        ]


@compiled()
def side_by_side(z: Float[Array, "rows latent"], gradient: Float[Array, "... latent"]) -> Float[Array, "_ 2*latent"]:
    each = gradient.reshape(-1, z.shape[1]).astype(jnp.float32)
    return jnp.concatenate([jnp.repeat(z, len(each) // len(z), axis=0).astype(jnp.float32), each], axis=1)


@compiled()
def as_input(total: Float[Array, "_ latent"], z: Float[Array, "rows latent"]) -> Float[Array, "rows latent"]:
    return total.reshape(len(z), -1, z.shape[1]).sum(axis=1).astype(z.dtype)
