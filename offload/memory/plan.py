"""How a memory budget is spent: a pure function of numbers.

Working buffers and state come first, then a prompt's activations, because a second pass reads the
experts again. Then backbone blocks are resident, since each saves its size on every token. The expert
cache, which saves less, gets what is left.
"""

import functools
import math
from dataclasses import dataclass, replace

from kimi_k3.offload.disk.sizes import format_size

BACKBONE_SLOTS = 2  # one in use, one being read
GPU_BACKBONE_SLOTS = 3  # one in use, one being copied, and one that queued work may still hold
EXPERT_BUFFERS = 16
COPIES_AHEAD = 16  # experts on their way to a GPU; as many again may be held by queued work
CHOICES_FOR_ALL = 64  # for each expert, on average. With so many, hardly an expert is left out
WIDE_CHOICES = 2  # likewise in a wide step of decoding, most of whose experts the next step chooses too
WIDE_COPIES = 128  # of those, that may wait on a GPU for their layer's routes
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Needs:
    """What one budget must hold: the host's or a GPU's."""

    process_bytes: int  # the interpreter, JAX, compiled programs and the index
    state_bytes: int  # of the sequences
    workspace_bytes: int  # temporaries of the largest stage
    row_bytes: int  # the activations that one row keeps during a pass
    rows: int
    block_bytes: tuple[int, ...]
    expert_bytes: int
    experts: int  # in a layer
    moe_layers: int
    least_rows: int = 1  # in a pass
    result_bytes: int = 0
    saved: bool = False  # whether activations are saved between layers, as a sweep's are
    backbone_slots: int = BACKBONE_SLOTS
    least_slot_bytes: int = 0  # for the blocks that pass through on their way to a GPU
    expert_buffers: int = EXPERT_BUFFERS
    early_copies: int = 0  # experts that could come in while a layer attends
    on_gpu: bool = False
    stream_bytes: int = 0  # the part of `row_bytes` that can wait in host memory
    transit_bytes: int = 0  # what the GPU then needs for streams that come and go
    required: frozenset[int] = frozenset()  # blocks that must be resident
    barred: frozenset[int] = frozenset()  # and those that must not

    @property
    def fixed_bytes(self) -> int:
        held = self.process_bytes + self.state_bytes + self.result_bytes + self.workspace_bytes
        return held + self.expert_buffers * self.expert_bytes

    @property
    def minimum_bytes(self) -> int:
        return self.fixed_bytes + self.least_rows * self.row_bytes + min(self.slot_costs.values())

    @functools.cached_property
    def slot_costs(self) -> dict[int, int]:
        """The bytes that each size of slot takes, with the blocks that do not fit one and so have to be resident."""
        sizes = self.block_bytes
        least = max([self.least_slot_bytes, *(sizes[block] for block in self.barred)])
        slots = sorted({max(size, least) for size in (0, *sizes)})
        return {slot: self.backbone_slots * slot + sum(sizes[b] for b in self.unpaged(slot)) for slot in slots}

    def unpaged(self, slot_bytes: int) -> set[int]:
        return {block for block, size in enumerate(self.block_bytes) if size > slot_bytes} | self.required


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    needs: Needs
    rows_per_pass: int
    resident: frozenset[int]
    cache_slots: int  # experts kept for each layer
    gpu: "Plan | None" = None  # with one, this is the host's part
    early_copies: int = 0  # experts that may come into this memory while a layer attends
    stream_room: int | None = None  # bytes, if the streams that do not fit there wait in host memory
    embedding_bytes: int = 0  # if the whole table is kept
    stacks_experts: bool = False  # whether the GPU loads every expert at once, into a stack for each layer

    @property
    def tiers(self) -> "list[Plan]":
        """The host's part, and any GPU's."""
        return [self, self.gpu] if self.gpu else [self]

    @property
    def resident_bytes(self) -> int:
        return sum(self.needs.block_bytes[block] for block in self.resident)

    @property
    def slot_bytes(self) -> int:
        paged = (size for block, size in enumerate(self.needs.block_bytes) if block not in self.resident)
        return max([self.needs.least_slot_bytes, *paged])

    @property
    def cache_bytes(self) -> int:
        return self.cache_slots * self.needs.moe_layers * self.needs.expert_bytes

    @property
    def total_bytes(self) -> int:
        paging = self.needs.backbone_slots * self.slot_bytes + self.rows_per_pass * self.needs.row_bytes
        paging += self.early_copies * self.needs.expert_bytes + (self.stream_room or 0)
        return self.needs.fixed_bytes + paging + self.resident_bytes + self.cache_bytes + self.embedding_bytes

    def __str__(self) -> str:
        if self.gpu and not self.gpu.needs.on_gpu:
            return str(self.gpu)  # one pool, whose process includes the read buffers
        needs, passes = self.needs, math.ceil(self.needs.rows / self.rows_per_pass)
        buffers = (
            needs.backbone_slots * self.slot_bytes + (needs.expert_buffers + self.early_copies) * needs.expert_bytes
        )
        activations = needs.workspace_bytes + self.rows_per_pass * needs.row_bytes + (self.stream_room or 0)
        notes = [f"{passes} passes"] * (passes > 1) + ["more in host memory"] * (self.stream_room is not None)
        rows = [
            ("reserved" if needs.on_gpu else "process", needs.process_bytes, ""),
            ("state", needs.state_bytes + needs.result_bytes, ""),
            ("activations", activations, ", ".join(notes)),
            ("copy buffers" if needs.on_gpu else "read buffers", buffers, ""),
            ("resident backbone", self.resident_bytes, f"of {format_size(sum(needs.block_bytes))}"),
            ("expert cache", self.cache_bytes, f"{self.cache_slots} of {needs.experts} experts a layer"),
            *[("embedding", self.embedding_bytes, "")] * bool(self.embedding_bytes),
        ]
        lines = [f"  {name:<17}{format_size(size):>10}  {note}".rstrip() for name, size, note in rows]
        title = "On the GPU" if needs.on_gpu else "Memory plan"
        heading = f"{title}: {format_size(self.total_bytes)} of {format_size(self.budget_bytes)}"
        return "\n".join([heading, *lines, *([str(self.gpu)] if self.gpu else [])])


