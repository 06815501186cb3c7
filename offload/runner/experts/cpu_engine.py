"""The host's cores as a second engine. In decoding they multiply some weights where those lie, in host memory.

Which ones follows from the spec and each token's own route, never from a cache, a batch or a clock.
"""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.paging.link import Staged
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.experts.on_cpu import in_calls
from kimi_k3.offload.runner.experts.routes import Route, Sum, sorted_choices
from kimi_k3.offload.runner.groups import Group


class CPUEngine:
    """One group's work in a layer. Making one starts on the weights that are in host memory, and does not wait."""

    def __init__(self, weights: LayerSource, layer: int, group: Group, route: Route) -> None:
        self._weights, self._route, self._kernels, config = weights, route, group.cpu.kernels, weights.config
        self._z, *x = weights.settings.fetch([group.latent_in, *[group.mlp_in] * group.cpu.shared])
        own, k = np.zeros_like(route.weights), route.ids.shape[1]
        for member in group.live:
            place = member.tokens, slice(group.cpu.first_of(group.k_of(member)), None)
            own[place] = route.weights[place]
        self._cells, self._counts = sorted_choices([route._replace(weights=own)], config.moe.experts)
        self._table = np.zeros((2, route.rows * k), np.int32)
        self._table[:, : len(self._cells)] = self._cells, own.ravel()[self._cells].view(np.int32)
        self._results: Any = None
        self.wanted = np.flatnonzero(self._counts).tolist()
        self._left, host = set(self.wanted), weights.gpu_experts.host
        self.apply({expert: staged for expert in self.wanted if (staged := host.cached(layer, expert))})

        self.shared_out = None
        if x and config.moe.shared_experts:
            with jax.default_device(weights.settings.cpu):
                mixture = weights.shared_on_cpu(layer).weights(self._kernels, group.spec.rounded)
                self.shared_out = stages.prepare(config, mixture, *x)[1]
        self.for_gpu = route._replace(weights=np.where(own != 0, 0, route.weights), places=group.cpu.first_of(k))

    def apply(self, arrived: dict[int, Staged]) -> Any:
        """Returns what must be ready before their buffers are reused."""
        chosen = [expert for expert in arrived if expert in self._left]
        self._left.difference_update(chosen)
        with jax.default_device(self._weights.settings.cpu):
            for group, spans in in_calls({expert: arrived[expert].on_cpu for expert in chosen}, self._counts):
                arguments = group, spans, self._z, self._table, self._results, self._kernels
                self._results = stages.sum_experts(self._weights.config, *arguments)
        return self._results

    def sum(self) -> Sum | None:
        """On the host. None if it had no expert."""
        assert not self._left, "every expert of the share has come"
        if self._results is None:
            return None
        norms: NDArray[np.float32] | None = None
        if self._route.with_norms:
            norms = np.zeros(self._route.ids.shape, np.float32)
            norms.reshape(-1)[self._cells] = np.asarray(self._results.norms)[: len(self._cells)]
        return Sum(np.asarray(self._results.total), norms)  # type: ignore[arg-type]
