"""Taking gradients back through the second half of a layer: an MLP, or a mixture with its router."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.attention import mlp_input
from kimi_k3.config import Config
from kimi_k3.layer import Carry
from kimi_k3.moe import dense
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.offload.runner.reverse.experts import Choices, ReverseExperts
from kimi_k3.offload.runner.reverse.tape import Tape
from kimi_k3.offload.runner.routing import Choice, OnePolicy, choose
from kimi_k3.router import RouterWeights


def pull_feed_forward(layer: int, source: LayerSource, block: LeasedBlock, tapes: list[Tape]) -> None:
    config = source.config
    experts = ReverseExperts(source, layer, list(map(_choices, tapes))) if layer in config.moe_layers else None
    carries = []
    for tape in tapes:
        stream = tape.stream(tape.kept.middle, layer + 1)
        carries.append(Carry(stream, tape.again(mlp_input, config, tape.kept.after_weights, stream)))
    if experts:
        of_inputs = _mixture(config, layer, block, experts, tapes, carries)
    else:
        of_inputs = [_dense(config, block, tape, carry) for tape, carry in zip(tapes, carries, strict=True)]
    for tape, carry, of_input in zip(tapes, carries, of_inputs, strict=True):
        [of_stream] = tape.pull(mlp_input, (config,), (tape.kept.after_weights,), (carry.stream,), of_input).gradients
        tape.gradient = pullbacks.add(tape.gradient, of_stream)


def _dense(config: Config, block: LeasedBlock, tape: Tape, carry: Carry) -> Any:
    """Returns the gradient of `mlp_in`."""
    pulled = tape.pull(dense, (config,), (tape.group.weights(block),), (carry.stream, carry.mlp_in), tape.gradient)
    tape.gradient, of_input = pulled.gradients
    return of_input


def _mixture(
    config: Config, layer: int, block: LeasedBlock, experts: ReverseExperts, tapes: list[Tape], carries: list[Carry]
) -> list[Any]:
    """Returns the gradient of each `mlp_in`. Every group comes down to the experts before any is read."""
    latents, of_outputs, of_inputs, of_weights = [], [], [], []
    for tape, carry in zip(tapes, carries, strict=True):
        is_apart = tape.kept.outputs.each is not None
        routes = tape.kept.routes._replace(ids=None, logits=None)
        inputs = carry, routes if is_apart else None, tape.kept.outputs
        pulled = tape.pull(pullbacks.around_experts, (config,), (tape.group.weights(block),), inputs, tape.gradient)
        of_carry, of_routes, of_experts = tape.wait(pulled.gradients)
        tape.gradient = of_carry.stream
        latents.append(pulled.kept)
        of_inputs.append(of_carry.mlp_in)
        of_outputs.append(of_experts.each if is_apart else of_experts.sums[0])
        of_weights.append(np.asarray(of_routes.weights) if is_apart else None)

    for number, (of_latent, of_scales) in enumerate(experts.pull(latents, of_outputs)):
        tape = tapes[number]
        weights = tape.group.weights(block)
        known = of_weights[number]
        of_logits = _choice(config, layer, tape, weights.router, of_scales if known is None else known)
        mlp_in = carries[number].mlp_in
        pulled = tape.pull(pullbacks.to_experts, (config,), (weights,), (mlp_in,), (of_latent, of_logits))
        of_inputs[number] = pullbacks.add(of_inputs[number], *pulled.gradients)
    return of_inputs


def _choice(config: Config, layer: int, tape: Tape, router: RouterWeights, of_weights: NDArray[np.float32]) -> Any:
    """The gradient of the router's logits. They were kept, so the policy makes the very same choice again."""
    chooser = OnePolicy.of(tape.pulling, tape.group.members, layer)
    constants, of_choice = (chooser, router.bias), Choice(None, of_weights, None)
    [of_logits] = tape.pull(choose, (config,), constants, (tape.kept.routes.logits,), of_choice).gradients
    return of_logits


def _choices(tape: Tape) -> Choices:
    """An expert with a weight of 0 is read only if the gradient of that weight matters."""
    routes = tape.kept.routes
    live = np.zeros(routes.ids.shape, bool)
    for member in tape.group.members:
        live[member.tokens] = tape.pulling.touches("expert_weights") | (routes.weights[member.tokens] != 0)
    return Choices(tape.group, routes, live, apart=tape.kept.outputs.each is not None)
