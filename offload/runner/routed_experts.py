"""A layer's routed experts: from the chunks' routes, through each device's cache and reads, to the weighted sums."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.batch import Activations
from kimi_k3.offload.runner.expert_batches import ExpertBatches, Route, Sum
from kimi_k3.offload.runner.expert_exchange import ExpertExchange

GPU_EXPERTS_PER_CALL = 4  # for one decoded token; with a call for each, the host would fall behind the link


class RoutedExperts:
    """Making one starts the reads. Then call `put_inputs`, and then `sums`."""

    def __init__(self, weights: LayerSource, layer: int, batch: list[Activations], data_parallel: bool) -> None:
        self._weights, self._layer = weights, layer
        config, settings, parallel = weights.config, weights.settings, weights.settings.parallel
        decoding = not data_parallel and all(own.chunk.rows == 1 for own in batch)
        routes = [_route(config, own, *arrays) for own, arrays in zip(batch, self._read(batch, decoding), strict=True)]
        per_call = GPU_EXPERTS_PER_CALL if settings.runs_ahead and not (data_parallel or batch[1:]) else 1
        self._exchange = None
        if parallel.count == 1:
            self._batches = [ExpertBatches(config, routes, settings.piece_rows, per_call)]
        else:
            homes = [parallel.placements.index(own.chunk.sequence.device) for own in batch] if data_parallel else None
            self._exchange = ExpertExchange(config, parallel, routes, homes, settings.piece_rows, per_call)
            self._batches = self._exchange.batches
        for number, cache in weights.on_each_device(weights.experts):
            cache.request(layer, self._batches[number].wanted, self._batches[number].any_order)

    def put_inputs(self, inputs: Iterator[Float[Array, "rows latent"]]) -> None:
        if self._exchange:
            self._exchange.put_inputs(inputs)
        else:
            for place, z in enumerate(inputs):
                self._batches[0].put_input(place, z)

    def sums(self) -> Iterator[Sum]:
        """Apply each expert as it arrives. The devices are given one each in turn, and compute at the same time."""
        weights = self._weights
        turns = [
            itertools.starmap(batches.apply, cache.take(self._layer))
            for batches, cache in zip(self._batches, weights.experts, strict=True)
        ]
        while results := [result for _, turn in weights.on_each_device(turns) if (result := next(turn, None))]:
            if not weights.settings.runs_ahead:
                jax.block_until_ready(results)
        return (self._exchange or self._batches[0]).sums()

    def _read(self, batch: list[Activations], decoding: bool) -> list[tuple[Any, Any]]:
        """Each chunk's ids and weights on the host, in one wait for the device."""
        arrays = [array for own in batch if own.routing for array in (own.routing.ids, own.routing.weights)]
        settings = self._weights.settings
        driver = settings.gpu.driver if settings.gpu and decoding else None
        values = driver.get(arrays) if driver else jax.device_get(arrays)
        read = list(zip(values[::2], values[1::2], strict=True))
        if settings.gpu and decoding:
            chosen = [expert for ids, weights in read for expert in ids[weights != 0].tolist()]
            for number, cache in self._weights.on_each_device(self._weights.experts):
                cache.send_early(self._layer, settings.parallel.owned_by(number, chosen))
        return read


def _route(config: Config, own: Activations, ids: NDArray[np.int32], weights: NDArray[np.floating]) -> Route:
    assert own.routing is not None
    chunk, spec = own.chunk, own.chunk.sequence.spec
    ids, weights = ids[: len(chunk.ids)], weights[: len(chunk.ids)]
    if not 0 <= ids.min() <= ids.max() < config.moe.experts:
        raise K3Error(f"A routing policy chose an expert outside 0 to {config.moe.experts - 1}.")
    if not np.isfinite(weights).all() and np.isfinite(own.routing.scores.affinity).all():
        raise K3Error("A routing policy gave a weight that is NaN or infinite.")
    with_norms = "expert_norms" in chunk.capture
    return Route(ids, weights, chunk.rows, spec.dtype.name, spec.kernels, with_norms, own.routing.weights)
