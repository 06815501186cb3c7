"""One layer of a pass: bring each weight in once, and do all the work that needs it while it is here."""

import jax
from jaxtyping import Array, Int

from kimi_k3.attnres import Stream, bank_sum, starts_block
from kimi_k3.config import Config
from kimi_k3.model import embedded
from kimi_k3.moe import dense
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.attention import run_attention
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.finite_check import SoFar, first_non_finite
from kimi_k3.offload.runner.forecasts import count_choices
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.mixture import run_mixture
from kimi_k3.offload.runner.turns import Turns
from kimi_k3.ops import MLPWeights
from kimi_k3.stages import Call, part


def run_layer(layer: int, calls: list[GroupCall], context: Context) -> None:
    """Move the carry of each call's group through a layer."""
    weights = context.weights
    with weights.attention(layer) as block:
        weights.expect_experts(layer, count_choices(calls))
        _attend(layer, block, calls, context)
    with weights.feed_forward(layer) as block:
        if layer in weights.config.moe_layers:
            run_mixture(layer, block, calls, context)
        else:
            _run_dense(block, calls, context)
        context.check.end_block()


def runs_ahead(weights: LayerSource, groups: list[Group]) -> bool:
    """Whether stages may be queued without waiting."""
    return weights.allows_queuing(is_one_small_group=len(groups) == 1 and groups[0].is_decoding)


def _attend(layer: int, block: LeasedBlock, calls: list[GroupCall], context: Context) -> None:
    """One group at a time, since its projections are several times the size of its carry."""
    weights, activations = context.weights, context.activations
    config = weights.config
    waits = not runs_ahead(weights, [call.group for call in calls])
    banked = layer // config.block_size if config.block_size and starts_block(config, layer) else None
    streams = weights.between(activations.visit(activations[call.group].stream for call in calls))
    for call, stream in zip(calls, streams, strict=True):
        group = call.group
        if call.touches("embedding") and layer == 0:
            stream = call(embedded, stream)
        if banked is not None:
            stream = call(bank_sum, config, stream)
        turns = Turns(config, call, context.states, context.spares)
        carry = run_attention(call, group.spec.index_k.config_in(config, layer), group.weights(block), stream, turns)
        if waits:
            jax.block_until_ready(carry.mlp_in)
        if call.touches("lookahead_ids"):
            carry = carry._replace(previous_mlp_in=activations[group].mlp_in)
        activations.put(group, carry, banked)


def _run_dense(block: LeasedBlock, calls: list[GroupCall], context: Context) -> None:
    activations = context.activations
    carries = (activations[call.group] for call in calls)
    inputs = activations.visit((carry.stream.without_bank(), carry.mlp_in) for carry in carries)
    for call, (stream, mlp_in) in zip(calls, inputs, strict=True):
        arguments = call.group.weights(block), stream, mlp_in, context.check.so_far(call.layer, call.group)
        stream, first = call(checked_dense, context.weights.config, *arguments)
        context.check.note(call.group, first)
        activations.end_layer(call.group, stream)


@part(dense, overwrites=["stream"])
def checked_dense(
    call: Call, config: Config, weights: MLPWeights, stream: Stream, mlp_in: Array, so_far: SoFar
) -> tuple[Stream, Int[Array, "rows"]]:
    stream = call(dense, config, weights, stream, mlp_in)
    return stream, call(first_non_finite, so_far, stream.total)
