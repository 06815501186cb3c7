"""A layer's routed experts: from the groups' routes, through each device's cache and reads, to the weighted sums."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.moe import ExpertOutputs
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.paging.forms import formats_in
from kimi_k3.offload.paging.gpu_source import GPUSource
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.experts.cpu_engine import CPUEngine, Divided, divide
from kimi_k3.offload.runner.experts.exchange import apply_arriving, spread
from kimi_k3.offload.runner.routing import Unread, note_routes, read_routes
from kimi_k3.router import Routes


class Applied(NamedTuple):
    """A group's part."""

    routes: Routes  # with the ids and weights on the host
    outputs: ExpertOutputs
    shared_from_cpu: Any  # the shared experts' output, if they were the CPU's


class _Request(NamedTuple):
    call: GroupCall
    routes: Routes
    works: list[ExpertWork]  # the weighted sum, and then any for `expert_out`
    divided: Divided | None  # if the CPU has a share


class RoutedExperts:
    """Making one starts the reads. It empties the lists that it is given, so that each array goes once it is used."""

    def __init__(
        self, layer: int, calls: list[GroupCall], routes: list[Routes | Unread], latents: list[Array], context: Context
    ) -> None:
        self._layer = layer
        self._latents = latents
        self._source = source = context.weights
        arriving = zip(source.between(calls), latents, strict=True)
        self._requests = [self._request(call, routes.pop(0), latent_in, context) for call, latent_in in arriving]
        self._engines = self._start_cpu()
        works = [work for request in self._requests for work in request.works]
        if not context.data_parallel and all(work.is_decoding for work in works):
            source.note_chosen(layer, (expert for work in works for expert in work.ids[work.weights != 0].tolist()))
        devices = [request.call.group.device for request in self._requests for _ in request.works]
        homes = devices if context.data_parallel else None
        self._devices = spread(source.config, source.settings.parallel, works, homes, source.settings.piece_rows)
        for number, batches in source.on_each_device(self._devices.batches):
            source.request_experts(layer, number, batches.wanted, batches.any_order)

    def apply(self) -> Iterator[Applied]:
        self._devices.put_inputs(self._inputs())
        apply_arriving(self._source, self._layer, self._devices.batches)
        return self._by_group(self._devices.sums())

    def _request(self, call: GroupCall, chosen: Routes | Unread, latent_in: Array, context: Context) -> _Request:
        group, source = call.group, self._source
        routes = read_routes(call, chosen, source.settings.fetch)
        note_routes(call, routes)
        tokens = group.members[-1].tokens.stop
        work = ExpertWork(
            Routes(routes.ids[:tokens], routes.weights[:tokens]),
            group.backend,
            group.rows,
            group.spec.dtype.name,
            group.is_decoding,
            with_norms=call.touches("expert_norms"),
            simulated=formats_in(group.spec.simulated, self._layer).get("experts", ""),
            on_device=chosen if isinstance(chosen, Routes) else None,
        )
        each_place = _each_place(call, work) if call.touches("expert_out") else []
        if not group.cpu:
            return _Request(call, routes, [work, *each_place], None)
        assert isinstance(source, GPUSource), "the CPU has a share only beside a GPU"
        divided = divide(source, call, work, latent_in, context.activations[group].mlp_in)
        return _Request(call, routes, [divided.for_gpu, *each_place], divided)

    def _start_cpu(self) -> dict[str, CPUEngine]:
        """An engine for each type of activations."""
        by_type: dict[str, list[Divided]] = {}
        for divided in (request.divided for request in self._requests if request.divided):
            by_type.setdefault(divided.for_gpu.dtype, []).append(divided)
        source: Any = self._source
        return {dtype: CPUEngine(source, self._layer, groups) for dtype, groups in by_type.items()}

    def _inputs(self) -> Iterator[Float[Array, "rows latent"]]:
        for request in self._source.between(self._requests):
            yield from [self._latents.pop(0)] * len(request.works)

    def _by_group(self, sums: Iterator[Sum]) -> Iterator[Applied]:
        for request in self._requests:
            weighted, *places = islice(sums, len(request.works))
            totals, norms, shared_out = [weighted.total], weighted.norms, None
            if divided := request.divided:
                engine = self._engines[divided.for_gpu.dtype]
                totals, norms, shared_out = engine.finish(divided, weighted, is_last=request is self._requests[-1])
            if norms is not None:
                request.call.visit().values["expert_norms"] = norms
            each = stack_places([place.total for place in places]) if places else None
            yield Applied(request.routes, ExpertOutputs(totals, each), shared_out)


def _each_place(call: GroupCall, work: ExpertWork) -> list[ExpertWork]:
    """For `expert_out`, each of a route's k places goes again by itself, with a weight of 1."""
    ones = np.zeros_like(work.weights)
    for member in call.live:
        is_wanted = member.chunk.wants("expert_out", call.layer) or bool(call.group.spec.edits)
        ones[member.tokens, : member.k_in(call.layer)] = is_wanted
    unmeasured = work._replace(with_norms=False)
    return [unmeasured.rerouted(work.ids[:, [place]], ones[:, [place]]) for place in range(ones.shape[1])]


@compiled()
def stack_places(outputs: list[Float[Array, "rows latent"]]) -> Float[Array, "rows k latent"]:
    return jnp.stack(outputs, axis=1)
