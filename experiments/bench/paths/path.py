"""What a path is: one call that a user might make, and what is learnt from making it once."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kimi_k3.experiments.bench.paths.floors import Moved
from kimi_k3.experiments.bench.paths.subject import Subject


class Stopwatch:
    """A path starts it when it has made its inputs. A profile begins again there too."""

    def __init__(self, on_start: Callable[[], object] = lambda: None) -> None:
        self._on_start = on_start
        self._started = time.perf_counter()

    def start(self) -> None:
        self._on_start()
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started


@dataclass(frozen=True)
class Sample:
    seconds: float  # of the call; in decoding, of its median step
    moved: Moved | None = None  # in that time
    counts: dict[str, int] = field(default_factory=dict)  # such as a study's waves
    call_seconds: float | None = None  # of the whole call without loading weights, where that is not `seconds`


@dataclass(frozen=True)
class TimedPath:
    name: str
    title: str
    call: Callable[[Subject, Stopwatch], Sample]
    plain: str | None = None  # the path that it is compared with, which stands before it in the table
    backbone: str | None = None  # None if it needs none of the subject's weights
    plan: Callable[[Subject], float] | None = None  # the seconds that `plan=True` predicts
    extra: str | None = None  # of the package, which must be installed
