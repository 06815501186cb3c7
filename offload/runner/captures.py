"""The values of a layer that a pass can return, by the names of their sites. Rows past a chunk's tokens are padding.

Beside the model's sites there are some for our own studies:

- `block_bank`: the embedding, and then the sums of the finished blocks.
- `router_selection`: what the experts were ranked by.
- `expert_norms`: of each chosen expert's weighted output.
- `lookahead_ids`: this layer's choice for the previous layer's `mlp_in`.
"""

from typing import Any

import numpy as np

from kimi_k3.layer import Carry
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.groups import Member

Captures = dict[str, Any]


def capture(call: GroupCall, member: Member, carry: Carry) -> Captures:
    """What a chunk asked for, without the sites that this layer lacks."""
    if not member.chunk.capture:
        return {}
    held = {"block_sum": carry.stream.total, "block_bank": carry.stream.bank, "mlp_in": carry.mlp_in}
    return members_part(call, member, held | call.visit().values, call.visit(member).values)


def members_part(call: GroupCall, member: Member, of_group: Captures, of_member: Captures) -> Captures:
    """What it asked for, of the values for its whole group and of those for it alone."""
    part = {}
    for site in member.chunk.captured_in(call.layer):
        if site in of_member:
            part[site] = of_member[site]
        elif site in of_group:
            part[site] = call.group.rows_of(member, of_group[site], axis=int(site == "block_bank"))
            if site in ("expert_out", "expert_norms"):  # another member may have a larger k
                part[site] = np.asarray(part[site])[:, : member.k_in(call.layer)]
    return part
