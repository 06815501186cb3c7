"""The routed experts of a layer: from the chunks' routes, through each device's cache and reads, to the chunks' sums."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.checkpoint.blocks import Bind
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import share
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.paging.experts import Experts
from kimi_k3.offload.paging.gpu_experts import GPUExperts
from kimi_k3.offload.paging.link import Link, Staged
from kimi_k3.offload.paging.reader import Reader
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.expert_batches import Mixtures, Route, Sum
from kimi_k3.offload.runner.expert_parallel import Meeting

GPU_GROUP = 4  # experts in one call; with one each, the host would fall behind the link


class RoutedExperts:
    """For each layer: `request`, `put_inputs`, and then `sums`."""

    def __init__(
        self, index: WeightIndex, settings: Settings, reader: Reader, traffic: Traffic, host_tier: type[Experts]
    ) -> None:
        self._config, self._settings, self._shares = index.config, settings, settings.shares
        gpu, kernels = settings.gpu, settings.kernels
        bind: Bind = Staged if gpu else lambda block, buffer: block.pack(share(buffer[: block.capacity]), kernels)
        self._tiers: list[Experts | GPUExperts] = []
        for _ in self._shares.devices:
            host, layers = host_tier(index, reader, traffic, bind), self._config.moe_layers
            self._tiers.append(GPUExperts(host, Link(gpu.driver, traffic, kernels), traffic, layers) if gpu else host)
        self._mixtures: list[Mixtures] = []
        self._meeting: Meeting | None = None

    def arrange(self, plan: Plan) -> None:
        for tier in self._tiers:
            tier.arrange(plan)

    def preload(self, layer: int, best: list[int]) -> None:
        for number, tier in self._on_each(self._tiers):
            tier.preload(layer, self._shares.among(best, number))

    def guess(self, layer: int, likely: list[int]) -> None:
        for number, tier in enumerate(self._tiers):
            if isinstance(tier, Experts):
                tier.guess(layer, self._shares.among(likely, number))

    def stop(self) -> None:
        self._mixtures, self._meeting = [], None
        for tier in self._tiers:
            tier.stop()

    def request(self, layer: int, chunks: list[Chunk], divided: bool) -> None:
        """Start the reads. In a `divided` pass, every device has chunks of its own."""
        config, shares, read = self._config, self._shares, self._read(layer, chunks, divided)
        routes = [_route(config, chunk, *arrays) for chunk, arrays in zip(chunks, read, strict=True)]
        shapes = (
            self._settings.piece_rows,
            GPU_GROUP if self._settings.runs_ahead and not (divided or chunks[1:]) else 1,
        )
        if shares.count == 1:
            self._mixtures = [Mixtures(config, routes, *shapes)]
        else:
            homes = [shares.placements.index(chunk.sequence.form.device) for chunk in chunks]
            self._meeting = Meeting(config, shares, routes, homes if divided else None, *shapes)
            self._mixtures = self._meeting.mixtures
        for number, tier in self._on_each(self._tiers):
            tier.request(layer, self._mixtures[number].wanted, self._mixtures[number].any_order)

    def put_inputs(self, inputs: Iterator[Float[Array, "rows latent"]]) -> None:
        if self._meeting:
            self._meeting.put_inputs(inputs)
        else:
            for place, z in enumerate(inputs):
                self._mixtures[0].put_input(place, z)

    def sums(self, layer: int) -> Iterator[Sum]:
        """The devices take turns to be given an expert, and compute at the same time."""
        turns = [
            itertools.starmap(own.apply, t.take(layer)) for own, t in zip(self._mixtures, self._tiers, strict=True)
        ]
        while results := [result for _, turn in self._on_each(turns) if (result := next(turn, None))]:
            if not self._settings.runs_ahead:
                jax.block_until_ready(results)
        del turns
        source, self._mixtures, self._meeting = self._meeting or self._mixtures[0], [], None
        return source.sums()

    def _read(self, layer: int, chunks: list[Chunk], divided: bool) -> list[tuple[Any, Any]]:
        """Each chunk's ids and weights, in one wait for the device."""
        arrays = [array for chunk in chunks if chunk.routing for array in (chunk.routing.ids, chunk.routing.weights)]
        gpu, decoding = self._settings.gpu, not divided and all(chunk.rows == 1 for chunk in chunks)
        values = gpu.driver.get(arrays) if gpu and gpu.driver and decoding else jax.device_get(arrays)
        read = list(zip(values[::2], values[1::2], strict=True))
        if gpu and decoding:
            chosen = [expert for ids, weights in read for expert in ids[weights != 0].tolist()]
            for number, tier in self._on_each(self._tiers):
                tier.hurry(layer, self._shares.among(chosen, number))
        return read

    def _on_each(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        for number, item in enumerate(items):
            with jax.default_device(self._shares.devices[number]):
                yield number, item


def _route(config: Config, chunk: Chunk, ids: NDArray[np.int32], shares: NDArray[np.floating]) -> Route:
    assert chunk.routing is not None
    ids, shares, own = ids[: chunk.count], shares[: chunk.count], chunk.sequence
    if not 0 <= ids.min() <= ids.max() < config.moe.experts:
        raise K3Error(f"A routing policy chose an expert outside 0 to {config.moe.experts - 1}.")
    if not np.isfinite(shares).all() and np.isfinite(chunk.routing.scores.affinity).all():
        raise K3Error("A routing policy gave a weight that is NaN or infinite.")
    return Route(ids, shares, chunk.rows, own.dtype.name, own.form.kernels, own.traced, chunk.routing.weights)
