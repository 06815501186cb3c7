"""Taking gradients back through the second half of a layer: an MLP, or a mixture with its router."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kimi_k3.attention import mlp_input
from kimi_k3.layer import Carry
from kimi_k3.moe import dense, prepare, show_hidden
from kimi_k3.offload.machine.backend import DOWN, HIDDEN, WHOLE
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.batch import Sequence
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.offload.runner.reverse.experts import Choices, ReverseExperts
from kimi_k3.offload.runner.reverse.routing import Routers
from kimi_k3.offload.runner.reverse.tape import BY_CHOICE, Tape


class _AtExperts(NamedTuple):
    """How far a group has come when it needs the routed experts."""

    latent_in: Any
    of_outputs: Any  # the gradient of their sum, or of each choice's output
    of_weights: Any  # if that is known already
    of_input: Any  # what `mlp_in` has so far


class FeedForwardHalf:
    """Making one starts reading the layer's experts, whose routes are known from the pass up."""

    def __init__(self, source: LayerSource, layer: int, tapes: list[Tape], lengths: Mapping[Sequence, int]) -> None:
        self._source = source
        self._config = source.config
        self._layer = layer
        self._tapes = tapes
        self._lengths = lengths
        if layer in source.config.moe_layers:
            self._choices = {tape: _choices(tape, layer) for tape in tapes}
            # These stop at `expert_hidden`, between the two parts of each expert.
            self._in_two = [tape for tape in tapes if self._choices[tape].step == HIDDEN]
            first = [self._choices[tape]._replace(step=DOWN) for tape in self._in_two]
            self._experts = self._read(first or list(self._choices.values()))

    def pull(self, block: LeasedBlock, attention: LeasedBlock, carries: list[Carry]) -> None:
        """The first half has the norm and the mix that make `mlp_in`."""
        by_tape = dict(zip(self._tapes, carries, strict=True))
        of_inputs = (self._mixture if self._layer in self._config.moe_layers else self._dense)(block, by_tape)
        for tape, carry in by_tape.items():
            constants = (tape.group.weights(attention).after,)
            [of_stream] = tape.pull(
                mlp_input, (self._config,), constants, (carry.stream,), of_inputs.pop(tape)
            ).gradients
            tape.gradient = pullbacks.add(tape.gradient, of_stream)

    def _read(self, choices: list[Choices]) -> ReverseExperts:
        return ReverseExperts(self._source, self._layer, choices, self._tapes[0].learned)

    def _dense(self, block: LeasedBlock, carries: dict[Tape, Carry]) -> dict[Tape, Any]:
        """Returns the gradient of each `mlp_in`."""
        of_inputs = {}
        for tape, carry in carries.items():
            inputs = carry.stream, carry.mlp_in
            pulled = tape.pull(dense, (self._config,), (tape.group.weights(block),), inputs, tape.gradient)
            tape.gradient, of_inputs[tape] = tape.wait(pulled.gradients)
        return of_inputs

    def _mixture(self, block: LeasedBlock, carries: dict[Tape, Carry]) -> dict[Tape, Any]:
        """Likewise. Every group comes down to the experts before any is applied."""
        routers = Routers(self._source, block, {tape: carry.mlp_in for tape, carry in carries.items()}, self._lengths)
        found = {tape: self._down_to_experts(block, tape, carries[tape]) for tape in self._source.between(self._tapes)}
        if self._in_two:
            self._down_to_hidden(found)
        latents, of_outputs, _, _ = map(list, zip(*found.values(), strict=True))
        through = dict(zip(self._tapes, self._experts.pull(latents, of_outputs), strict=True))
        of_inputs = {}
        for tape in reversed(self._tapes):
            (of_latent, of_scales), (_, _, of_weights, of_input) = through.pop(tape), found.pop(tape)
            stage = prepare if tape.has_been_read("shared_out") else pullbacks.to_experts
            constants, inputs = (tape.group.weights(block),), (carries[tape].mlp_in,)
            [by_experts] = tape.pull(stage, (self._config,), constants, inputs, (of_latent, None)).gradients
            by_router = routers.pull(tape, of_scales if of_weights is None else of_weights)
            of_inputs[tape] = pullbacks.add(of_input, by_experts, by_router)
        return of_inputs

    def _down_to_experts(self, block: LeasedBlock, tape: Tape, carry: Carry) -> _AtExperts:
        choices = self._choices[tape]
        inputs = carry, choices.routes._replace(ids=None) if choices.apart else None, tape.kept.outputs
        pulled = tape.pull(
            pullbacks.around_experts, (self._config,), (tape.group.weights(block),), inputs, tape.gradient
        )
        of_carry, of_routes, of_experts = tape.wait(pulled.gradients)
        tape.gradient = of_carry.stream
        if choices.apart:
            return _AtExperts(pulled.kept, of_experts.each, of_routes.weights, of_carry.mlp_in)
        return _AtExperts(pulled.kept, of_experts.sums[0], None, of_carry.mlp_in)

    def _down_to_hidden(self, found: dict[Tape, _AtExperts]) -> None:
        """Through the down projections and the site. Then the experts are read again, for the rest of each."""
        edited = [tape.kept.hidden[1] for tape in self._in_two]
        through = self._experts.pull(edited, [found[tape].of_outputs for tape in self._in_two])
        self._experts = self._read(list(self._choices.values()))
        for tape, (of_edited, _) in zip(self._in_two, through, strict=True):
            [of_hidden] = tape.pull(show_hidden, (), (), tape.kept.hidden[:1], (of_edited, None)).gradients
            found[tape] = found[tape]._replace(of_outputs=of_hidden)


def _choices(tape: Tape, layer: int) -> Choices:
    """An expert with a weight of 0 is read only if the gradient of that weight, or of its own values, matters."""
    routes, call = tape.routes_in(layer), GroupCall(layer, tape.group)
    is_apart = any(map(call.touches, BY_CHOICE))
    live = np.zeros(routes.ids.shape, bool)
    for member in tape.group.members:
        place = member.tokens, slice(member.k_in(layer))
        needs_all = is_apart or call.touches("expert_weights") or member.chunk.sequence.spec.has_users_policy
        live[place] = needs_all | (routes.weights[place] != 0)
    return Choices(tape.group, routes, live, is_apart, HIDDEN if call.touches("expert_hidden") else WHOLE)
