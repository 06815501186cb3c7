"""How much work each path is given."""

from dataclasses import dataclass
from typing import NamedTuple


class Texts(NamedTuple):
    """Sequences of random ids."""

    number: int
    length: int

    @property
    def tokens(self) -> int:
        return self.number * self.length

    def cut_to(self, length: int) -> "Texts":
        """The same tokens in shorter sequences."""
        return Texts(self.tokens // length, length)

    def described(self, noun: str) -> str:
        count = f"a {noun}" if self.number == 1 else f"{self.number:,} {noun}s"
        return f"{count} of {self.length:,} token{'s' * (self.length != 1)}"


@dataclass(frozen=True)
class Sizes:
    token_steps: int  # that one call decodes for a single request
    batch_steps: int  # and for a batch
    batch: int
    wide_batch: int
    prompt_tokens: tuple[int, int, int, int, int]
    short_tokens: int  # of each of many prompts or rows
    single_tokens: int  # the number of prompts that have one token
    logits_tokens: int
    short_logits_tokens: int
    study: Texts
    large_sweep: Texts
    verified: Texts
    attributed: Texts
    questions: Texts
    trace_tokens: int


SIZES = {
    "full": Sizes(
        token_steps=24,
        batch_steps=5,
        batch=32,
        wide_batch=256,
        prompt_tokens=(5, 128, 512, 2048, 4096),
        short_tokens=32,
        single_tokens=256,
        logits_tokens=2048,
        short_logits_tokens=16,
        study=Texts(32, 512),
        large_sweep=Texts(32, 2048),
        verified=Texts(2, 512),
        attributed=Texts(4, 512),
        questions=Texts(64, 64),
        trace_tokens=16_384,
    ),
    "small": Sizes(
        token_steps=6,
        batch_steps=4,
        batch=8,
        wide_batch=16,
        prompt_tokens=(5, 16, 32, 64, 128),
        short_tokens=8,
        single_tokens=8,
        logits_tokens=64,
        short_logits_tokens=8,
        study=Texts(1, 128),
        large_sweep=Texts(2, 128),
        verified=Texts(1, 8),
        attributed=Texts(1, 32),
        questions=Texts(4, 16),
        trace_tokens=512,
    ),
}
