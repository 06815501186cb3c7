"""Telling the weights' source which experts a layer is likely to want, before its routes are known."""

from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.context import Context
from kimi_k3.offload.runner.routing import OnePolicy, by_policy, choose
from kimi_k3.router import TopK, router_logits

PREFETCHED_SHARE = 3 / 8  # of a token's experts; the next router's later choices are more often wrong than right


def count_choices(calls: list[GroupCall]) -> int:
    """How many choices top-k will make among all the experts. Another policy may keep to a few of them.

    With a share for the CPU this is 0, since where an expert goes then depends on the routes. So it is for a few rows.
    """
    if any(call.group.cpu for call in calls) or (len(calls) == 1 and calls[0].group.is_decoding):
        return 0
    return sum(
        len(member.chunk.ids) * member.k_in(call.layer)
        for call in calls
        for member in call.live
        if isinstance(member.chunk.sequence.spec.policy_in(call.layer), TopK)
    )


def prefetch(layer: int, calls: list[GroupCall], context: Context) -> None:
    """In decoding, ask a layer's router about the previous layer's input, and start bringing in its best choices."""
    weights = context.weights
    if not all(call.group.is_decoding for call in calls) or not (router := weights.router_for_prefetch(layer)):
        return
    likely: dict[int, None] = {}
    for call in calls:
        mlp_in = context.activations[call.group].mlp_in
        logits = alone(router_logits, router, mlp_in)
        for members in by_policy(call.live, layer):
            chooser = OnePolicy.guessing(weights.config, call, members, layer)
            choice = alone(choose, weights.config, chooser, router.bias, logits, chooser.input(mlp_in))
            [ids] = weights.settings.fetch([choice.ids])
            best = ids[[member.start for member in members], : max(1, round(PREFETCHED_SHARE * ids.shape[1]))]
            likely |= dict.fromkeys(best.clip(0, weights.config.moe.experts_in(layer) - 1).T.ravel().tolist())
    weights.prefetch(layer, list(likely))
