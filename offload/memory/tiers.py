"""Dividing a job's needs between the GPU and the host, and planning each."""

from collections.abc import Callable
from dataclasses import replace

from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.memory.plan import COPIES_AHEAD, GPU_BACKBONE_SLOTS, Needs, Plan, plan_memory

Spend = Callable[[Needs, int, int | None], Plan]


def plan_tiers(needs: Needs, settings: Settings, spend: Spend = plan_memory) -> Plan:
    """The GPU keeps what it can, the host what it can of the rest, and the disk has all."""
    budget, cache_limit, gpu = settings.budget_bytes, settings.cache_limit_bytes, settings.gpu
    if gpu is None:
        return spend(needs, budget, cache_limit)
    largest = max(needs.block_bytes)
    on_gpu = replace(needs, backbone_slots=GPU_BACKBONE_SLOTS, expert_buffers=2 * COPIES_AHEAD + 1, result_bytes=0)
    on_gpu = replace(on_gpu, expert_bytes=needs.expert_bytes // len(settings.shares.devices))
    on_host = replace(
        needs,
        state_bytes=0,
        workspace_bytes=largest if needs.saved else 0,  # a matrix being rounded
        chunk_bytes=needs.chunk_bytes if needs.saved else needs.chunk_bytes // 8,  # embeddings and routes
    )
    if gpu.budget_bytes is None:  # one pool: a second copy of anything would be wasted
        reading = Plan(budget, replace(on_host, least_slot_bytes=largest), 0, frozenset(), 0)
        process_bytes, chunk_bytes = reading.total_bytes + largest, needs.chunk_bytes + on_host.chunk_bytes
        pooled = spend(replace(on_gpu, process_bytes=process_bytes, chunk_bytes=chunk_bytes), budget, cache_limit)
        return replace(reading, chunks_per_pass=pooled.chunks_per_pass, gpu=pooled)

    kept = spend(replace(on_gpu, process_bytes=gpu.reserved_bytes, on_gpu=True), gpu.budget_bytes, cache_limit)
    on_host = replace(
        on_host,
        chunks=kept.chunks_per_pass,
        block_bytes=tuple(0 if block in kept.resident else size for block, size in enumerate(needs.block_bytes)),
        least_slot_bytes=max((needs.block_bytes[block] for block in kept.resident), default=0),
    )
    plan = spend(on_host, budget, cache_limit)
    return replace(
        plan, resident=plan.resident - kept.resident, gpu=replace(kept, chunks_per_pass=plan.chunks_per_pass)
    )
