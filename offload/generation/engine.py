"""Generation. Requests join and leave one batch, and each `step` is one pass over the weights for them all."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from jaxtyping import Array, Float

from kimi_k3.offload.generation.budget import Budget
from kimi_k3.offload.generation.draft_model import DraftModel
from kimi_k3.offload.generation.drafts import Draft, Drafter, pass_cost
from kimi_k3.offload.generation.prefix_cache import PrefixCache
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.running import Flight
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.memory.planner import Workload
from kimi_k3.offload.paging.traffic import Timing
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.observer import Observer
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.text.reply import ChatReader

TAG_TOKENS = 6  # the longest run of the chat format's tags that is drafted


class Engine(Observer):
    """For one thread."""

    def __init__(
        self,
        scheduler: Scheduler,
        draft: Drafter | None = None,
        draft_tokens: int = 0,
        keep_bytes: int | None = None,
    ) -> None:
        self.scheduler, self._draft, self._draft_tokens = scheduler, draft, draft_tokens
        if isinstance(draft, DraftModel):
            scheduler.reserved["the draft model"] = draft.plan.total_bytes
        self.budget = Budget(scheduler, draft if isinstance(draft, DraftModel) else None)
        self.prefixes, self._keep_bytes, self.timing = PrefixCache(), keep_bytes, Timing()
        self.max_batch = 1 << 30
        self.waiting: deque[Request] = deque()
        self.running: list[Flight] = []
        self._suspects: set[Request] = set()  # of a pass that failed; they start again one at a time
        self._planned: tuple[object, list[int], int] | None = None  # for a workload: the drafts' widths, room to keep
        self._arranged: tuple[Workload, Plan] | None = None

    @property
    def keep_bytes(self) -> int:
        """The most that kept prefixes may take."""
        if self._keep_bytes is None:
            self._keep_bytes = self.budget.default_room_to_keep()
        return self._keep_bytes

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def outlook(self, requests: list[Request]) -> tuple[Plan, Plan]:
        """About the plans for the prompts and for decoding: of all the requests, or of the first if they do not fit."""
        work = self.budget.workload(flights := [Flight(request, self.scheduler, self.prefixes) for request in requests])
        work = work if self.budget.plan(work) else self.budget.workload(flights[:1])
        return self.scheduler.plan(work), self.scheduler.plan(replace(work, chunks=1, chunk_rows=1))

    def run(self, requests: Iterable[Request]) -> None:
        """To their end, or to the first failure, which is raised."""
        self.scheduler.reset_traffic()
        self.timing, requests = Timing(), list(requests)
        self.waiting += requests
        try:
            while self.busy:
                self.step()
                if error := next((request.error for request in requests if request.error), None):
                    raise error
        finally:
            self.clear()

    def clear(self) -> None:
        self.waiting, self.running, self._suspects = deque(), [], set()
        self._planned = self._arranged = None
        self.scheduler.stop()

    def step(self) -> None:
        self._drop_cancelled()
        self._admit()
        if self.running:
            lengths = [flight.request.length for flight in self.running]
            reading = any(flight.position < flight.known for flight in self.running)
            start, loaded = time.perf_counter(), self.timing.load_seconds
            flights = list(self.running)
            for flight in self._pass():
                self._advance(flight)
            seconds = time.perf_counter() - start - (self.timing.load_seconds - loaded)
            gained = max(flight.request.length - length for flight, length in zip(flights, lengths, strict=True))
            self.timing.prefill_seconds += seconds * reading
            self.timing.step_seconds += [] if reading else [seconds / max(1, gained)] * gained
        if not self.busy:
            self.clear()

    def on_logits(self, chunk: Chunk, first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        if chunk.feed.logits is None:
            self.flight_of(chunk).score(chunk, first_token, logits)

    def flight_of(self, chunk: Chunk) -> Flight:
        return next(flight for flight in self.running if flight.sequence is chunk.sequence)

    def _drop_cancelled(self) -> None:
        for request in [request for request in self.waiting if request.cancelled.is_set()]:
            self.waiting.remove(request)
            self._suspects.discard(request)
            request.end("cancelled")
        for flight in [flight for flight in self.running if flight.request.cancelled.is_set()]:
            self._end(flight, "cancelled")

    def _admit(self) -> None:
        """In the order of arrival. If the caches have outgrown the budget, the latest request starts again later."""
        while self.running[1:] and not self._is_planned() and not self.budget.plan(self.budget.workload(self.running)):
            self.waiting.appendleft(self.running.pop().request)
        while self.waiting and len(self.running) < self.max_batch and not (self.running and self._suspects):
            flight = Flight(self.waiting[0], self.scheduler, self.prefixes)
            if self.running and not self.budget.plan(self.budget.workload([*self.running, flight])):
                break
            self.waiting.popleft()
            self.running.append(flight)

    def _pass(self) -> list[Flight]:
        """Returns the flights that have logits. A pass that fails leaves no state that can be trusted."""
        self.scheduler.observers.append(self)
        try:
            fed = self._feed()
        except Exception as error:
            if self.scheduler.settings.hosts.count > 1:  # the others know nothing of it, and would not start again
                raise
            if self.running[1:]:
                self._suspects |= {flight.request for flight in self.running}
                self.waiting.extendleft(flight.request for flight in reversed(self.running))
                self.running = []
            else:
                self._end(self.running[0], "error", error)
            return []
        finally:
            self.scheduler.observers.remove(self)
        for flight in list(self.running):
            if flight.sequence.dropped:
                self._end(flight, "error" if flight.sequence.failure else "cancelled", flight.sequence.failure)
            elif flight in fed:
                flight.after_pass()
        return [flight for flight in self.running if flight.position >= flight.known]

    def _feed(self) -> set[Flight]:
        """Every decoding request's rows, and as many of the prompts' chunks as fit."""
        scheduler = self.scheduler
        plan, widths, marks = self._arrange()
        for flight in self.running:
            if not flight.begun:
                self._begin(flight)
        vectors = scheduler.see([placed for flight in self.running for placed in flight.unseen])
        chunks: dict[Flight, list[Chunk]] = {}
        room = plan.chunks_per_pass
        for flight in self.running:
            flight.show(vectors)
            if taken := flight.prompt_edges[1:][:room]:
                chunks[flight] = flight.prompt_chunks(
                    taken[-1], [at for at in marks.get(flight, []) if at <= taken[-1]]
                )
                room -= len(taken)
        again = not chunks and any(f.request.max_tokens - len(f.request.token_ids) > 1 for f in self.running)
        for flight, width in zip(self.running, widths, strict=True):
            if flight.known <= flight.position < flight.request.length:
                cost = pass_cost(plan, flight.request.variant.top_k, len(self.running))
                chunks[flight] = flight.decoding_chunks(width, cost, self._draft_tokens)
        if chunks:
            scheduler.run_chunks([chunk for own in chunks.values() for chunk in own], again=again)
        return set(chunks)

    def _begin(self, flight: Flight) -> None:
        flight.begin()
        request = flight.request
        if not request.token_ids:
            request.cached_tokens, request.prompt_scores = flight.resumed_at, []
            self.scheduler.traffic.cached_tokens += flight.resumed_at
        if self._draft:
            flight.draft = Draft(self._draft(request.sampling))
        if request.max_tokens > 1:
            self.scheduler.compile_ahead(flight.sequence, rows=1)

    def _is_planned(self) -> bool:
        return bool(self._planned and self._planned[0] == (self.running, self.budget.workload(self.running)))

    def _arrange(self) -> tuple[Plan, list[int], dict[Flight, list[int]]]:
        """Memory goes to the requests, then to their drafts, then to kept state, and then to weights."""
        budget, flights = self.budget, self.running
        if not self._is_planned():
            widths = [self._width(flight) for flight in flights]
            while any(widths) and not budget.plan(budget.workload(flights, widths)):
                widths[max(place for place, width in enumerate(widths) if width)] = 0
            room = budget.room_to_keep(self.scheduler.plan(budget.workload(flights, widths)))
            self._planned = (list(flights), budget.workload(flights)), widths, min(room, self.keep_bytes)
        assert self._planned
        _, widths, room = self._planned
        marks, reserved = {flight: list[int]() for flight in flights}, 0
        for flight in flights:
            for at in (at for at in reversed(flight.marks) if at > flight.position):
                size = self._prefix_bytes(0 if marks[flight] else at)  # those of one flight share their entries
                if reserved + size <= room:
                    marks[flight].append(at)
                    reserved += size
        self.prefixes.trim(room - reserved)
        work = budget.workload(flights, widths)
        work = replace(work, result_bytes=work.result_bytes + self.prefixes.nbytes + reserved)
        if not self._arranged or self._arranged[0] != work:
            plan, self._arranged = self.scheduler.plan(work), None
            with self.timing.loading():
                self.scheduler.arrange(plan)
            self._arranged = work, plan
        return self._arranged[1], widths, marks

    def _width(self, flight: Flight) -> int:
        """A trace would hold the rejected rows."""
        if flight.request.traced or flight.position < flight.known:
            return 0
        return max(self._draft_tokens * bool(self._draft), TAG_TOKENS * isinstance(flight.request.reader, ChatReader))

    def _prefix_bytes(self, positions: int) -> int:
        config = self.scheduler.config
        return footprint.state_bytes(config, positions) + footprint.FLOAT * config.vocabulary + 8 * positions

    def _advance(self, flight: Flight) -> None:
        self._suspects.discard(flight.request)
        if not (reason := flight.advance()):
            return
        if flight.request.reuse and self._planned:  # on the CPU, the state makes room for its own copy
            freed = 0 if self.scheduler.settings.gpu else self._prefix_bytes(flight.position)
            room = min(self.keep_bytes, self._planned[2] + freed)
            if self._prefix_bytes(flight.position) <= room:
                self.prefixes.trim(self._planned[2] + freed - self._prefix_bytes(flight.position))
                flight.keep(flight.position)
                self.prefixes.trim(room)
        self._end(flight, reason)

    def _end(self, flight: Flight, reason: str, error: Exception | None = None) -> None:
        self.running.remove(flight)
        self._suspects.discard(flight.request)
        flight.request.end(reason, error)