def plan_memory(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None = None) -> Plan | None:
    """None if the budget is below the minimum."""
    if budget_bytes < needs.minimum_bytes:
        return None
    rows = _most_rows(needs, budget_bytes)
    # In decoding, room for early copies serves every layer, so it comes before blocks that each serve one.
    first = early_copy_bytes(needs, budget_bytes - needs.minimum_bytes) if needs.rows <= 1 else 0
    resident = _choose_resident(needs, budget_bytes - needs.fixed_bytes - rows * needs.row_bytes - first)
    room = budget_bytes - Plan(budget_bytes, needs, rows, resident, 0).total_bytes
    slots, early = _cache_slots(needs, room, cache_limit_bytes), 0
    if (needs.on_gpu or first) and needs.moe_layers and slots < needs.experts:
        early = min(needs.early_copies, (room if needs.on_gpu else first) // needs.expert_bytes)
        slots = _cache_slots(needs, room - early * needs.expert_bytes, cache_limit_bytes)
    return Plan(budget_bytes, needs, rows, resident, slots, early_copies=early)


def early_copy_bytes(needs: Needs, spare_bytes: int) -> int:
    """As many as are asked for and fit. On a GPU they may take a quarter of the spare memory."""
    return min(needs.early_copies * needs.expert_bytes, spare_bytes // 4 if needs.on_gpu else spare_bytes)


def _cache_slots(needs: Needs, room: int, cache_limit_bytes: int | None) -> int:
    room = room if cache_limit_bytes is None else min(room, cache_limit_bytes)
    return min(needs.experts, room // (needs.moe_layers * needs.expert_bytes)) if needs.moe_layers else 0


def plan_one_use(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None = None) -> Plan | None:
    """For passes so long that keeping weights between them would save nothing: only rows get memory.

    What is left takes in experts while a GPU attends: as many as fit on it, and as many as are asked for on its host.
    """
    if budget_bytes < needs.minimum_bytes:
        return None
    plan = plan_least(needs, _most_rows(needs, budget_bytes))
    room = (budget_bytes - plan.total_bytes) // needs.expert_bytes if needs.moe_layers else 0
    wanted = needs.experts if needs.on_gpu else min(needs.experts, needs.early_copies)
    return replace(plan, budget_bytes=budget_bytes, early_copies=min(wanted, room))


def plan_long_steps(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None = None) -> Plan | None:
    """For long passes that come again and again, as in training. Unless all the experts fit, early copies come first.

    A GPU then keeps no weights. Its host keeps what it can.
    """
    plan = plan_memory(needs, budget_bytes, cache_limit_bytes)
    if plan is None or plan.cache_slots >= needs.experts or not (needs.early_copies and needs.moe_layers):
        return plan
    once = plan_one_use(needs, budget_bytes)
    if once is None or needs.on_gpu:
        return once
    rest = plan_memory(needs, budget_bytes - once.early_copies * needs.expert_bytes, cache_limit_bytes)
    return rest and replace(rest, budget_bytes=budget_bytes, early_copies=once.early_copies)


def plan_least(needs: Needs, rows: int) -> Plan:
    """The plan that takes the least memory with so many rows in a pass."""
    paging_bytes = min(needs.slot_costs.values())
    budget_bytes = needs.fixed_bytes + rows * needs.row_bytes + paging_bytes
    return Plan(budget_bytes, needs, rows, _choose_resident(needs, paging_bytes), 0)


def _most_rows(needs: Needs, budget_bytes: int) -> int:
    spare_bytes = budget_bytes - needs.minimum_bytes
    return min(needs.rows, needs.least_rows + spare_bytes // needs.row_bytes)


def _choose_resident(needs: Needs, room: int) -> frozenset[int]:
    """As many bytes as fit, spread through the stack so that the disk always has something to read."""
    sizes = needs.block_bytes
    spread = sorted(range(len(sizes)), key=lambda block: block * GOLDEN_RATIO % 1)

    def fill(slot: int, left: int) -> frozenset[int]:
        resident = needs.unpaged(slot)
        for block in spread:
            if block not in resident and block not in needs.barred and sizes[block] <= left:
                resident.add(block)
                left -= sizes[block]
        return frozenset(resident)

    options = [fill(slot, room - cost) for slot, cost in needs.slot_costs.items() if cost <= room]
    return max(options, key=lambda resident: sum(sizes[block] for block in resident))
