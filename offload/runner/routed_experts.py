"""A layer's routed experts: from the groups' routes, through each device's cache and reads, to the weighted sums."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.paging.forms import formats_in
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.expert_batches import ExpertBatches
from kimi_k3.offload.runner.expert_exchange import ExpertExchange
from kimi_k3.offload.runner.expert_routes import Route, Sum
from kimi_k3.offload.runner.groups import Group, Member

GPU_EXPERTS_PER_CALL = 4  # for one decoded token; with a call for each, the host would fall behind the link

Choices = dict[Member, tuple[NDArray[np.int32], NDArray[np.floating]]]  # each chunk's experts and their weights


class Outputs(NamedTuple):
    sum: Sum
    route: Route
    each: Float[Array, "rows k latent"] | None  # before their weights; only for the site `expert_out`


class RoutedExperts:
    """Making one starts the reads. Then call `put_inputs`, and then `sums`."""

    def __init__(self, weights: LayerSource, layer: int, groups: list[Group], data_parallel: bool) -> None:
        self._weights, self._layer = weights, layer
        config, settings, parallel = weights.config, weights.settings, weights.settings.parallel
        decoding = not data_parallel and all(group.is_decoding for group in groups)
        choices = self._read([member for group in groups for member in group.live], decoding)
        self._routes = [_routes(config, layer, group, choices) for group in groups]
        routes = [route for own in self._routes for route in own]
        per_call = GPU_EXPERTS_PER_CALL if settings.runs_ahead and not (data_parallel or routes[1:]) else 1
        self._exchange = None
        if parallel.count == 1:
            self._batches = [ExpertBatches(config, routes, settings.piece_rows, per_call)]
        else:
            devices = (group.device for group, own in zip(groups, self._routes, strict=True) for _ in own)
            homes = list(map(parallel.placements.index, devices)) if data_parallel else None
            self._exchange = ExpertExchange(config, parallel, routes, homes, settings.piece_rows, per_call)
            self._batches = self._exchange.batches
        for number, cache in weights.on_each_device(weights.experts):
            cache.request(layer, self._batches[number].wanted, self._batches[number].any_order)

    def put_inputs(self, inputs: Iterator[Float[Array, "rows latent"]]) -> None:
        inputs = (z for z, own in zip(inputs, self._routes, strict=True) for _ in own)
        if self._exchange:
            self._exchange.put_inputs(inputs)
        else:
            for place, z in enumerate(inputs):
                self._batches[0].put_input(place, z)

    def sums(self) -> Iterator[Outputs]:
        """Apply the experts as they arrive. The devices are given theirs in turn, and compute at the same time."""
        weights = self._weights
        turns = [
            map(batches.apply, cache.take(self._layer))
            for batches, cache in zip(self._batches, weights.experts, strict=True)
        ]
        while results := [result for _, turn in weights.on_each_device(turns) if (result := next(turn, None))]:
            if not weights.settings.runs_ahead and any(cache.is_reading for cache in weights.experts):
                jax.block_until_ready(results)
        return self._by_group((self._exchange or self._batches[0]).sums())

    def _by_group(self, sums: Iterator[Sum]) -> Iterator[Outputs]:
        for routes in self._routes:
            whole, *slots = islice(sums, len(routes))
            yield Outputs(whole, routes[0], stages.stack_slots([slot.total for slot in slots]) if slots else None)

    def _read(self, members: list[Member], decoding: bool) -> Choices:
        """Each chunk's ids and weights on the host, in one wait for the device."""
        arrays = [array for own in members if own.routing for array in (own.routing.ids, own.routing.weights)]
        settings = self._weights.settings
        driver = settings.gpu.driver if settings.gpu and decoding else None
        values = driver.get(arrays) if driver else jax.device_get(arrays)
        read = list(zip(values[::2], values[1::2], strict=True))
        if settings.gpu and decoding:
            chosen = [expert for ids, weights in read for expert in ids[weights != 0].tolist()]
            for number, cache in self._weights.on_each_device(self._weights.experts):
                cache.send_early(self._layer, settings.parallel.owned_by(number, chosen))
        return dict(zip(members, read, strict=True))


def _routes(config: Config, layer: int, group: Group, choices: Choices) -> list[Route]:
    """The group's route. For `expert_out`, each of its k places then goes again by itself, with a weight of 1."""
    route = _route(config, layer, group, choices)
    if not group.touches("expert_out", layer):
        return [route]
    ones = np.zeros_like(route.weights)
    for member in group.live:
        ones[member.tokens, : choices[member][0].shape[1]] = member.chunk.wants("expert_out", layer) or bool(
            group.spec.edits
        )
    alone = route._replace(with_norms=False, on_device=None)
    return [route, *(alone._replace(ids=route.ids[:, [n]], weights=ones[:, [n]]) for n in range(ones.shape[1]))]


def _route(config: Config, layer: int, group: Group, choices: Choices) -> Route:
    """The members' choices, stacked. Padding, and places past a member's own k, have a weight of 0."""
    shape = group.members[-1].tokens.stop, max(choices[member][0].shape[1] for member in group.live)
    ids, weights = np.zeros(shape, np.int32), np.zeros(shape, np.result_type(np.float32, group.spec.dtype))
    for member in group.live:
        own_ids, own_weights = (array[: len(member.chunk.ids)] for array in choices[member])
        assert member.routing
        if not 0 <= own_ids.min() <= own_ids.max() < config.moe.experts:
            raise K3Error(f"A routing policy or an edit chose an expert outside 0 to {config.moe.experts - 1}.")
        if not np.isfinite(own_weights).all() and np.isfinite(member.routing.scores.affinity).all():
            raise K3Error("A routing policy gave a weight that is NaN or infinite.")
        place = member.tokens, slice(own_ids.shape[1])
        ids[place], weights[place] = own_ids, own_weights
    alone = group.live[0].routing if group.rows == 1 else None
    kind = group.spec.dtype.name, group.kernels, group.is_decoding, group.captures("expert_norms")
    simulated = formats_in(group.spec.simulated, layer).get("experts", "")
    return Route(ids, weights, group.rows, *kind, simulated, alone.weights if alone else None)
