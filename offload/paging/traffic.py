"""What a run moved and how long it waited."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from kimi_k3.offload.machine.limits import peak_resident_bytes


@dataclass
class Traffic:
    """Bytes are those of the tensors; a read also takes in the rest of its first and last page."""

    backbone_bytes: int = 0
    backbone_wait_seconds: float = 0.0
    expert_bytes: int = 0
    expert_wait_seconds: float = 0.0
    embedding_bytes: int = 0
    # An expert that a pass needs is one of the first three. The last three each cost a read.
    expert_hits: int = 0
    expert_demand_reads: int = 0
    expert_read_ahead: int = 0
    expert_read_ahead_wasted: int = 0
    fetched_bytes: int = 0  # those of `expert_bytes` that came from the hub
    # With a GPU: the hits that were found on it, and the weights that were copied to it.
    expert_card_hits: int = 0
    link_bytes: int = 0
    passes: int = 0
    # Prompt tokens that kept state stood in for; drafted tokens that got a row in a pass, and the right ones.
    cached_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @property
    def total_bytes(self) -> int:
        return self.backbone_bytes + self.expert_bytes + self.embedding_bytes


@dataclass(kw_only=True)
class Stats(Traffic):
    """The figures of one call, for its whole batch."""

    load_seconds: float  # reading the pinned backbone, which later calls find in place
    prefill_seconds: float
    seconds_per_token: float | None  # the median step, leaving out the first, which compiles
    disk_bytes: int
    peak_rss_bytes: int  # of the process, since it started


@dataclass
class Timing:
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)  # for each token; those of a draft share their pass's

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.load_seconds += time.perf_counter() - start

    def stats(self, traffic: Traffic) -> Stats:
        steps = self.step_seconds[1:] or self.step_seconds
        return Stats(
            **asdict(traffic),
            load_seconds=self.load_seconds,
            prefill_seconds=self.prefill_seconds,
            seconds_per_token=statistics.median(steps) if steps else None,
            disk_bytes=traffic.total_bytes,
            peak_rss_bytes=peak_resident_bytes(),
        )
