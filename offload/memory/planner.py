"""From the size of a batch to what it needs of the memory, and so to a plan."""

import contextlib
from dataclasses import dataclass, replace

from kimi_k3.errors import K3Error
from kimi_k3.kernels import PLAIN
from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Needs, Plan
from kimi_k3.offload.memory.tiers import plan_tiers


@dataclass(frozen=True)
class Workload:
    capacities: tuple[int, ...]  # of each sequence
    chunks: int
    chunk_rows: int
    top_k: int
    result_bytes: int  # in host memory
    held_bytes: int = 0  # on the device, beside the sequences' state
    decoding_rows: int = 1


def needs_of(work: Workload, index: WeightIndex, settings: Settings, reserved_bytes: int) -> Needs:
    config, shares = index.config, settings.shares
    fused = work.chunk_rows == 1 and settings.kernels != PLAIN
    decoded = footprint.decoded_bytes(config) if settings.gpu and not fused else 0
    return Needs(
        process_bytes=settings.process_bytes + reserved_bytes,
        state_bytes=sum(footprint.state_bytes(config, capacity) for capacity in work.capacities) + work.held_bytes,
        result_bytes=work.result_bytes,
        workspace_bytes=footprint.workspace_bytes(config, work.chunk_rows) + decoded,
        chunk_bytes=footprint.chunk_bytes(config, work.chunk_rows, work.top_k, shares.count),
        chunks=work.chunks,
        block_bytes=tuple(block.capacity for block in index.backbone),
        expert_bytes=index.expert_capacity * len(shares.devices),
        experts=-(-config.moe.experts // shares.count),
        moe_layers=len(config.moe_layers),
    )


def plan_for(work: Workload, needs: Needs, settings: Settings) -> Plan:
    """Several rows attend for so long that the disk would run out of work, so they get one more slot if it fits."""
    if work.decoding_rows > 1:
        with contextlib.suppress(K3Error):
            return plan_tiers(replace(needs, backbone_slots=needs.backbone_slots + 1), settings)
    return plan_tiers(needs, settings)
