"""Which requests are in the batch: they join in the order of arrival, as far as the memory holds them."""

import bisect
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from absl import logging

from kimi_k3.offload.generation.budget import Budget, Workload
from kimi_k3.offload.generation.prefix_cache import PrefixCache
from kimi_k3.offload.generation.request import Opening, Request
from kimi_k3.offload.generation.running import RunningRequest
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.runner.runner import Runner

JOINING_SHARE = 32  # a full batch takes in requests a 32nd of itself at a time, since prompts make a pass dearer


class Admission:
    """The part of the engine that runs no pass."""

    def __init__(self, runner: Runner, budget: Budget) -> None:
        self.runner = runner
        self.budget = budget  # it may be replaced while the engine is not busy
        self.prefixes = PrefixCache()
        self.max_batch = sys.maxsize
        self.max_suspects = sys.maxsize  # if a pass of more requests fails, they all do
        self.waiting: deque[Request] = deque()
        self.running: list[RunningRequest] = []
        self._suspects: set[Request] = set()  # of a pass that failed; they start again one at a time
        self._openings: list[Opening] = []  # that have been computed

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def outlook(self, requests: list[Request]) -> tuple[Plan, Plan]:
        """Estimate the plans for the prompts and for decoding."""
        reading, decoding = self.workloads(requests)
        return self.budget.require_fit(reading), self.budget.require_fit(decoding)

    def workloads(self, requests: list[Request]) -> tuple[Workload, Workload]:
        """Of the prompts and of decoding: for as many of the requests as fit, or for the first."""
        batch = self._candidates(requests)
        count = bisect.bisect_left(range(2, len(batch) + 1), True, key=lambda count: not self._fits(batch[:count]))
        reading = self._workload(batch[: 1 + count])
        return reading, replace(reading, rows=0)

    def clear(self) -> None:
        self.waiting = deque()
        self.running = []
        self._suspects = set()
        self._openings = []

    def _drop_cancelled(self) -> None:
        for request in [request for request in self.waiting if request.cancelled.is_set()]:
            self.waiting.remove(request)
            self._suspects.discard(request)
            request.end("cancelled")
        for running in [running for running in self.running if running.dropped]:
            self._end(running, "cancelled")

    def _candidates(self, requests: Iterable[Request]) -> list[RunningRequest]:
        return [RunningRequest(request, self.runner, self.prefixes) for request in requests]

    def _workload(self, batch: Sequence[RunningRequest], widths: Sequence[int] = ()) -> Workload:
        kept_bytes = sum(self.budget.prefix_bytes(opening.length) for opening in self._openings)
        return self.budget.workload(batch, widths, kept_bytes)

    def _fits(self, batch: Sequence[RunningRequest], widths: Sequence[int] = ()) -> bool:
        return self.budget.fit(self._workload(batch, widths)) is not None

    def _admit(self, has_grown: bool) -> None:
        """In the order of arrival. If the batch has outgrown the budget, the latest requests are preempted."""
        self._openings = [opening for opening in self._openings if opening.followers]
        while has_grown and self.running[1:] and not self._fits(self.running):
            self.waiting.appendleft(self.running.pop().request)
        most = 1 if self._suspects else self.max_batch
        count = max(1, len(self.running) // JOINING_SHARE)
        joining = self._candidates(islice(self.waiting, count)) if count > 1 else []
        if joining and not self.budget.admit(self._workload([*self.running, *joining])):
            return
        while count := min(count, len(self.waiting), max(0, most - len(self.running))):
            joining = self._candidates(islice(self.waiting, count))
            if len(self.running) + count == 1 or self._can_begin([*self.running, *joining]):
                self.running += joining
                for _ in joining:
                    self.waiting.popleft()
                count *= 2  # since each try takes time for the whole batch
            else:
                count //= 2
        if len(self.running) == 1 and (self._openings or self.running[0].request.opens):
            self._make_room_for_one()

    def _can_begin(self, batch: list[RunningRequest]) -> bool:
        """Whether it fits, and the next pass would reach its last request. A state that only waited would take rows."""
        plan = self.budget.admit(self._workload(batch))
        if plan is None:
            return False
        return plan.rows_per_pass >= plan.needs.rows or self.budget.rows_of(batch[:-1]) < plan.rows_per_pass

    def _make_room_for_one(self) -> None:
        """Where a sequence does not fit beside the openings, each prompt computes its own."""
        if not self._fits(self.running):
            while self._openings:
                self._give_up(self._openings.pop())
        if self.running[0].request.opens and not self._fits(self.running):
            self._end(self.running[0], "cancelled")

    def _give_up(self, opening: Opening) -> None:
        followers = dict(opening.followers)
        for request in followers:
            request.follow(None)
        for place, running in enumerate(self.running):
            if running.request in followers:
                [self.running[place]] = self._candidates([running.request])

    def _after_failure(self, error: Exception) -> None:
        """Of a pass."""
        if 1 < len(self.running) <= self.max_suspects:
            logging.warning("A pass of %d requests failed. Each starts again alone. %s", len(self.running), error)
            self._suspects |= {running.request for running in self.running}
            self.waiting.extendleft(running.request for running in reversed(self.running))
            self.running = []
        while self.running:
            self._end(self.running[-1], "error", error)

    def _end(self, running: RunningRequest, reason: str, error: Exception | None = None) -> None:
        self.running.remove(running)
        self._suspects.discard(running.request)
        running.request.end(reason, error)
        if (opening := running.request.opens) and not opening.prefix:
            self._give_up(opening)
