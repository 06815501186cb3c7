"""The values of a layer that a pass can return, by the names of their sites. Rows past a chunk's tokens are padding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kimi_k3.offload.runner.groups import Group, Member

Captures = dict[str, Any]

# These are at hand when a layer ends, so capturing them changes no stage. Some are for our own studies alone.
HELD: dict[str, Callable[[Group, Member], Any]] = {
    "block_sum": lambda group, own: group.rows_of(own, group.stream.total),  # the running sum of this AttnRes block
    "block_bank": lambda group, own: group.rows_of(own, group.stream.bank),  # the embedding, then the finished blocks
    "mlp_in": lambda group, own: group.rows_of(own, group.mlp_in),
    "router_selection": lambda _, own: own.routing and own.routing.scores.selection,
    "expert_ids": lambda _, own: own.routing and own.routing.ids,
    "expert_weights": lambda _, own: own.routing and own.routing.weights,
    # Of each chosen expert's weighted output.
    "expert_norms": lambda group, own: (
        own.routing and group.rows_of(own, group.expert_norms)[:, : own.routing.ids.shape[1]]
    ),
    "lookahead_ids": lambda _, own: own.routing and own.lookahead_ids,  # this router's choice for the previous `mlp_in`
}


def capture(layer: int, group: Group, own: Member) -> Captures:
    """What a chunk asked for, without the sites that this layer lacks."""
    if not own.chunk.capture:
        return {}
    held = {site: get(group, own) for site, get in HELD.items() if own.chunk.wants(site, layer)}
    seen = own_rows(layer, group, own, group.seen, own.seen)
    return {site: value for site, value in held.items() if value is not None} | seen


def own_rows(layer: int, group: Group, own: Member, of_group: Captures, of_member: Captures) -> Captures:
    """A member's part of what the stages gave for its whole group, and what they gave for it alone."""
    wanted = {site: value for site, value in of_group.items() if own.chunk.wants(site, layer)}
    if group.members[1:]:
        wanted = {site: np.asarray(value)[own.start :][: own.rows] for site, value in wanted.items()}
    if "expert_out" in wanted and own.routing:  # another member may have a larger k
        wanted["expert_out"] = np.asarray(wanted["expert_out"])[:, : own.routing.ids.shape[1]]
    return wanted | of_member
