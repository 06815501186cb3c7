"""A shard is fetched, checked and evicted in parts: each routed expert is one, and the rest is cut into pieces."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from kimi_k3.offload.checkpoint.first_layers import layer_of_tensor
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.disk.buffers import PAGE

REQUEST_BYTES = 32 << 20
SLIGHT_BYTES = 2 * PAGE  # a read of two tensors takes in a smaller gap between them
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
    layer: int | None = None  # by `layer_of_tensor`; None if it is needed whenever its file is
    expert: int | None = None
    state: int = State.ABSENT
    crc: int = 0  # of the bytes as they arrived
    claim: int = 0  # counts changes of state, so that a reader or writer can tell if another has intervened
    used: float = 0.0

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def is_needed_by(self, layers: int | None) -> bool:
        """By so many first layers, or for None by the whole model."""
        return layers is None or self.layer is None or self.layer < layers


def describe(part: Part) -> str:
    if part.expert is None:
        return f"{part.file}: bytes {part.start:,} to {part.stop:,}"
    return f"{part.file}: layer {part.layer}, expert {part.expert}"


def divide(file: str, size: int, tensors: Mapping[str, Tensor]) -> list[Part]:
    """Parts that cover the file. None holds more than a little of two layers, or of the embedding and the head."""
    spans: list[Part] = []
    reached = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.nbytes:
            match = EXPERT.search(name)
            owner = (int(match[1]), int(match[2])) if match else (layer_of_tensor(name), None)
            spans += [Part(file, reached, tensor.offset)] * (reached < tensor.offset)
            reached = tensor.offset + tensor.nbytes
            spans.append(Part(file, tensor.offset, reached, *owner))
    spans += [Part(file, reached, size)] * (reached < size)
    lowest = min((span.layer for span in spans if span.layer is not None), default=None)
    spans = _joined(span._replace(layer=None) if _goes_with_header(span, lowest) else span for span in _joined(spans))
    return [piece for span in spans for piece in _pieces(span)]


def _joined(spans: Iterable[Part]) -> list[Part]:
    """Neighbours with one owner become one."""
    joined: list[Part] = []
    for span in spans:
        if joined and (joined[-1].layer, joined[-1].expert) == (span.layer, span.expert):
            span = span._replace(start=joined.pop().start)
        joined.append(span)
    return joined


def _goes_with_header(span: Part, lowest_layer: int | None) -> bool:
    return span.expert is None and (span.layer == lowest_layer or span.nbytes < SLIGHT_BYTES)


def _pieces(span: Part) -> list[Part]:
    if span.expert is not None:
        return [span]
    starts = range(span.start, span.stop, REQUEST_BYTES)
    return [span._replace(start=start, stop=min(start + REQUEST_BYTES, span.stop)) for start in starts]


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
