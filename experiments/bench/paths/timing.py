"""Timing a path in turns with its plain call, with as few calls as give a fair figure."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kimi_k3.experiments.bench.paths.compilations import Compiled, counting_compilations
from kimi_k3.experiments.bench.paths.floors import Moved, Rates
from kimi_k3.experiments.bench.paths.path import Sample, Stopwatch, TimedPath
from kimi_k3.experiments.bench.paths.subject import Subject
from kimi_k3.experiments.bench.profile import StageTime, profiling

SECONDS, MOST_REPEATS = 2.0, 9  # the turns go on until either is reached
SLOW_SECONDS = 20.0  # a first call that takes longer stands for the later ones, unless it spent
ONE_OFF_SHARE = 0.1  # more than this share on compiling and loading
RECENT_SECONDS = 30.0  # a slow plain call serves every path that takes its turn within this time


@dataclass
class PathTime:
    name: str
    title: str
    problem: str | None = None  # why it has no figures
    first_seconds: float | None = None  # the whole first call, with its compiling
    programs: int | None = None  # that it compiled in this process
    seconds: float | None = None  # the median of the repeats, or the first call's if there were none
    repeats: int = 0
    later_programs: int = 0  # that the repeats compiled, which their time then includes
    plain: str | None = None
    plain_seconds: float | None = None
    over_plain: float | None = None
    moved_bytes: Moved | None = None
    floor_seconds: float | None = None
    floor: str | None = None  # what sets it: "link", "disk" or "memory"
    over_floor: float | None = None
    planned_seconds: float | None = None
    counts: dict[str, int] = field(default_factory=dict)
    profile: dict[str, StageTime] | None = None  # of one more call. `host` is the time between the programs

    def set_floor(self, rates: Rates) -> None:
        if self.moved_bytes and self.seconds:
            self.floor_seconds, self.floor = rates.floor(self.moved_bytes)
            self.over_floor = self.seconds / self.floor_seconds


class _Turn(NamedTuple):
    sample: Sample
    compiled: Compiled
    began: float
    ended: float

    @property
    def seconds(self) -> float:
        """With all that the path does around its figure."""
        return self.ended - self.began


class Timer:
    """Give it each path after that path's plain call. `repeats` is None to leave their number to the clock."""

    def __init__(self, subject: Subject, repeats: int | None, say: Callable[[str], object]) -> None:
        self._subject = subject
        self._repeats = repeats
        self._say = say
        self._timed: dict[str, TimedPath] = {}
        self._latest: dict[str, _Turn] = {}

    def time(self, path: TimedPath) -> PathTime:
        first = self._take_turn(path)
        first_seconds = first.sample.call_seconds or first.sample.seconds
        if first.seconds > SLOW_SECONDS:
            self._say(f"{path.name}: the first call took {first_seconds:.3g} s")
        one_off_seconds = first.compiled.seconds + first.seconds - first_seconds
        was_typical = first_seconds > SLOW_SECONDS and one_off_seconds < ONE_OFF_SHARE * first_seconds
        repeats = 0 if self._repeats is None and was_typical else self._repeats
        plain = self._timed.get(path.plain or "")
        turns, plain_samples = self._repeat(path, plain, repeats)
        self._timed[path.name] = path

        result = PathTime(path.name, path.title, None, first_seconds, first.compiled.programs, repeats=len(turns))
        result.later_programs = sum(turn.compiled.programs for turn in turns)
        samples = [turn.sample for turn in turns or [first]]
        result.seconds = statistics.median(sample.seconds for sample in samples)
        result.counts = samples[-1].counts
        if plain:
            result.plain = plain.name
            result.plain_seconds = statistics.median(sample.seconds for sample in plain_samples)
            result.over_plain = result.seconds / result.plain_seconds
        result.moved_bytes = samples[-1].moved
        result.set_floor(self._subject.rates)
        if path.plan:
            result.planned_seconds = path.plan(self._subject)
        return result

    def profile(self, path: TimedPath) -> dict[str, StageTime]:
        """Programs that run on another thread, as the server's do, or in another process count as the host's time."""
        with profiling() as profile:
            watch = Stopwatch(profile.clear)
            path.call(self._subject, watch)
        profile["host"] = StageTime(0, watch.seconds - sum(stage.seconds for stage in profile.values()))
        return dict(sorted(profile.items(), key=lambda item: -item[1].seconds))

    def _repeat(
        self, path: TimedPath, plain: TimedPath | None, repeats: int | None
    ) -> tuple[list[_Turn], list[Sample]]:
        if repeats == 0:
            return [], [self._plain_sample(plain)] if plain else []
        turns = []
        plain_samples = []
        deadline = time.perf_counter() + SECONDS
        for _ in range(repeats or MOST_REPEATS):
            if plain:
                plain_samples.append(self._plain_sample(plain))
            turns.append(self._take_turn(path))
            if repeats is None and time.perf_counter() > deadline:
                break
        return turns, plain_samples

    def _plain_sample(self, plain: TimedPath) -> Sample:
        latest = self._latest[plain.name]
        is_recent = time.perf_counter() - latest.ended < RECENT_SECONDS
        if self._repeats == 0 or (self._repeats is None and latest.seconds > SECONDS and is_recent):
            return latest.sample
        sample = self._take_turn(plain).sample
        if sample.call_seconds and sample.call_seconds < (1 - ONE_OFF_SHARE) * sample.seconds:
            return self._take_turn(plain).sample  # it had to load weights that the other path had pushed out
        return sample

    def _take_turn(self, path: TimedPath) -> _Turn:
        began = time.perf_counter()
        with counting_compilations() as compiled:
            sample = path.call(self._subject, Stopwatch())
        self._latest[path.name] = _Turn(sample, compiled, began, time.perf_counter())
        return self._latest[path.name]
