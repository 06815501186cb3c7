"""A count of the requests that `max_length` cuts, so that a score on cut prompts never passes for a whole one."""

from collections.abc import Sequence
from dataclasses import dataclass

SHORTEN = "Or give max_length, which cuts the longest prompts."  # a cure, where memory is short


@dataclass
class Cuts:
    max_length: int
    requests: int = 0
    cut_requests: int = 0
    most_tokens_lost: int = 0

    def add(self, tokens_lost: Sequence[int]) -> None:
        """For each request, the tokens of its context that the model does not see."""
        self.requests += len(tokens_lost)
        self.cut_requests += sum(count > 0 for count in tokens_lost)
        self.most_tokens_lost = max([self.most_tokens_lost, *tokens_lost])

    def __str__(self) -> str:
        return (
            f"A max_length of {self.max_length:,} cuts {self.cut_requests:,} of {self.requests:,} requests, "
            f"which lose up to {self.most_tokens_lost:,} tokens from their beginning."
        )
