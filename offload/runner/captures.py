"""The values of a layer that a pass can return, by the names of their sites. Rows past a chunk's tokens are padding."""

from collections.abc import Callable
from typing import Any

from kimi_k3.offload.runner.batch import Activations

Captures = dict[str, Any]

SITES: dict[str, Callable[[Activations], Any]] = {
    "block_sum": lambda own: own.stream.total,  # the running sum of this AttnRes block
    "block_bank": lambda own: own.stream.bank,  # the embedding, then the sums of the finished blocks
    "mlp_in": lambda own: own.mlp_in,
    "router_selection": lambda own: own.routing and own.routing.scores.selection,
    "expert_ids": lambda own: own.routing and own.routing.ids,
    "expert_weights": lambda own: own.routing and own.routing.weights,
    "expert_norms": lambda own: own.routing and own.expert_norms,  # of each chosen expert's weighted output
    "lookahead_ids": lambda own: own.routing and own.lookahead_ids,  # this router's choice for the previous `mlp_in`
}


def capture(own: Activations) -> Captures:
    """What a chunk asked for, without the sites that this layer lacks."""
    return {site: value for site in own.chunk.capture if (value := SITES[site](own)) is not None}
