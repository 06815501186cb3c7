"""The host's cores as a second engine. In decoding they multiply some weights where those lie, in host memory.

Which ones follows from the spec and each token's own route, never from a cache, a batch or a clock.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from kimi_k3.offload.paging.link import Staged
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.expert_batches import ExpertBatches
from kimi_k3.offload.runner.expert_routes import Route, Sum
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.hooks import at_sites


def divide(route: Route, group: Group) -> tuple[Route, Route]:
    """The GPU's part of a group's route, and the CPU's."""
    weights = np.zeros_like(route.weights)
    for member in group.live:
        place = member.tokens, slice(group.cpu.first_of(group.k_of(member)), None)
        weights[place] = route.weights[place]
    first = group.cpu.first_of(route.ids.shape[1])
    on_device = route.on_device and (route.on_device[0], stages.first_columns(route.on_device[1], first))
    on_gpu = route._replace(weights=np.where(weights != 0, 0, route.weights), on_device=on_device)
    return on_gpu, route._replace(weights=weights, kernels=group.cpu.kernels, on_device=None)


class CPUEngine:
    """One layer's work. Making one starts on the weights that are in host memory. The others follow once read."""

    def __init__(self, weights: LayerSource, layer: int, routes: dict[Group, Route]) -> None:
        self._weights, self._layer, self._groups = weights, layer, list(routes)
        config, cache, sharing = weights.config, weights.gpu_experts, [g for g in routes if g.cpu.shared]
        inputs = weights.settings.fetch([group.latent_in for group in routes] + [group.mlp_in for group in sharing])
        self._shared: dict[Group, Any] = {}
        with self._on_cpu():
            self._batches = ExpertBatches(config, list(routes.values()), weights.settings.piece_rows)
            for place in range(len(routes)):
                self._batches.put_input(place, inputs[place])
            self._left = set(wanted := self._batches.wanted)
            self._apply({expert: staged for expert in wanted if (staged := cache.host.cached(layer, expert))})
            for group, x in zip(sharing, inputs[len(routes) :], strict=True):
                spec, block = group.spec, weights.shared_on_cpu(layer)
                mixture = block.weights(group.cpu.kernels, spec.rounded, None, spec.simulated)
                self._shared[group] = stages.prepare(config, mixture, x)[1]
        cache.share(wanted, self._apply)

    def add_to(self, group: Group, on_gpu: Sum) -> Sum:
        """The whole sum of a group's routed experts. Its shared experts' output is handed over too."""
        if group not in self._groups:
            return on_gpu
        with self._on_cpu():
            total, norms = self._batches.get_sum(self._groups.index(group))
        if group in self._shared:
            group.shared_out = jax.device_put(np.asarray(self._shared[group]))
            if group.touches("shared_out", self._layer):
                group.shared_out = at_sites(stages.visit_shared, self._layer, group)(group.shared_out)
        return Sum(
            stages.add(on_gpu.total, np.asarray(total)),
            None if norms is None or on_gpu.norms is None else norms + on_gpu.norms,
        )

    def _apply(self, arrived: dict[int, Staged]) -> Any:
        if not (own := {expert: staged for expert, staged in arrived.items() if expert in self._left}):
            return None
        self._left -= own.keys()
        with self._on_cpu():
            return self._batches.apply({expert: staged.on_cpu for expert, staged in own.items()})

    @contextlib.contextmanager
    def _on_cpu(self) -> Iterator[None]:
        with jax.default_device(self._weights.settings.cpu):
            yield
