"""A layer's routed experts: from the groups' routes, through each device's cache and reads, to the weighted sums."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.moe import ExpertOutputs, from_hidden, show_hidden
from kimi_k3.offload.machine.backend import DOWN, HIDDEN, HIDDEN_TO_EDIT, WHOLE, ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.paging.gpu_source import GPUSource
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.experts.batches import OneDevice
from kimi_k3.offload.runner.experts.cpu_engine import CPUEngine, Divided, divide
from kimi_k3.offload.runner.experts.exchange import ExpertExchange, apply_arriving, spread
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
    works: list[ExpertWork]  # the weighted sum, then any for `expert_out`, and last any for `expert_hidden`
    divided: Divided | None  # if the CPU has a share


class RoutedExperts:
    """Making one starts the reads. It empties the lists that it is given, so that each array goes once it is used."""

    def __init__(
        self, layer: int, calls: list[GroupCall], routes: list[Routes | Unread], latents: list[Array], context: Context
    ) -> None:
        self._layer = layer
        self._latents = latents
        self._is_data_parallel = context.data_parallel
        self._hidden: dict[GroupCall, tuple[Array, Array]] = {}  # where it is edited, with the rows that changed
        self._source = source = context.weights
        arriving = zip(source.between(calls), latents, strict=True)
        self._requests = [self._request(call, routes.pop(0), latent_in, context) for call, latent_in in arriving]
        self._engines = self._start_cpu()
        works = [work for request in self._requests for work in request.works]
        if not context.data_parallel and all(work.is_decoding for work in works):
            source.note_chosen(layer, (expert for work in works for expert in work.ids[work.weights != 0].tolist()))
        self._devices = self._start([(request.call, work) for request in self._requests for work in request.works])

    def apply(self) -> Iterator[Applied]:
        self._devices.put_inputs(self._inputs())
        apply_arriving(self._source, self._layer, self._devices.batches)
        applied = self._by_group(self._devices.sums())
        is_edited = any(work.step == HIDDEN_TO_EDIT for work in self._devices.works)  # in any process
        return self._from_hidden(list(applied)) if is_edited else applied

    def _start(self, works: list[tuple[GroupCall, ExpertWork]]) -> OneDevice | ExpertExchange:
        source, settings = self._source, self._source.settings
        homes = [call.group.device for call, _ in works] if self._is_data_parallel else None
        devices = spread(source.config, settings.parallel, [work for _, work in works], homes, settings.piece_rows)
        for number, batches in source.on_each_device(devices.batches):
            source.request_experts(self._layer, number, batches.wanted, batches.any_order)
        return devices

    def _from_hidden(self, applied: list[Applied]) -> Iterator[Applied]:
        """An edit takes all of a token's `expert_hidden` at once, so the down projections need the experts again."""
        edited = {request.call: request for request in self._requests if request.call in self._hidden}
        self._source.forget_expected()
        devices = self._start([(call, request.works[-1]._replace(step=DOWN)) for call, request in edited.items()])
        devices.put_inputs(as_rows(self._hidden[call][0]) for call in edited)
        apply_arriving(self._source, self._layer, devices.batches)
        outputs = dict(zip(edited, devices.sums(), strict=True))

        def remade(call: GroupCall, found: Applied) -> Applied:
            hidden, is_changed = self._hidden.pop(call)
            each = outputs.pop(call).total.reshape(*hidden.shape[:2], -1)
            return found._replace(outputs=call(from_hidden, found.routes, found.outputs, is_changed, each))

        pairs = zip(self._requests, applied, strict=True)
        return (remade(request.call, found) if request.call in edited else found for request, found in pairs)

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
            changes=group.spec.changes.of_experts(source.config, self._layer),
            on_device=chosen if isinstance(chosen, Routes) else None,
        )
        for_sites = _for_sites(call, work)
        if not group.cpu:
            return _Request(call, routes, [work, *for_sites], None)
        assert isinstance(source, GPUSource), "the CPU has a share only beside a GPU"
        divided = divide(source, call, work, latent_in, context.activations[group].mlp_in)
        return _Request(call, routes, [divided.for_gpu, *for_sites], divided)

    def _start_cpu(self) -> dict[str, CPUEngine]:
        """An engine for each type of activations."""
        by_type: dict[str, list[Divided]] = {}
        for divided in (request.divided for request in self._requests if request.divided):
            by_type.setdefault(divided.for_gpu.dtype, []).append(divided)
        source: Any = self._source
        return {dtype: CPUEngine(source, self._layer, groups) for dtype, groups in by_type.items()}

    def _inputs(self) -> Iterator[Float[Array, "rows latent"]]:
        for request in self._source.between(self._requests):
            z, k = self._latents.pop(0), request.routes.ids.shape[1]
            yield from (z if work.step == WHOLE else for_each_choice(z, k) for work in request.works)

    def _by_group(self, sums: Iterator[Sum]) -> Iterator[Applied]:
        for request in self._requests:
            weighted, *places = islice(sums, len(request.works))
            totals, norms, shared_out = [weighted.total], weighted.norms, None
            if divided := request.divided:
                engine = self._engines[divided.for_gpu.dtype]
                totals, norms, shared_out = engine.finish(divided, weighted, is_last=request is self._requests[-1])
            if norms is not None:
                request.call.visit().values["expert_norms"] = norms
            if request.works[-1].step != WHOLE:
                self._show_hidden(request.call, places.pop().total)
            each = stack_places([place.total for place in places]) if places else None
            yield Applied(request.routes, ExpertOutputs(totals, each), shared_out)

    def _show_hidden(self, call: GroupCall, by_choice: Float[Array, "rows*k inner"]) -> None:
        shown = call(show_hidden, by_choice.reshape(call.group.rows, -1, by_choice.shape[1]))
        if call.edits("expert_hidden"):
            self._hidden[call] = shown


def _for_sites(call: GroupCall, work: ExpertWork) -> list[ExpertWork]:
    """For `expert_out`, each of a route's k places goes again by itself, with a weight of 1.

    Likewise for `expert_hidden`.
    """
    if not (call.touches("expert_out") or call.touches("expert_hidden")):
        return []
    ones = np.zeros_like(work.weights)
    for member in call.live:
        ones[member.tokens, : member.k_in(call.layer)] = 1
    unmeasured, works = work._replace(with_norms=False), []
    if call.touches("expert_out"):
        works += [unmeasured.rerouted(work.ids[:, [place]], ones[:, [place]]) for place in range(ones.shape[1])]
    if call.touches("expert_hidden"):
        works.append(unmeasured.by_choice(ones != 0, HIDDEN_TO_EDIT if call.edits("expert_hidden") else HIDDEN))
    return works


def as_rows(by_choice: Float[Array, "rows k size"]) -> Float[Array, "rows*k size"]:
    return by_choice.reshape(-1, by_choice.shape[-1])


@compiled(static_argnames="k")
def for_each_choice(z: Float[Array, "rows latent"], k: int) -> Float[Array, "rows*k latent"]:
    return jnp.repeat(z, k, axis=0)


@compiled()
def stack_places(outputs: list[Float[Array, "rows latent"]]) -> Float[Array, "rows k latent"]:
    return jnp.stack(outputs, axis=1)
