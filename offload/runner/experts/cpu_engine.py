"""The host's cores as a second engine beside a GPU. In decoding they multiply some weights where those lie.

Which ones follows from the spec and each token's own route, never from a cache, a batch or a clock.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.moe import prepare
from kimi_k3.offload.backends.cpu import WeightedSum
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.paging.gpu_source import GPUSource
from kimi_k3.offload.paging.link import Staged
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.router import Routes
from kimi_k3.weight_changes import WeightChanges


class Divided(NamedTuple):
    """A group's choices in a layer, divided between the two engines."""

    call: GroupCall
    for_gpu: ExpertWork
    weights: NDArray[np.float32]  # of the CPU's choices; the others have 0
    latent_in: NDArray[Any]
    mlp_in: NDArray[Any] | None  # if the CPU has the shared experts


def divide(
    source: GPUSource,
    call: GroupCall,
    work: ExpertWork,
    latent_in: Float[Array, "rows latent"],
    mlp_in: Float[Array, "rows width"],
) -> Divided:
    share = call.group.cpu
    has_shared = share.shared and source.config.moe.shared_experts
    z, *x = source.settings.fetch([latent_in, mlp_in] if has_shared else [latent_in])
    is_cpus = share.takes(work.ids) if work.on_device else _taken_by_k(call, work.ids)
    for_gpu = work._replace(routes=Routes(work.ids, np.where(is_cpus, 0, work.weights)), left_to_cpu=share)
    return Divided(call, for_gpu, np.where(is_cpus, work.weights, 0), z, x[0] if x else None)


def _taken_by_k(call: GroupCall, ids: NDArray[np.int32]) -> NDArray[np.bool_]:
    """For a group with several policies, whose routes may have different lengths."""
    is_cpus = np.zeros(ids.shape, bool)
    for member in call.live:
        route = member.tokens, slice(member.k_in(call.layer))
        is_cpus[route] = call.group.cpu.takes(ids[route])
    return is_cpus


class CPUEngine:
    """A layer's work for groups that have one type of activations, so that each expert is read once for them all.

    Making one starts on the weights that are in host memory, and does not wait.
    """

    def __init__(self, source: GPUSource, layer: int, groups: list[Divided]) -> None:
        config = source.config
        self._source = source
        self._layer = layer
        *starts, rows = np.cumsum([0, *(len(group.latent_in) for group in groups)]).tolist()
        self._starts = dict(zip((group.call for group in groups), starts, strict=True))
        shape = rows, max(group.weights.shape[1] for group in groups)
        ids = np.zeros(shape, np.int32)
        weights = np.zeros(shape, np.float32)
        for group in groups:
            ids[self._place(group)] = group.for_gpu.ids
            weights[self._place(group)] = group.weights

        z = np.concatenate([group.latent_in for group in groups])
        kernels = source.settings.cpu_share.kernels
        self._sum = WeightedSum(kernels.name, z, ids, weights, config.situ_caps or (None, None))
        wanted = sorted(set(ids[weights != 0].tolist()))
        [cache] = source.experts
        held = {expert: staged.on_cpu for expert in wanted if (staged := cache.host.cached(layer, expert))}
        self._unread = set(wanted) - held.keys()
        self._started = self._sum.start(held, source.cpu_thread)
        cache.share(wanted, self._apply)
        self._shared_outs = {group.call: self._apply_shared(group) for group in groups if group.mlp_in is not None}

    def finish(self, group: Divided, of_gpu: Sum, is_last: bool) -> tuple[list[Any], Any, Any]:
        """Wait for the CPU. Returns the sums of both engines, their norms, and the shared experts' output or None."""
        sums: list[Any] = [of_gpu.total]
        norms = of_gpu.norms
        if group.weights.any():
            total = self._total[self._starts[group.call] :][: len(group.latent_in)]
            sums = [*(sums if group.for_gpu.weights.any() else []), total]
            norms = None if norms is None else norms + self._norms[self._place(group)]
        if (shared_out := self._shared_outs.pop(group.call, None)) is None:
            return sums, norms, None
        # Copies go in turn, and each waits for what was computed before it. In this order the link need not wait.
        sums, shared_out = self._source.link.put((sums, np.asarray(shared_out)))
        if is_last:
            self._source.send_through(self._layer + 2)
        return sums, norms, shared_out

    @functools.cached_property
    def _total(self) -> NDArray[np.float32]:
        assert not self._unread, "every expert of the share has come"
        self._started.result()
        return self._sum.total()

    @functools.cached_property
    def _norms(self) -> NDArray[np.float32]:
        return self._sum.norms

    def _place(self, group: Divided) -> tuple[slice, slice]:
        """Of its choices, among those of all the groups."""
        start = self._starts[group.call]
        tokens, k = group.weights.shape
        return slice(start, start + tokens), slice(k)

    def _apply(self, arrived: dict[int, Staged]) -> None:
        """For experts that had to be read. This waits, so their buffers can be reused."""
        chosen = {expert: staged.on_cpu for expert, staged in arrived.items() if expert in self._unread}
        self._unread -= chosen.keys()
        self._sum.start(chosen, self._source.cpu_thread).result()

    def _apply_shared(self, group: Divided) -> Float[Array, "rows width"]:
        source = self._source
        with jax.default_device(source.settings.cpu):
            block = source.shared_on_cpu(self._layer)
            mixture = block.weights(source.settings.cpu_share.kernels, WeightChanges(group.call.group.spec.rounded))
            return alone(prepare, source.config, mixture, group.mlp_in)[1]
