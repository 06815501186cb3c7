"""K3's chat format for the harness, which passes a prompt as one text.

The format's segments are each encoded by themselves, and only some may hold control tokens. So the text marks both with
two of Unicode's noncharacters, and what a task wrote stays ordinary text.
"""

from typing import Any

from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.generation.conversation import encoded_prompt
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.text import chat
from kimi_k3.text.tokenizer import Tokenizer

END, SPECIAL = "\ufdd0", "\ufdd1"


def render(messages: list[dict[str, Any]], add_generation_prompt: bool, effort: str | None = None) -> str:
    """Thinking is on if it has an `effort`. Without the prompt, the last message is left open."""
    is_open = not add_generation_prompt and messages[-1]["role"] == "assistant"
    messages = [*messages[:-1], messages[-1] | {"partial": is_open}]
    segments = chat.render(
        messages, thinking=bool(effort), thinking_effort=effort, add_generation_prompt=add_generation_prompt
    )
    plain = str.maketrans(END + SPECIAL, "\ufffd\ufffd")
    return "".join(
        SPECIAL * special + text.translate(plain) + END * (special or not is_open or place < len(segments))
        for place, (text, special) in enumerate(segments, 1)
    )


def is_chat(text: str) -> bool:
    """Whether `render` wrote it. Only the text can tell: the harness may take it from its cache of requests."""
    return SPECIAL + chat.OPEN + END in text


def readable(text: str) -> str:
    """Without the marks."""
    return text.replace(END, "").replace(SPECIAL, "") if is_chat(text) else text


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return chat.encode(tokenizer, _segments(text))


def with_landmarks(model: Checkpoint, text: str) -> Prompt:
    """The prompt that `Model.chat` makes of the same conversation. It is cut at the same places, so it has its bits."""
    return encoded_prompt(model, [segment for segment in _segments(text) if segment.text])


def _segments(text: str) -> list[chat.Segment]:
    return [chat.Segment(part.removeprefix(SPECIAL), part[:1] == SPECIAL) for part in text.split(END)]
