"""Dividing a job's needs between the card and the host, and planning each."""

from collections.abc import Callable
from dataclasses import replace

from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.memory.plan import CARD_BACKBONE_SLOTS, COPIES_AHEAD, Needs, Plan, plan_memory

Spend = Callable[[Needs, int, int | None], Plan]


def plan_tiers(needs: Needs, settings: Settings, spend: Spend = plan_memory) -> Plan:
    """The card keeps what it can, the host what it can of the rest, and the disk has all."""
    budget, cache_limit, card = settings.budget_bytes, settings.cache_limit_bytes, settings.card
    if card is None:
        return spend(needs, budget, cache_limit)
    largest = max(needs.block_bytes)
    on_card = replace(needs, backbone_slots=CARD_BACKBONE_SLOTS, expert_buffers=2 * COPIES_AHEAD + 1, result_bytes=0)
    on_card = replace(on_card, expert_bytes=needs.expert_bytes // len(settings.shares.devices))
    on_host = replace(
        needs,
        state_bytes=0,
        workspace_bytes=largest if needs.saved else 0,  # a matrix being rounded
        tile_bytes=needs.tile_bytes if needs.saved else needs.tile_bytes // 8,  # embeddings and routes
    )
    if card.budget_bytes is None:  # one pool: a second copy of anything would be wasted
        reading = Plan(budget, replace(on_host, least_slot_bytes=largest), 0, frozenset(), 0)
        process_bytes, tile_bytes = reading.total_bytes + largest, needs.tile_bytes + on_host.tile_bytes
        pooled = spend(replace(on_card, process_bytes=process_bytes, tile_bytes=tile_bytes), budget, cache_limit)
        return replace(reading, tiles_per_pass=pooled.tiles_per_pass, card=pooled)

    kept = spend(replace(on_card, process_bytes=card.reserved_bytes, on_card=True), card.budget_bytes, cache_limit)
    on_host = replace(
        on_host,
        tiles=kept.tiles_per_pass,
        block_bytes=tuple(0 if block in kept.pinned else size for block, size in enumerate(needs.block_bytes)),
        least_slot_bytes=max((needs.block_bytes[block] for block in kept.pinned), default=0),
    )
    plan = spend(on_host, budget, cache_limit)
    return replace(plan, pinned=plan.pinned - kept.pinned, card=replace(kept, tiles_per_pass=plan.tiles_per_pass))
