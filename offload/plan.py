"""How a memory budget is spent: a pure function of numbers.

Working buffers and state come first, then a prompt's activations, because a second pass reads the
experts again. Then backbone blocks are pinned, since each saves its size on every token. The expert
cache, which saves less, gets what is left.
"""

import math
from dataclasses import dataclass

from kimi_k3.errors import K3Error
from kimi_k3.offload.sizes import format_size

BACKBONE_SLOTS = 2  # one in use, one being read
EXPERT_BUFFERS = 16
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Needs:
    process_bytes: int  # the interpreter, JAX, compiled programs and the index
    state_bytes: int  # the sequences' state, and the results
    workspace_bytes: int  # temporaries of the largest stage
    tile_bytes: int  # the activations that one tile keeps during a pass
    tiles: int
    block_bytes: tuple[int, ...]
    expert_bytes: int
    experts: int  # in a layer
    moe_layers: int
    least_tiles: int = 1  # in a pass

    @property
    def fixed_bytes(self) -> int:
        return self.process_bytes + self.state_bytes + self.workspace_bytes + EXPERT_BUFFERS * self.expert_bytes

    @property
    def minimum_bytes(self) -> int:
        return self.fixed_bytes + self.least_tiles * self.tile_bytes + _least_for_backbone(self.block_bytes)


@dataclass(frozen=True)
class Plan:
    budget_bytes: int
    needs: Needs
    tiles_per_pass: int
    pinned: frozenset[int]
    cache_slots: int  # experts kept for each layer

    @property
    def pinned_bytes(self) -> int:
        return sum(self.needs.block_bytes[block] for block in self.pinned)

    @property
    def slot_bytes(self) -> int:
        return max((size for block, size in enumerate(self.needs.block_bytes) if block not in self.pinned), default=0)

    @property
    def cache_bytes(self) -> int:
        return self.cache_slots * self.needs.moe_layers * self.needs.expert_bytes

    @property
    def total_bytes(self) -> int:
        paging = BACKBONE_SLOTS * self.slot_bytes + self.tiles_per_pass * self.needs.tile_bytes
        return self.needs.fixed_bytes + paging + self.pinned_bytes + self.cache_bytes

    def __str__(self) -> str:
        needs, passes = self.needs, math.ceil(self.needs.tiles / self.tiles_per_pass)
        buffers = BACKBONE_SLOTS * self.slot_bytes + EXPERT_BUFFERS * needs.expert_bytes
        rows = [
            ("process", needs.process_bytes, ""),
            ("state", needs.state_bytes, ""),
            (
                "activations",
                needs.workspace_bytes + self.tiles_per_pass * needs.tile_bytes,
                f"{passes} passes" * (passes > 1),
            ),
            ("read buffers", buffers, ""),
            ("pinned backbone", self.pinned_bytes, f"of {format_size(sum(needs.block_bytes))}"),
            ("expert cache", self.cache_bytes, f"{self.cache_slots} of {needs.experts} experts a layer"),
        ]
        lines = [f"  {name:<16}{format_size(size):>10}  {note}".rstrip() for name, size, note in rows]
        return "\n".join([f"Memory plan: {format_size(self.total_bytes)} of {format_size(self.budget_bytes)}", *lines])


def plan_memory(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None = None) -> Plan:
    spare = budget_bytes - needs.minimum_bytes
    if spare < 0:
        advice = math.ceil(needs.minimum_bytes / 1e7 + 2) / 100  # the process's own size varies a little between runs
        raise K3Error(
            f"A memory budget of {format_size(budget_bytes)} is too small for this model and input: "
            f"the minimum is {advice:.2f}GB. Raise --memory."
        )
    tiles = min(needs.tiles, needs.least_tiles + spare // needs.tile_bytes)
    room = budget_bytes - needs.fixed_bytes - tiles * needs.tile_bytes
    pinned = _choose_pinned(needs.block_bytes, room)
    room = budget_bytes - Plan(budget_bytes, needs, tiles, pinned, 0).total_bytes
    room = room if cache_limit_bytes is None else min(room, cache_limit_bytes)
    slots = min(needs.experts, room // (needs.moe_layers * needs.expert_bytes)) if needs.moe_layers else 0
    return Plan(budget_bytes, needs, tiles, pinned, slots)


def _backbone_cost(sizes: tuple[int, ...], slot_bytes: int) -> int:
    """With slots of a given size, the blocks that do not fit one have to be pinned."""
    return BACKBONE_SLOTS * slot_bytes + sum(size for size in sizes if size > slot_bytes)


def _least_for_backbone(sizes: tuple[int, ...]) -> int:
    return min(_backbone_cost(sizes, slot) for slot in {0, *sizes})


def _choose_pinned(sizes: tuple[int, ...], room: int) -> frozenset[int]:
    """As many bytes as fit, spread through the stack so that the disk always has something to read."""
    spread = sorted(range(len(sizes)), key=lambda block: block * GOLDEN_RATIO % 1)

    def fill(slot: int) -> frozenset[int]:
        left, pinned = room - _backbone_cost(sizes, slot), {block for block, size in enumerate(sizes) if size > slot}
        for block in spread:
            if block not in pinned and sizes[block] <= left:
                pinned.add(block)
                left -= sizes[block]
        return frozenset(pinned)

    options = [fill(slot) for slot in sorted({0, *sizes}) if _backbone_cost(sizes, slot) <= room]
    return max(options, key=lambda pinned: sum(sizes[block] for block in pinned))
