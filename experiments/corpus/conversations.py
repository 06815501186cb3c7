"""Conversations as data sets have them (`messages`, ShareGPT, Alpaca), in K3's chat format."""

import itertools
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.generation.conversation import Conversation, check
from kimi_k3.offload.generation.prompts import Prompt, require_tokenizer
from kimi_k3.text import chat

FORM = ("tools", "thinking", "thinking_effort", "tool_choice", "response_format")  # columns that `chat.render` takes
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}

Messages = list[dict[str, Any]]


def from_turns(turns: list[Any]) -> Messages:
    """From OpenAI's `role` and `content`, or ShareGPT's `from` and `value`. A table gives absent fields as nulls."""
    if not all(isinstance(turn, dict) for turn in turns):
        raise K3Error("A conversation is a list of objects with `role` and `content`, or `from` and `value`.")
    return [_message({str(key).lower(): value for key, value in _without_nulls(turn).items()}) for turn in turns]


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role, content = str(turn.get("role", turn.get("from"))).strip().lower(), turn.get("content", turn.get("value"))
    if role not in ROLES:
        raise K3Error(f"{role!r:.40} is not a role. They are {', '.join(ROLES)}.")
    message = {"reasoning_content": turn.get("thinking")} | turn | {"role": ROLES[role], "content": content}
    if role != "function_call":
        return message
    try:
        calls = json.loads(str(content))
    except (ValueError, RecursionError) as error:
        raise K3Error("A `function_call` must be JSON, with a `name` and `arguments`.") from error
    return message | {"content": "", "tool_calls": calls if isinstance(calls, list) else [calls]}


def from_alpaca(fields: dict[str, Any]) -> Messages:
    parts = [fields["instruction"], *(fields.get(name) or "" for name in ("input", "context"))]
    answer = fields.get("output", fields.get("response"))
    if not all(isinstance(text, str) for text in (*parts, answer)):
        raise K3Error("`instruction` needs an `output`, and they and any `input` must be strings.")
    question = "\n\n".join(part for part in parts if part.strip())
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def with_form(messages: Messages, fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `chat.render`."""
    if isinstance(system := fields.get("system"), str) and system.strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    form = {name: fields[name] for name in FORM if name in fields}
    if not isinstance(form.get("thinking", True), bool):  # a column of that name may hold the reasoning itself
        del form["thinking"]
    return {"messages": messages, "add_generation_prompt": False, **form}


def encode(model: Checkpoint, arguments: dict[str, Any]) -> tuple[Prompt, NDArray[np.bool_]]:
    """The tokens, and which are the assistant's: what it would generate, up to and with its end of message."""
    prompt, tokenizer = check(Conversation, arguments).prompt(model), require_tokenizer(model)
    ids, written = prompt.ids, np.zeros(len(prompt.ids), bool)
    opening = chat.encode(tokenizer, chat.open_tag("message", role="assistant")[:-1])
    ends = np.flatnonzero(ids == tokenizer.control[chat.END_OF_MESSAGE]) + 1
    weights = (message.get("weight", 1) for message in arguments["messages"] if message["role"] == "assistant")
    for start, stop in itertools.pairwise([0, *ends]):
        if ids[start:stop][: len(opening)].tolist() == opening and next(weights):
            separators = np.flatnonzero(ids[start:stop] == tokenizer.control[chat.SEP])
            written[start + separators[1] + 1 : stop] = True  # a prompt ends with the first channel's tag
    return prompt, written


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if not isinstance(value, dict):
        return value
    return {key: own if key == "arguments" else _without_nulls(own) for key, own in value.items() if own is not None}
