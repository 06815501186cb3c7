"""Generation. Requests share one batch, and each `step` is one pass over the weights for them all."""

import contextlib
import time
from dataclasses import replace
from functools import partial

import jax

from kimi_k3.errors import ConstraintError, K3Error
from kimi_k3.offload.generation.admission import Admission
from kimi_k3.offload.generation.budget import Budget, Workload
from kimi_k3.offload.generation.drafts import Draft, Drafter, pass_cost
from kimi_k3.offload.generation.logits import Row, Table
from kimi_k3.offload.generation.marks import Marks, choose_marks
from kimi_k3.offload.generation.order import in_order
from kimi_k3.offload.generation.running import RunningRequest
from kimi_k3.offload.generation.stats import Timing
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.groups import Group
from kimi_k3.offload.runner.loop import Pass
from kimi_k3.offload.runner.runner import Runner
from kimi_k3.offload.runner.states import BatchStates
from kimi_k3.text.reply import ChatReader

TAG_TOKENS = 6  # the longest run of the chat format's tags that is drafted
DRAFTING_BATCH = 32  # a larger one shares its weights among enough rows already


class Engine(Admission):
    """For one thread. Add requests to `waiting`, and call `step` while it is `busy`."""

    def __init__(
        self, runner: Runner, budget: Budget, drafter: Drafter | None, draft_tokens: int, prefix_limit: int | None
    ) -> None:
        super().__init__(runner, budget)
        self.drafter = drafter
        self.draft_tokens = draft_tokens
        self._prefix_limit = prefix_limit
        self.timing = Timing()
        self._planned: tuple[object, list[int], int] | None = None  # a batch, its drafts' widths, the prefixes' room
        self._arranged: tuple[Workload, Plan] | None = None

    @property
    def prefix_limit(self) -> int:
        """The most bytes that the prefix cache may take."""
        return self.budget.default_prefix_room() if self._prefix_limit is None else self._prefix_limit

    @property
    def plan(self) -> Plan:
        """The memory plan of the latest pass."""
        assert self._arranged
        return self._arranged[1]

    def step(self) -> None:
        self._drop_cancelled()
        self._admit(has_grown=bool(self.running[1:]) and not self._is_planned())
        if self.running:
            lengths = {running.request: running.request.length for running in self.running}
            reading = any(running.pending for running in self.running)
            start, loaded = time.perf_counter(), self.timing.load_seconds
            with self.runner.working():
                for running in self._try_pass():
                    self._advance(running)
            seconds = time.perf_counter() - start - (self.timing.load_seconds - loaded)
            gained = max(request.length - length for request, length in lengths.items())
            self.timing.prefill_seconds += seconds * reading
            self.timing.step_seconds += [] if reading else [seconds / max(1, gained)] * gained
        if not self.busy:
            self.clear()

    def abort(self, error: Exception) -> None:
        """After an error that `step` raised: end the requests that it may have touched."""
        touched, waiting = [running.request for running in self.running], self.waiting
        self.clear()
        self.waiting = waiting if touched else self.waiting
        for request in touched or waiting:
            request.end("error", error)

    def clear(self) -> None:
        super().clear()
        self._planned = self._arranged = None
        self.runner.weights.stop()

    def _try_pass(self) -> list[RunningRequest]:
        """Returns the requests that have logits. A pass that fails leaves no state that can be trusted."""
        try:
            reached = self._run_pass()
        except Exception as error:
            if not (_is_expected(error) and self.runner.settings.hosts.can_recover):
                raise
            self.runner.weights.stop()
            self._after_failure(error)
            return []
        for running in list(self.running):
            if running.dropped and running in self.running:
                self._end(running, "error" if running.failure else "cancelled", running.failure)
            elif running in reached:
                running.after_pass(reached[running])
        return [running for running in self.running if running.begun and not running.pending]

    def _run_pass(self) -> dict[RunningRequest, int]:
        """Returns the position that each request in the pass has reached."""
        reading, owners = any(running.pending for running in self.running), self._schedule()
        if not owners:
            return {}
        again = not reading and any(r.request.max_tokens - len(r.request.token_ids) > 1 for r in self.running)
        states = BatchStates({running: running.store for running in owners.values()})
        homes = {running: running.host_state for running in owners.values() if running.host_state}
        ferry = self.runner.ferry
        with (
            self.runner.run("Reading the prompt" if reading else "Decoding", list(owners), states, again=again) as run,
            ferry.carrying(run.groups, homes) if ferry and homes else contextlib.nullcontext(),
        ):
            for layer, captured in run.layers(partial(_begin_layer, owners)):
                for chunk, values in captured.items():
                    if values:
                        owners[chunk].recorder.add_layer(layer, chunk, values)
            self._take_logits(run, owners)
        return {running: chunk.stop for chunk, running in owners.items()}

    def _take_logits(self, run: Pass, owners: dict[Chunk, RunningRequest]) -> None:
        """Each group's last rows stay on the device in a table, from which its next tokens are chosen at once."""
        settings = self.runner.settings
        tables: dict[Group, Table] = {}
        for group, first_token, logits in run.logits_by_group():
            members = group.wanting_logits()
            if recorded := [member for member in members if owners[member.chunk].recorder.wants_all_logits]:
                [on_host] = settings.fetch([logits])
                for member in recorded:
                    rows = on_host[member.start :][: member.chunk.logit_rows]
                    owners[member.chunk].recorder.add_logits(member.chunk, first_token, rows)
            if group not in tables:
                tables[group] = Table(group, members, settings)
                for member, number in zip(members, tables[group].numbers, strict=True):
                    owners[member.chunk].add_logits(member.chunk, Row(tables[group], number))
            tables[group].add_slice(logits)

    def _schedule(self) -> dict[Chunk, RunningRequest]:
        """The chunks of the next pass: as many of the prompts' as fit, and every decoding request's."""
        widths, marks = self._arrange()
        assert self._arranged
        for place, running in enumerate(self.running):
            if running.is_ready and not running.begun:
                self._begin(running, in_host=place >= self._arranged[0].on_device)
        unseen = [(r, placed) for r in self.running for placed in r.images if placed.start not in r.image_vectors]
        vectors = self.runner.encode_images([placed for _, placed in unseen])
        for running, placed in unseen:
            running.image_vectors[placed.start] = placed.vectors(vectors)
        pending = {r: r.pending_chunks(pieces, marks.positions[r]) for r, pieces in marks.pieces.items() if pieces}
        decoding = {}
        for running, width in zip(self.running, widths, strict=True):
            if running.begun and not running.pending and running.position < running.request.length:
                cost = pass_cost(self.plan, running.spec.top_k, len(self.running))
                decoding[running] = running.decoding_chunks(width, cost, self.draft_tokens)
        return in_order(pending, decoding)

    def _begin(self, running: RunningRequest, in_host: bool) -> None:
        request = running.request
        if request.layout is None:
            request.cached_tokens = running.position
            self.runner.traffic.cached_tokens += running.position
        running.begin(in_host)
        if self.drafter:
            running.draft = Draft(self.drafter(request.sampling))

    def _is_planned(self) -> bool:
        return bool(self._planned and self._planned[0] == (self.running, self._workload(self.running)))

    def _arrange(self) -> tuple[list[int], Marks]:
        """Memory goes to the requests, then to their drafts, then to the prefix cache, and then to weights."""
        budget, batch = self.budget, self.running
        if not self._is_planned():
            undrafted = self._workload(batch)
            drafting = undrafted.on_device if len(batch) <= DRAFTING_BATCH else 0
            widths = [self._draft_width(running) if place < drafting else 0 for place, running in enumerate(batch)]
            while any(widths) and not self._fits(batch, widths):
                widths[max(place for place, width in enumerate(widths) if width)] = 0
            room = budget.prefix_room(budget.require_fit(self._workload(batch, widths)))
            self._planned = (list(batch), undrafted), widths, min(room, self.prefix_limit)
        assert self._planned
        _, widths, room = self._planned
        work = self._workload(batch, widths)
        marks = self._choose_marks(work, room)
        for parent in marks.parents:
            self.prefixes.touch(parent)
        self.prefixes.trim(room - marks.reserved_bytes)
        work = replace(work, result_bytes=work.result_bytes + self.prefixes.nbytes + marks.reserved_bytes)
        moving = [running for place, running in enumerate(batch) if running.must_move(place >= work.on_device)]
        if moving or not self._arranged or self._arranged[0] != work:
            plan = budget.require_fit(work)
            self._arranged = None
            if moving:
                self.runner.weights.give_way(plan)
            for running in reversed(moving):  # those that leave the GPU stand last
                running.move()
            with self.timing.loading():
                self.runner.arrange(plan)
            self._arranged = work, plan
        return widths, marks

    def _choose_marks(self, work: Workload, room: int) -> Marks:
        """Copies for the prefix cache leave room for fewer chunks, which then reach other marks. So this repeats."""
        ready = [running for running in self.running if running.is_ready]
        pieces = sum(len(running.pending) for running in ready)
        while True:
            marks = choose_marks(ready, pieces, self.prefixes, room, self.budget.prefix_bytes)
            taken = work.result_bytes + min(room, self.prefixes.nbytes + marks.reserved_bytes)
            if pieces <= 1:
                return marks
            rows = self.budget.require_fit(replace(work, result_bytes=taken)).rows_per_pass
            if (fitting := self.budget.pieces_within(ready, rows)) >= pieces:
                return marks
            pieces = fitting

    def _draft_width(self, running: RunningRequest) -> int:
        if running.pending or running.recorder.sites:  # its captures would include the rejected tokens
            return 0
        tags = TAG_TOKENS * isinstance(running.request.reader, ChatReader)
        return max(self.draft_tokens * bool(self.drafter), tags)

    def _advance(self, running: RunningRequest) -> None:
        self._suspects.discard(running.request)
        try:
            if not (reason := running.advance()):
                return
        except ConstraintError as error:
            self._end(running, "error", error)
            return
        if opening := running.request.opens:
            opening.prefix = running.as_prefix(running.position)
            self._openings.append(opening)
        if running.request.reuse and self._planned:
            size = self.budget.prefix_bytes(running.position)
            free = self._planned[2] + (0 if self.runner.settings.gpu else size)  # on the CPU the state makes room
            if size <= (room := min(self.prefix_limit, free)):
                self.prefixes.trim(free - size)
                running.keep(running.position)
                self.prefixes.trim(room)
        self._end(running, reason)


def _begin_layer(owners: dict[Chunk, RunningRequest], layer: int, captured: dict[Chunk, Captures]) -> None:
    for chunk, values in captured.items():
        if values:
            owners[chunk].recorder.begin_layer(layer, values)


def _is_expected(error: Exception) -> bool:
    """A fault of a file, a request or the machine, which other requests may not meet. Anything else is a bug."""
    exhausted = isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)
    return exhausted or isinstance(error, K3Error | OSError | MemoryError)
