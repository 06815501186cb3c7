"""The host's cores as a second engine beside a GPU. In decoding they multiply some weights where those lie.

Which ones follows from the spec and each token's own route, never from a cache, a batch or a clock.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.moe import prepare
from kimi_k3.offload.backends.cpu import WeightedSum
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.paging.gpu_source import GPUSource
from kimi_k3.offload.paging.link import Staged
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.compiling import alone
from kimi_k3.router import Routes


class CPUEngine:
    """One group's work in a layer. Making one starts on the weights that are in host memory, and does not wait."""

    def __init__(
        self,
        source: GPUSource,
        call: GroupCall,
        work: ExpertWork,
        latent_in: Float[Array, "rows latent"],
        mlp_in: Float[Array, "rows width"],
    ) -> None:
        config, layer, share = source.config, call.layer, call.group.cpu
        self._source = source
        self._layer = layer
        z, *x = source.settings.fetch([latent_in, mlp_in] if share.shared else [latent_in])

        weights = np.zeros(work.weights.shape, np.float32)
        for member in call.live:
            places = member.tokens, slice(share.first_of(member.k_in(layer)), None)
            weights[places] = work.weights[places]
        self._wanted = sorted(set(work.ids[weights != 0].tolist()))
        self._sum = WeightedSum(share.kernels.name, z, work.ids, weights, config.situ_caps or (None, None))
        [cache] = source.experts
        held = {expert: staged.on_cpu for expert in self._wanted if (staged := cache.host.cached(layer, expert))}
        self._unread = set(self._wanted) - held.keys()
        self._started = self._sum.start(held, source.cpu_thread)
        cache.share(self._wanted, self._apply)

        self._shared_out = None
        if share.shared and config.moe.shared_experts:
            with jax.default_device(source.settings.cpu):
                mixture = source.shared_on_cpu(layer).weights(share.kernels, call.group.spec.rounded)
                _, self._shared_out = alone(prepare, config, mixture, *x)

        left = Routes(work.ids, np.where(weights != 0, 0, work.weights))
        self.for_gpu = work._replace(routes=left, places=share.first_of(work.ids.shape[1]))

    def finish(self, of_gpu: Sum, is_last: bool) -> tuple[list[Any], Any, Any]:
        """Wait for the CPU. Returns the sums of both engines, their norms, and the shared experts' output or None."""
        sums: list[Any] = [of_gpu.total]
        norms = of_gpu.norms
        if self._wanted:
            assert not self._unread, "every expert of the share has come"
            self._started.result()
            sums = [*(sums if self.for_gpu.weights.any() else []), self._sum.total()]
            norms = None if norms is None else norms + self._sum.norms
        if self._shared_out is None:
            return sums, norms, None
        # Copies go in turn, and each waits for what was computed before it. In this order the link need not wait.
        sums, shared_out = self._source.link.put((sums, np.asarray(self._shared_out)))
        if is_last:
            self._source.send_through(self._layer + 2)
        return sums, norms, shared_out

    def _apply(self, arrived: dict[int, Staged]) -> None:
        """For experts that had to be read. This waits, so their buffers can be reused."""
        chosen = {expert: staged.on_cpu for expert, staged in arrived.items() if expert in self._unread}
        self._unread -= chosen.keys()
        self._sum.start(chosen, self._source.cpu_thread).result()
