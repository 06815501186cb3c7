"""A request to continue a prompt: its options, and what has been generated so far."""

import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.generation.constraint import Constraint
from kimi_k3.offload.generation.logits import Draw, Logits, Row, draw, logprob_of
from kimi_k3.offload.generation.logprobs import Scored, Scorer
from kimi_k3.offload.generation.prefix_cache import Layout, Prefix
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.recorders import Recorder
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.text.reply import Delta, Reader


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise K3Error(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise K3Error(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0 <= self.seed < 2**32:
            raise K3Error(f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")

    def expect(self, row: Row, position: int) -> None:
        """Before any token is chosen from the row's table, so that all of them can be drawn at once."""
        if self.temperature:
            row.table.draws[row.number] = self._draw(position)

    def choose(self, logits: Logits, position: int, settings: Settings) -> int:
        return draw(logits, self._draw(position), settings) if self.temperature else int(logits.argmax())

    def _draw(self, position: int) -> Draw:
        return Draw(self.seed, position, min(1e30, float(self.temperature)), float(self.top_p))


@dataclass(frozen=True)
class TeacherForcing(Sampling):
    """Gives the tokens of a known text in place of drawing any, and keeps the logits that it was shown."""

    text: tuple[int, ...] = ()  # the prompt's tokens too. Past its end, token 0 is given
    logits: dict[int, NDArray[np.float32]] = field(default_factory=dict, repr=False)  # by the position predicted

    def choose(self, logits: Logits, position: int, settings: Settings) -> int:
        self.logits[position] = np.array(logits)
        return self.text[position] if position < len(self.text) else 0


@dataclass(eq=False)
class Opening:
    """The first tokens of several prompts."""

    length: int
    prefix: Prefix | None = None  # once it has been computed
    followers: dict["Request", None] = field(default_factory=dict)  # that have yet to go on from it


@dataclass(eq=False)
class Request:
    prompt: Prompt
    spec: RunSpec
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    reader: Reader = field(default_factory=Reader)
    reuse: bool = False  # whether it resumes from the prefix cache, and adds to it
    logprobs: int | None = None  # score each new token, and list so many of the best
    recorder: Recorder | None = None
    constraint: Constraint | None = None
    headroom: int = 256  # positions that MLA's cache grows ahead by; most replies end long before `max_tokens`
    on_delta: Callable[[Delta], object] = lambda delta: None  # after each token, and once more at the end
    opens: Opening | None = None  # that it computes for others

    opening: Opening | None = None  # that it is to go on from
    cancelled: threading.Event = field(default_factory=threading.Event)  # any thread may set it
    layout: Layout | None = None  # fixed when it first runs
    token_ids: list[int] = field(default_factory=list)
    token_logprobs: list[float] = field(default_factory=list)  # of those that it has chosen
    scores: list[Scored] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str = ""  # "stop", "tool_calls", "length", "cancelled" or "error"
    error: Exception | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt.ids.tolist() + self.token_ids

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.token_ids)

    @property
    def most_positions(self) -> int:
        """The most positions that it will fill. The last token is only predicted, so it fills none."""
        return len(self.prompt.ids) + max(0, self.max_tokens - 1)

    @property
    def needs_head(self) -> bool:
        """If not, its passes end after the last layer. The prefix cache keeps a prompt's last logits."""
        return bool(self.max_tokens or self.reuse or self.opens or (self.recorder and self.recorder.wants_all_logits))

    @property
    def reason_to_end(self) -> str | None:
        """After its latest token."""
        if self.reader.stopped or not self.stop_ids.isdisjoint(self.token_ids[-1:]):
            return "stop"
        return "length" if len(self.token_ids) == self.max_tokens else None

    def follow(self, opening: Opening | None) -> None:
        """In the place of the one that it followed."""
        if self.opening:
            del self.opening.followers[self]
        if opening:
            opening.followers[self] = None
        self.opening = opening

    def choose(self, logits: Logits, settings: Settings) -> str | None:
        """Take the next token. Returns the reason to finish, if there is one."""
        if not self.max_tokens:
            return "length"
        token = self.sampling.choose(self._restrict(logits), self.length, settings)
        self.token_logprobs.append(logprob_of(logits, token, settings))
        if self.logprobs is not None:
            (scorer := Scorer(np.array([token], np.int32), self.logprobs)).add(0, np.asarray(logits)[None])
            self.scores += scorer.results()
        return self.push(token)

    def push(self, token: int) -> str | None:
        """Add a token. Those that are pushed before it runs are decoded again, many in a pass, with the same bits."""
        self.token_ids.append(token)
        if self.constraint:
            self.constraint.push(token)
        self.on_delta(self.reader.push(token))
        return self.reason_to_end

    def expected(self, most: int, vocabulary: int) -> list[int]:
        """Draft tokens that the format calls for."""
        tokens = (self.constraint and self.constraint.forced(most, vocabulary)) or self.reader.expected()
        return list(itertools.takewhile(lambda token: token not in self.stop_ids, tokens[:most]))

    def _restrict(self, logits: Logits) -> Logits:
        if not self.constraint and (token := self.reader.required()) is None:
            return logits
        count = len(values := np.asarray(logits))
        allowed = self.constraint.allowed(count) if self.constraint else np.arange(count) == token
        return np.where(allowed, values, np.float32(-np.inf))

    def end(self, reason: str, error: Exception | None = None) -> None:
        self.follow(None)
        last = self.reader.finish()
        reason = "stop" if reason == "length" and self.reader.stopped else reason
        self.finish_reason, self.error = "tool_calls" if reason == "stop" and self.reader.calls else reason, error
        self.on_delta(last)
