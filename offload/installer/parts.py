"""A shard is fetched, checked and evicted in parts: each routed expert is one, and the rest is cut into pieces."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from kimi_k3.offload.checkpoint.shards import Tensor

REQUEST_BYTES = 32 << 20
EXPERT = re.compile(r"\blayers\.(\d{1,9})\.block_sparse_moe\.experts\.(\d{1,9})\.")


class State(IntEnum):
    ABSENT = 0
    CLAIMED = 1  # being written or evicted, or it was when a process died: it may take room, and is not to be read
    PRESENT = 2
    DAMAGED = 3


class Part(NamedTuple):
    file: str
    start: int
    stop: int
    layer: int | None = None  # of an expert
    expert: int | None = None
    state: int = State.ABSENT
    crc: int = 0  # of the bytes as they arrived
    claim: int = 0  # counts changes of state, so that a reader or writer can tell if another has intervened
    used: float = 0.0

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


def describe(part: Part) -> str:
    if part.expert is None:
        return f"{part.file}: bytes {part.start:,} to {part.stop:,}"
    return f"{part.file}: layer {part.layer}, expert {part.expert}"


def divide(file: str, size: int, tensors: Mapping[str, Tensor]) -> list[Part]:
    """Parts that cover the file."""
    experts: list[Part] = []
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.nbytes and (match := EXPERT.search(name)):
            part = Part(file, tensor.offset, tensor.offset + tensor.nbytes, int(match[1]), int(match[2]))
            last = experts[-1] if experts else None
            if last and (last.stop, last.layer, last.expert) == (part.start, part.layer, part.expert):
                part = part._replace(start=experts.pop().start)
            experts.append(part)
    gaps = zip([0, *(part.stop for part in experts)], [*(part.start for part in experts), size], strict=True)
    rest = [Part(file, at, min(at + REQUEST_BYTES, end)) for low, end in gaps for at in range(low, end, REQUEST_BYTES)]
    return sorted(experts + rest, key=lambda part: part.start)


def runs(parts: Iterable[Part]) -> list[list[Part]]:
    """Neighbours that one request can carry."""
    found: list[list[Part]] = []
    for part in parts:
        run = found[-1] if found else None
        if (
            run
            and (run[-1].file, run[-1].stop) == (part.file, part.start)
            and part.stop - run[0].start <= REQUEST_BYTES
        ):
            run.append(part)
        else:
            found.append([part])
    return found
