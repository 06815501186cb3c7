"""What `generate` and `chat` return."""

import uuid
from dataclasses import dataclass
from typing import Any

from kimi_k3.offload.paging.traffic import Stats
from kimi_k3.offload.runner.spec import Variant
from kimi_k3.text.reply import Reader, ToolCall


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]  # the new ones, with the stop token if one came
    text: str | None  # None if the checkpoint has no tokenizer
    finish_reason: str  # "stop" or "length"; in a chat, also "tool_calls"
    variant: Variant
    stats: Stats


@dataclass(frozen=True)
class Reply(Generation):
    reasoning: str
    message: dict[str, Any]  # to append to the conversation


def tool_call(call: ToolCall) -> dict[str, Any]:
    """In OpenAI's shape. The format has no ids, so one is made up."""
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def message(reader: Reader) -> dict[str, Any]:
    optional = {"reasoning_content": reader.reasoning, "tool_calls": list(map(tool_call, reader.calls))}
    return {"role": "assistant", "content": reader.text} | {name: value for name, value in optional.items() if value}
