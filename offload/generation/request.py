"""One continuation: what is asked for, and what has come of it so far."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.generation.logprobs import Scored, Scorer
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.machine.devices import with_float64
from kimi_k3.offload.runner.spec import Variant
from kimi_k3.router import Policy
from kimi_k3.sampling import sample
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

    def choose(self, logits: NDArray[np.float32], position: int, device: Any) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        with jax.default_device(with_float64(device)):
            return int(
                _draw(logits, np.uint32(self.seed), position, min(1e30, float(self.temperature)), float(self.top_p))
            )


@jax.jit
def _draw(logits: jax.Array, seed: jax.Array, position: int, temperature: float, top_p: float) -> jax.Array:
    """The key depends on the seed and the position alone, and so on neither the batch nor a draft."""
    return sample(logits, jax.random.fold_in(jax.random.key(seed), position), temperature, top_p)


@dataclass(eq=False)
class Request:
    prompt: Prompt
    variant: Variant
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    reader: Reader = field(default_factory=Reader)
    reuse: bool = False  # whether it resumes from kept state, and leaves its own
    logprobs: int | None = None  # score each token, and list so many of the best
    echo: bool = False  # score the prompt too
    traced: bool = False
    policy: Policy | None = None  # in the place of the variant's top-k
    on_delta: Callable[[Delta], object] = lambda delta: None  # after each token, and once more at the end

    cancelled: threading.Event = field(default_factory=threading.Event)  # any thread may set it
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    prompt_scores: list[Scored] = field(default_factory=list)  # from the second token on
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
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None and not self.token_ids

    def choose(self, logits: NDArray[np.float32], device: Any) -> str | None:
        """Take the next token. Returns the reason to finish, if there is one."""
        if not self.max_tokens:
            return "length"
        self.token_ids.append(token := self.sampling.choose(logits, self.length, device))
        if self.logprobs is not None:
            (scorer := Scorer(np.array([token], np.int32), self.logprobs)).add(0, logits[None])
            self.scores += scorer.results()
        self.on_delta(self.reader.push(token))
        if token in self.stop_ids or self.reader.stopped:
            return "stop"
        return "length" if len(self.token_ids) == self.max_tokens else None

    def end(self, reason: str, error: Exception | None = None) -> None:
        last = self.reader.finish()
        reason = "stop" if reason == "length" and self.reader.stopped else reason
        self.finish_reason, self.error = "tool_calls" if reason == "stop" and self.reader.calls else reason, error
        self.on_delta(last)
