"""Where a thought ends in a reply's tokens, and whether they keep to the chat format. A damaged model's may not."""

from typing import NamedTuple

from kimi_k3.text import chat
from kimi_k3.text.tokenizer import Tokenizer


class Shape(NamedTuple):
    reasoning_tokens: int  # all of them, if the thought is never closed
    is_malformed: bool


def shape_of_reply(tokenizer: Tokenizer, tokens: list[int], stop_ids: frozenset[int]) -> Shape:
    """For a reply that begins with its thought. One that is cut short, even within a tag, is not malformed."""
    opening, closing, separator = markers = [tokenizer.control[name] for name in (chat.OPEN, chat.CLOSE, chat.SEP)]
    body = tokens[:-1] if stop_ids.intersection(tokens[-1:]) else tokens

    def tag(marker: int, name: str) -> list[int]:
        return [marker, *tokenizer.encode(name), separator]

    def has(wanted: list[int], place: int) -> bool:
        """As far as the reply goes."""
        found = body[place : place + len(wanted)]
        return found == wanted[: len(found)]

    def next_marker(start: int) -> int:
        return next((place for place in range(start, len(body)) if body[place] in markers), len(body))

    end_of_thought = tag(closing, "think")
    thought = next((n for n, token in enumerate(body) if token == closing and has(end_of_thought, n)), len(body))
    between = end_of_thought + tag(opening, "response")
    ending = tag(closing, "response") + tag(closing, "message")
    response_end = next_marker(thought + len(between))
    is_sound = next_marker(0) == thought and has(between, thought) and has(ending, response_end)
    stopped_early = len(body) < len(tokens) and len(body) < thought + len(between)
    return Shape(thought, not is_sound or stopped_early or len(body) > response_end + len(ending))
