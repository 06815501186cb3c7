"""From checked turns to K3's chat format, and to the tokens that are the assistant's."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.arrow import FromTable, without_nulls
from kimi_k3.experiments.corpus.turns import Part, Turn
from kimi_k3.images import Image
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.generation.conversation import Conversation, check
from kimi_k3.offload.generation.prompts import Prompt, require_tokenizer
from kimi_k3.text import chat

IMAGE_PLACE = re.compile(f"<image>\n?|{re.escape(chat.IMAGE_PLACEHOLDER)}")  # the first is LLaVA's


class Chat(NamedTuple):
    turns: list[Turn]
    form: dict[str, Any]  # the other arguments of `chat.render`

    @property
    def parts(self) -> list[Part]:
        return [part for turn in self.turns for part in turn.content or ()]

    @property
    def characters(self) -> int:
        return sum(len(part.text or "") for part in self.parts) + sum(len(turn.reasoning) for turn in self.turns)


def make_chat(turns: list[Turn], form: dict[str, Any]) -> Chat:
    """A row that was saved from a table as JSON has other rows' keys, as nulls. Its tools show that."""
    tools = [*form.get("tools", ()), *(tool for turn in turns for tool in turn.tools)]
    is_padded = any(map(_has_null_property, tools))
    functions = [tool.get("function", tool) for tool in tools]
    for called in (call.function for turn in turns for call in turn.calls):
        declared = next((f for f in functions if isinstance(f, dict) and f.get("name") == called.name), {})
        arguments = without_nulls(called.arguments) if is_padded else called.arguments
        called.arguments = _in_declared_order(arguments, declared.get("parameters"))
    return Chat(turns, without_nulls(form) if is_padded else form)


def _in_declared_order(value: Any, schema: Any) -> Any:
    """A table has lost the order of a call's arguments. The list of those that its tool requires has kept one."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_in_declared_order(item, schema.get("items")) for item in value]
    required, properties = schema.get("required", []), schema.get("properties", {})
    if not (isinstance(value, FromTable) and isinstance(required, list) and isinstance(properties, dict)):
        return value
    keys = sorted(value, key=lambda key: required.index(key) if key in required else len(required))
    return {key: _in_declared_order(value[key], properties.get(key)) for key in keys}


def _has_null_property(value: Any) -> bool:
    """No schema has one."""
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    return (isinstance(properties, dict) and None in properties.values()) or any(
        map(_has_null_property, value.values())
    )


def place_images(conversation: Chat, given: list[Any]) -> list[Any]:
    """Put a row's images at their places, or else before the first question. Returns every image, in order."""
    if given and not any(part.is_image and part.image is None for part in conversation.parts):
        for turn in conversation.turns:
            turn.content = turn.content and [piece for part in turn.content for piece in _at_places(part)]
    places = [part for part in conversation.parts if part.is_image and part.image is None]
    question = next((turn for turn in conversation.turns if turn.role == "user"), None)
    if given and not places and question:
        places = [Part(type="image") for _ in given]
        question.content = places + (question.content or [])
    if len(places) != len(given):
        raise K3Error(f"its turns have {len(places)} places for images, and the row has {len(given)}.")
    for place, image in zip(places, given, strict=True):
        place.image = image
    return [part.image for part in conversation.parts if part.is_image]


def _at_places(part: Part) -> list[Part]:
    first, *rest = IMAGE_PLACE.split(part.text or "")
    if not rest:
        return [part]
    return [Part(text=first), *(piece for text in rest for piece in (Part(type="image"), Part(text=text)))]


def encode(model: Checkpoint, conversation: Chat, images: Sequence[Image]) -> tuple[Prompt, NDArray[np.bool_]]:
    """The tokens, and which are the assistant's: what it would generate, up to and with its end of message."""
    messages = list(map(_message, conversation.turns))
    arguments = {"messages": messages, "add_generation_prompt": False, **conversation.form}
    opened = iter(images)
    prompt = check(Conversation, arguments).prompt(model, lambda *_: next(opened))
    tokenizer = require_tokenizer(model)
    ids = prompt.ids
    written = np.zeros(len(ids), bool)
    opening = chat.encode(tokenizer, chat.open_tag("message", role="assistant")[:-1])
    ends = np.flatnonzero(ids == tokenizer.control[chat.END_OF_MESSAGE]) + 1
    are_scored = (turn.scored for turn in conversation.turns if turn.role == "assistant")
    for start, stop in itertools.pairwise([0, *ends]):
        if ids[start:stop][: len(opening)].tolist() == opening and next(are_scored):
            separators = np.flatnonzero(ids[start:stop] == tokenizer.control[chat.SEP])
            written[start + separators[1] + 1 : stop] = True  # a prompt ends with the first channel's tag
    return prompt, written


def _message(turn: Turn) -> dict[str, Any]:
    """In OpenAI's shape."""
    parts = turn.content or []
    return {
        "role": turn.role,
        "content": [{"type": "image"} if part.is_image else {"type": "text", "text": part.text} for part in parts],
        "name": turn.name,
        "reasoning_content": turn.reasoning,
        "tool_calls": [call.model_dump() for call in turn.calls],
        "tool_call_id": turn.tool_call_id,
        "id": None if turn.id is None else str(turn.id),
        "tool": turn.tool,
        "tools": turn.tools,
    }
