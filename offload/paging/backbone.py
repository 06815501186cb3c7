"""The backbone's blocks: resident, or read ahead into one of a few slots."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from kimi_k3.offload.checkpoint.blocks import Bind, Block
from kimi_k3.offload.disk.buffers import Buffer, allocate
from kimi_k3.offload.memory.plan import BACKBONE_SLOTS, Plan
from kimi_k3.offload.paging.reader import Read, Reader, Urgency
from kimi_k3.offload.paging.traffic import Traffic


class Backbone:
    def __init__(self, blocks: list[Block], reader: Reader, traffic: Traffic, bind: Bind, slot_bytes: int = 0) -> None:
        self._blocks, self._reader, self._traffic, self._bind = blocks, reader, traffic, bind
        self.resident: dict[int, Any] = {}
        self._slot_bytes, self._slots = slot_bytes, BACKBONE_SLOTS
        self._free_slots: list[Buffer] = []
        self._reads: deque[tuple[int, Read]] = deque()  # the blocks in use, if any, and those after them
        self._leased = 0
        self._upcoming: deque[int] = deque()

    def arrange(self, plan: Plan) -> None:
        """Let go of what the plan has no room for."""
        self.stop()
        self.resident = {index: weights for index, weights in self.resident.items() if index in plan.resident}
        if plan.slot_bytes != self._slot_bytes:
            self._slot_bytes, self._free_slots = plan.slot_bytes, []
        self._slots = plan.needs.backbone_slots
        del self._free_slots[self._slots :]

    def load_resident(self, plan: Plan) -> Iterator[int]:
        """Read the blocks that are to stay, and yield each one's index once it is in."""
        for index in sorted(plan.resident - self.resident.keys()):
            block = self._blocks[index]
            self._reads.append((index, self._reader.start(block, allocate(block.capacity), Urgency.BACKBONE)))
        while self._reads:
            index, read = self._reads[0]
            self.resident[index] = self._await(read)
            self._retire()
            yield index

    def begin_pass(self, blocks: Sequence[int], again: bool) -> None:
        """Read ahead for a pass over `blocks`, and into the next pass if there is one."""
        order = [index for index in blocks if index not in self.resident]
        if [index for index, _ in self._reads] != order[: len(self._reads)]:
            self.stop()
        self._upcoming = deque(order[len(self._reads) :] + (order[: self._slots] if again else []))
        self._read_ahead()

    @contextlib.contextmanager
    def take(self, index: int) -> Iterator[Any]:
        """Lease a block's weights. Every computation on them must have finished when the lease ends."""
        if index in self.resident:
            yield self.resident[index]
            return
        place = self._leased
        expected, read = self._reads[place]
        assert expected == index, "blocks are taken in the order of the pass"
        self._leased += 1
        yield self._await(read)
        self._leased -= 1
        self._free_slots.append(self._retire(place))
        self._read_ahead()

    def peek(self, index: int) -> Any:
        """A block's weights if they are in memory now, or None. They last until its lease has ended."""
        for ahead, read in self._reads:
            if ahead == index and read.done():
                return self._await(read)
        return self.resident.get(index)

    def stop(self) -> None:
        """End all reads. Their buffers are dropped, not reused: after an error, a computation may still hold one."""
        self._upcoming.clear()
        self._leased = 0
        for _, read in self._reads:
            read.cancel()
        while self._reads:
            self._traffic.backbone_bytes += self._reads.popleft()[1].abandon()

    def _await(self, read: Read) -> Any:
        start = time.perf_counter()
        read.wait()
        self._traffic.backbone_wait_seconds += time.perf_counter() - start
        return self._bind(read.block, read.buffer)

    def _retire(self, place: int = 0) -> Buffer:
        _, read = self._reads[place]
        del self._reads[place]
        self._traffic.backbone_bytes += read.block.nbytes
        return read.buffer

    def _read_ahead(self) -> None:
        while self._upcoming and len(self._reads) < self._slots:
            index = self._upcoming.popleft()
            buffer = self._free_slots.pop() if self._free_slots else allocate(self._slot_bytes)
            self._reads.append((index, self._reader.start(self._blocks[index], buffer, Urgency.BACKBONE)))
