"""What a call moved, and how long it took."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from kimi_k3.offload.machine.limits import peak_resident_bytes
from kimi_k3.offload.paging.traffic import Traffic


@dataclass(kw_only=True)
class Stats(Traffic):
    """The figures of one call, for its whole batch."""

    load_seconds: float  # reading the resident backbone, which later calls find in place
    prefill_seconds: float
    seconds_per_token: float | None  # the median step, leaving out the first, which compiles
    disk_bytes: int
    peak_rss_bytes: int  # of the process, since it started


@dataclass
class Timing:
    load_seconds: float = 0.0
    prefill_seconds: float = 0.0
    step_seconds: list[float] = field(default_factory=list)  # for each token; a draft's tokens divide their pass's time

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.load_seconds += time.perf_counter() - start

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.prefill_seconds += time.perf_counter() - start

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
