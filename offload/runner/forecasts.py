"""Telling the weights' source which experts a layer is likely to want, before its routes are known."""

import jax
from jaxtyping import Array

from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.compiling import alone
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.routing import guess
from kimi_k3.router import TopK, router_logits

PREFETCHED_SHARE = 3 / 8  # of a token's experts; the next router's later choices are more often wrong than right


def count_choices(calls: list[GroupCall]) -> int:
    """How many choices top-k will make among all the experts. Another policy may keep to a few of them.

    With a share for the CPU this is 0, since where an expert goes then depends on the routes.
    """
    if any(call.group.cpu for call in calls):
        return 0
    return sum(
        len(member.chunk.ids) * member.k_in(call.layer)
        for call in calls
        for member in call.live
        if isinstance(member.chunk.sequence.spec.policy_in(call.layer), TopK)
    )


def prefetch(layer: int, calls: list[GroupCall], context: Context) -> None:
    """In decoding, ask a layer's router about the previous layer's input, and start reading its best choices."""
    weights = context.weights
    if not all(call.group.is_decoding for call in calls) or not (router := weights.router_for_prefetch(layer)):
        return
    likely: list[Array] = []
    for call in calls:
        logits = alone(router_logits, router, context.activations[call.group].mlp_in)
        likely += (guess(weights.config, layer, router, logits, member) for member in call.live)
    best = (ids[0, : max(1, round(PREFETCHED_SHARE * ids.size))].tolist() for ids in jax.device_get(likely))
    weights.prefetch(layer, list(dict.fromkeys(expert for experts in best for expert in experts)))
