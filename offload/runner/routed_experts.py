"""A layer's routed experts: from the groups' routes, through each device's cache and reads, to the weighted sums."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float

from kimi_k3.offload.paging.forms import formats_in
from kimi_k3.offload.paging.gpu_experts import GPUExperts
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import gpu_stages, stages
from kimi_k3.offload.runner.cpu_engine import CPUEngine, divide
from kimi_k3.offload.runner.expert_batches import ExpertBatches
from kimi_k3.offload.runner.expert_exchange import ExpertExchange
from kimi_k3.offload.runner.expert_routes import Route, Sum
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.routing import read_routes

FIRST_COPIES = 2  # these keep the link busy while the host does the rest


class Outputs(NamedTuple):
    sum: Sum
    route: Route | None  # if the host has learnt it
    each: Float[Array, "rows k latent"] | None  # before their weights; only for the site `expert_out`


def routed_experts(weights: LayerSource, layer: int, groups: list[Group], data_parallel: bool) -> Any:
    """Making one starts the reads. Then call `put_inputs`, and then `sums`."""
    cache = weights.experts[0]
    if isinstance(cache, GPUExperts) and layer in cache.stacks and all(_is_plain(layer, own) for own in groups):
        return ResidentExperts(weights, layer, groups)
    return PagedExperts(weights, layer, groups, data_parallel)


def _is_plain(layer: int, group: Group) -> bool:
    is_simulated = "experts" in formats_in(group.spec.simulated, layer)
    return bool(group.is_decoding and group.choice) and group.kept is None and not (group.cpu or is_simulated)


class ResidentExperts:
    """In decoding, with all the layer's experts on the GPU, the host goes on without learning the routes."""

    def __init__(self, weights: LayerSource, layer: int, groups: list[Group]) -> None:
        self._weights, self._layer, self._groups = weights, layer, groups

    def put_inputs(self, inputs: Iterable[Float[Array, "rows latent"]]) -> None:
        self._inputs = inputs

    def sums(self) -> Iterator[Outputs]:
        weights, stack = self._weights, self._weights.gpu_experts.stacks[self._layer].weights
        for group, z in zip(self._groups, self._inputs, strict=True):
            assert group.choice
            total, used = gpu_stages.apply_resident(weights.config, stack, z, *group.choice)
            weights.uncounted_hits.append(used)
            yield Outputs(Sum(total, None), None, None)


class PagedExperts:
    def __init__(self, weights: LayerSource, layer: int, groups: list[Group], data_parallel: bool) -> None:
        self._weights, self._layer, self._groups = weights, layer, groups
        config, settings, parallel = weights.config, weights.settings, weights.settings.parallel
        self._routes = [read_routes(config, layer, group, settings.fetch) for group in groups]
        self._whole, on_cpu = [own[0] for own in self._routes], dict[Group, Route]()
        for group, own in zip(groups, self._routes, strict=True):
            if group.cpu:
                own[0], on_cpu[group] = divide(own[0], group)
        routes = [route for own in self._routes for route in own]
        is_early = settings.gpu and not data_parallel and all(group.is_decoding for group in groups)
        chosen = [expert for route in routes for expert in route.ids[route.weights != 0].tolist()] if is_early else []
        self._send_early(chosen, FIRST_COPIES)
        self._engine = CPUEngine(weights, layer, on_cpu) if on_cpu else None
        self._send_early(chosen)

        self._exchange = None
        if parallel.count == 1:
            self._batches = [ExpertBatches(config, routes, settings.piece_rows)]
        else:
            devices = (group.device for group, own in zip(groups, self._routes, strict=True) for _ in own)
            homes = list(map(parallel.placements.index, devices)) if data_parallel else None
            self._exchange = ExpertExchange(config, parallel, routes, homes, settings.piece_rows)
            self._batches = self._exchange.batches
        for number, cache in weights.on_each_device(weights.experts) if weights.expected != layer else ():
            cache.request(layer, self._batches[number].wanted, self._batches[number].any_order)

    def put_inputs(self, inputs: Iterable[Float[Array, "rows latent"]]) -> None:
        each = (z for z, own in zip(inputs, self._routes, strict=True) for _ in own)
        if self._exchange:
            self._exchange.put_inputs(each)
        else:
            for place, z in enumerate(each):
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
        for group, routes, whole in zip(self._groups, self._routes, self._whole, strict=True):
            total, *slots = islice(sums, len(routes))
            each = stages.stack_slots([slot.total for slot in slots]) if slots else None
            yield Outputs(self._engine.add_to(group, total) if self._engine else total, whole, each)

    def _send_early(self, chosen: list[int], *most: int) -> None:
        for number, cache in self._weights.on_each_device(self._weights.experts) if chosen else ():
            cache.send_early(self._layer, self._weights.settings.parallel.owned_by(number, chosen), *most)
