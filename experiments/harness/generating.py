"""Generating many samples in one batch, which is kept full as they end."""

import sys
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import numpy as np
from absl import logging

from kimi_k3.errors import ComputedWrongly, K3Error, TooLong, in_brief
from kimi_k3.experiments.harness.cuts import SHORTEN
from kimi_k3.experiments.harness.samples import Answer, Asked
from kimi_k3.experiments.report.cells import counted
from kimi_k3.experiments.sweep.estimate import duration
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.memory.demand import NO_DEMAND, Demand
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.text.reply import Reader

SAVE_SECONDS = 1.0  # at least, between two saves. A step of K3 takes longer, so each is saved
REPORT_SECONDS = 10.0  # likewise between two lines of progress
LARGE_BATCH = 32
FEWER_TOKENS = "Or lower --max_gen_toks."

Key = TypeVar("Key", bound=Hashable)


def begun_request(runtime: Runtime, spec: RunSpec, asked: Asked, answer: Answer) -> Request:
    request = asked.request(runtime.checkpoint, spec)
    for token in answer.token_ids.tolist():
        request.push(token)
    return request


def require_room(runtime: Runtime, requests: list[Request], thinks: bool) -> None:
    """Refuse a budget that cannot hold the longest of them alone."""
    try:
        runtime.engine.budget.check(max(requests, key=lambda request: request.most_positions))
    except TooLong as error:
        raise TooLong(f"{error} {FEWER_TOKENS if thinks else SHORTEN}") from error


class Generating(Generic[Key]):
    """Takes each answer from where it is to its end. `on_tokens` gets the keys of those that have changed."""

    def __init__(
        self,
        runtime: Runtime,
        wanted: Mapping[Key, tuple[RunSpec, Asked]],
        answers: dict[Key, Answer],
        on_tokens: Callable[[list[Key]], object] = lambda keys: None,
    ) -> None:
        self._runtime = runtime
        self._answers = answers
        self._on_tokens = on_tokens
        self._total = len(wanted)
        self._thinks = any(asked.thinks for _, asked in wanted.values())
        self.requests: dict[Key, Request] = {}  # that have not ended
        for key, (spec, asked) in wanted.items():
            answer = answers.setdefault(key, Answer())
            if not asked.options.max_tokens:
                answer.finish_reason = "length"
            elif not answer.finish_reason:
                self.requests[key] = begun_request(runtime, spec, asked, answer)
        self._new_tokens = 0

    def run(self, beside: Demand = NO_DEMAND) -> None:
        if not self.requests:
            return
        runtime = self._runtime
        requests = sorted(self.requests.values(), key=lambda request: not request.token_ids)
        require_room(runtime, requests, self._thinks)
        if len(requests) >= LARGE_BATCH and runtime.spec.cpu.experts and not runtime.spec.cpu.is_by_number:
            logging.warning("In a large batch, the CPU's share gains little without --cpu_split number.")
        with runtime.submitted(requests, beside):
            began = saved = reported = time.monotonic()
            try:
                runtime.engine.max_suspects = 1  # one at a time, a large batch would take weeks
                while runtime.engine.busy:
                    runtime.engine.step()
                    self._raise_any_failure()
                    if (now := time.monotonic()) - saved >= SAVE_SECONDS:
                        self._collect()
                        saved = now
                        if now - reported >= REPORT_SECONDS and self.requests:
                            runtime.terminal.say(self._progress(now - began))
                            reported = now
            finally:
                runtime.engine.max_suspects = sys.maxsize
                self._collect()
        seconds = time.monotonic() - began
        runtime.terminal.say(f"Generated {counted(self._new_tokens, 'token')}, {_rate(self._new_tokens / seconds)}.")

    def _raise_any_failure(self) -> None:
        """A sample's own NaN is its result. A file that cannot be read, say, is not a wrong answer."""
        for request in self.requests.values():
            error = request.error
            if isinstance(error, ComputedWrongly | None):
                continue
            if isinstance(error, K3Error | OSError):
                raise error
            raise K3Error(
                f"The memory ran out. Give a lower --memory or --device_memory. {in_brief(error)}."
            ) from error

    def _collect(self) -> None:
        """A token is taken only with what follows from it, so an interrupted step leaves no answer past its end."""
        changed = []
        for key, request in list(self.requests.items()):
            answer = self._answers[key]
            has_ended = request.finish_reason and isinstance(request.error, ComputedWrongly | None)
            count = len(request.token_ids) - (not has_ended and bool(request.reason_to_end))
            if has_ended or count > len(answer.token_ids):
                self._new_tokens += count - len(answer.token_ids)
                answer.token_ids = np.array(request.token_ids[:count], np.int32)
                changed.append(key)
            if has_ended:
                answer.finish_reason = request.finish_reason
                answer.error = str(request.error or "")
                del self.requests[key]
                request.token_ids, request.token_logprobs, request.reader = [], [], Reader()  # for their memory
        if changed:
            self._on_tokens(changed)

    def _progress(self, seconds: float) -> str:
        ended = self._total - len(self.requests)
        line = f"Generating: {ended:,} of {self._total:,} samples, {len(self._runtime.engine.running):,} under way"
        if not self._new_tokens:
            return line
        rate = self._new_tokens / seconds
        lengths, limits = np.array([(len(r.token_ids), r.max_tokens) for r in self.requests.values()]).T
        left = limits - lengths
        if ended:
            mean = sum(len(answer.token_ids) for answer in self._answers.values()) / ended
            left = np.minimum(left, np.maximum(mean - lengths, mean / 4))
        return f"{line}, {_rate(rate)}, {'roughly' if ended else 'at most'} {duration(left.sum() / rate)} left"


def warn_of_errors(answers: list[Answer]) -> None:
    errors = [answer.error for answer in answers if answer.error]
    if errors and len(errors) == len(answers):
        raise K3Error(f"Every sample failed. {errors[0]}")
    if errors:
        logging.warning("%d of %d samples failed, and count as wrong. %s", len(errors), len(answers), errors[0])


def _rate(tokens_per_second: float) -> str:
    return (
        f"{tokens_per_second:,.0f} tokens a second"
        if tokens_per_second >= 100
        else f"{tokens_per_second:.3g} tokens a second"
    )
