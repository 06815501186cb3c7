"""What the models that are open in this process have planned, so that two of them do not plan the same memory."""

import threading
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from kimi_k3.offload.memory.plan import Plan


class Bytes(NamedTuple):
    host: int = 0
    gpu: int = 0


NOTHING = Bytes()


def largest(*amounts: Bytes) -> Bytes:
    """On the host and on the GPU, each by itself."""
    return Bytes(max(amount.host for amount in amounts), max(amount.gpu for amount in amounts))


def planned_by(plan: Plan, process_bytes: int) -> Bytes:
    """What a plan takes beyond the process itself, which all models share."""
    gpu = plan.gpu
    if gpu and gpu.needs.on_gpu:
        return Bytes(plan.total_bytes - process_bytes, gpu.total_bytes - gpu.needs.process_bytes)
    return Bytes((gpu or plan).total_bytes - process_bytes)


@dataclass(eq=False)
class Claim:
    """What one model has planned and holds. It stops counting when the model is closed or garbage-collected."""

    planned: Bytes = NOTHING
    held: Bytes = NOTHING  # the part of `planned` that is in use between calls

    def __post_init__(self) -> None:
        with _LOCK:
            _OPEN.add(self)


_OPEN, _LOCK = weakref.WeakSet[Claim](), threading.Lock()


def claimed(besides: Claim | None = None) -> tuple[Bytes, Bytes]:
    """What the open models have planned, and what they hold."""
    with _LOCK:
        others = [claim for claim in _OPEN if claim is not besides]
    planned, held = ([getattr(claim, name) for claim in others] for name in ("planned", "held"))
    return Bytes(*map(sum, zip(*planned, strict=True))), Bytes(*map(sum, zip(*held, strict=True)))
