"""K3's chat format, from messages to token ids.

A prompt is a list of segments, each encoded by itself. Only the markers are special, so nothing that a
user or a tool writes can become a control token. The fixed texts are part of the format, to the byte.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kimi_k3.errors import K3Error, TooLong
from kimi_k3.text.tokenizer import Tokenizer

OPEN, CLOSE, SEP, END_OF_MESSAGE = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"
EFFORTS = ("low", "high", "max")
ELEMENT_TOKENS = 10  # the fewest that the tags of a message, a call or an argument take

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
_JSON_ONLY = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}

Message = Mapping[str, Any]


class Segment(NamedTuple):
    text: str
    special: bool = False


def encode(tokenizer: Tokenizer, segments: Iterable[Segment]) -> list[int]:
    return [token for text, special in segments for token in tokenizer.tokens(text, special)]


def require_markers(tokenizer: Tokenizer) -> Tokenizer:
    if missing := [marker for marker in (OPEN, CLOSE, SEP, END_OF_MESSAGE) if marker not in tokenizer.control]:
        raise K3Error(f"This model's tokenizer lacks {missing[0]}, so it does not use K3's chat format.")
    return tokenizer


def image_segment(width: int, height: int) -> Segment:
    return Segment(f"<|media_begin|>image {width}x{height}<|media_content|><|media_pad|><|media_end|>", special=True)


def landmarks(segments: Sequence[Segment]) -> list[int]:
    """Where later prompts are likely to part from this one: after the opening system messages, and after the history.

    Each is a count of segments. The messages about tool choice and response format are not history.
    """
    ends = [0, *(place + 1 for place, segment in enumerate(segments) if segment == (END_OF_MESSAGE, True))]

    def opens_with(start: int, **attributes: object) -> bool:
        tag = open_tag("message", role="system", **attributes)[:-1]
        return list(segments[start : start + len(tag)]) == tag

    while ends[1:] and any(opens_with(ends[-2], type=kind) for kind in ("tool-choice", "response-format")):
        ends.pop()
    return sorted({next((start for start in ends if not opens_with(start)), ends[-1]), ends[-1]} - {0})


def render(
    messages: Sequence[Message],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    thinking: bool = True,
    thinking_effort: str | None = "max",
    tool_choice: Any = None,
    response_format: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    image_prompts: Sequence[str] | None = None,
    most_tokens: float = math.inf,
) -> list[Segment]:
    """The segments of a conversation in OpenAI's shape. An image is a `Segment`, or the next of `image_prompts`.

    A last message with `partial` is left open, for the model to go on with. A conversation whose tags alone would
    pass `most_tokens` is given up early.
    """
    partial = messages[-1] if messages and messages[-1].get("partial") else None
    if partial and (partial.get("role") != "assistant" or partial.get("tool_calls")):
        raise K3Error("Only an assistant's message without tool calls can be partial.")
    segments = _system("tool-declare", _TOOLS.format(_compact(tools))) if tools else []
    if thinking and thinking_effort is not None:
        if thinking_effort not in EFFORTS:
            raise K3Error(f"The thinking effort must be {', '.join(EFFORTS)} or null, not {thinking_effort!r:.40}.")
        segments += _system("thinking-effort", _EFFORT.format(thinking_effort))
    history = _History(thinking, image_prompts, most_tokens)
    segments += history.render(messages[:-1] if partial else messages)
    if isinstance(tool_choice, str) and tool_choice in _TOOL_CHOICES:
        segments += _system("tool-choice", _TOOL_CHOICES[tool_choice])
    if response_format and (kind := response_format.get("type")) in ("json_object", "json_schema"):
        schema = _SCHEMA.format(_compact(response_schema(response_format))) if kind == "json_schema" else ""
        segments += _system("response-format", _JSON_ONLY.format(kind) + schema)
    if partial or add_generation_prompt:
        segments += history.opening(partial or {})
    return [segment for segment in segments if segment.text]


class _History:
    """Renders messages in order, remembering the latest tool calls and the images that are left."""

    def __init__(self, thinking: bool, image_prompts: Sequence[str] | None, most_tokens: float) -> None:
        self._thinking, self._most_tokens, self._elements = thinking, most_tokens, 0
        self._images = None if image_prompts is None else iter(image_prompts)
        self._calls: Sequence[Message] = []
        self._results = 0

    def render(self, messages: Sequence[Message]) -> Iterator[Segment]:
        for are_results, group in itertools.groupby(messages, lambda message: message.get("role") == "tool"):
            self._count(len(run := list(group)))
            yield from self._tool_results(run) if are_results else itertools.chain(*map(self._one, run))
        if self._images and next(self._images, None) is not None:
            raise K3Error("There are more images than places for them in the messages.")

    def opening(self, begun: Message) -> list[Segment]:
        """The start of the assistant's next message, with whatever of it has been written."""
        start, answer = open_tag("message", role="assistant", **_name(begun)), self._content(begun)
        if self._thinking and not any(segment.text for segment in answer):
            return start + open_tag("think") + self._reasoning(begun)
        return start + _element("think", self._reasoning(begun)) * self._thinking + open_tag("response") + answer

    def _count(self, elements: int) -> None:
        self._elements += elements
        if ELEMENT_TOKENS * self._elements > self._most_tokens:
            raise TooLong(f"The conversation has more tokens than the limit of {self._most_tokens:,}.")

    def _reasoning(self, message: Message) -> list[Segment]:
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        return self._text(reasoning) if reasoning.strip() else []

    def _one(self, message: Message) -> list[Segment]:
        role, name = message.get("role"), _name(message)
        if role == "system" and message.get("tools"):
            return _system("tool-declare", _MORE_TOOLS.format(_compact(message["tools"])))
        if role in ("user", "system"):
            return _message(self._content(message), role=role, **name)
        if role != "assistant":
            raise K3Error(f"A message's role must be system, user, assistant or tool, not {role!r:.40}.")
        self._calls, self._results = message.get("tool_calls") or [], 0
        self._count(len(self._calls))
        body = _element("think", self._reasoning(message)) if self._thinking else []
        body += _element("response", self._content(message))
        if self._calls:
            body += _element("tools", [part for n, call in enumerate(self._calls, 1) for part in self._call(call, n)])
        return _message(body, role=role, **name)

    def _call(self, call: Message, index: int) -> list[Segment]:
        function = _function(call)
        return _element("call", self._arguments(function.get("arguments")), tool=function["name"], index=index)

    def _arguments(self, arguments: Any) -> list[Segment]:
        if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
            return []
        try:
            members = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return _element("json", self._text(arguments), type="object")
        if not isinstance(members, Mapping):
            raise K3Error("A tool call's arguments must be a JSON object.")
        self._count(len(members))
        segments = []
        for key, value in members.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            segments += _element("argument", self._text(text), key=key, type=JSON_TYPES.get(type(value), "null"))
        return segments

    def _tool_results(self, run: list[Message]) -> Iterator[Segment]:
        """Results are put in the order of their calls, but only if every one names a call."""
        places = {call["id"]: place for place, call in reversed(list(enumerate(self._calls))) if call.get("id")}
        matches = [places.get(message.get("tool_call_id") or message.get("id"), -1) for message in run]
        if -1 not in matches:
            ordered = sorted(zip(matches, run, strict=True), key=lambda pair: pair[0])
            run = [{**message, "tool": _function(self._calls[place])["name"]} for place, message in ordered]
        for message in run:
            name = message.get("tool") or message.get("name")
            if not name and self._results >= len(self._calls):
                raise K3Error("A tool result matches no call of the latest assistant message, and names no tool.")
            name = name or _function(self._calls[self._results])["name"]
            self._results += 1
            yield from _message(self._content(message), role="tool", tool=name, index=self._results)

    def _content(self, message: Message) -> list[Segment]:
        content = message.get("content") or ""
        if isinstance(content, str):
            return self._text(content)
        segments = []
        for part in content:
            if isinstance(part, Segment):
                segments.append(part)
            else:
                segments += self._text(part["text"]) if part.get("type", "text") == "text" else [self._image()]
        return segments

    def _text(self, text: str) -> list[Segment]:
        first, *rest = [text] if self._images is None else text.split(IMAGE_PLACEHOLDER)
        return [Segment(first), *(segment for piece in rest for segment in (self._image(), Segment(piece)))]

    def _image(self) -> Segment:
        prompt = next(self._images, None) if self._images else None
        if prompt is None:
            raise K3Error("The messages have a place for an image that was not given.")
        return Segment(prompt, special=True)


def open_tag(tag: str, **attributes: object) -> list[Segment]:
    texts = [tag]
    for key, value in attributes.items():
        texts += [f" {key}", '="', str(value).replace("&", "&amp;").replace('"', "&quot;"), '"']
    return [Segment(OPEN, True), *map(Segment, texts), Segment(SEP, True)]


def close_tag(tag: str) -> list[Segment]:
    return [Segment(CLOSE, True), Segment(tag), Segment(SEP, True)]


def _element(tag: str, body: list[Segment], **attributes: object) -> list[Segment]:
    return [*open_tag(tag, **attributes), *body, *close_tag(tag)]


def _message(body: list[Segment], **attributes: object) -> list[Segment]:
    return [*_element("message", body, **attributes), Segment(END_OF_MESSAGE, True)]


def _system(kind: str, text: str) -> list[Segment]:
    return _message([Segment(text)], role="system", type=kind)


def _name(message: Message) -> dict[str, object]:
    return {"name": message["name"]} if message.get("name") else {}


def _function(call: Message) -> Message:
    return call.get("function") or call


def response_schema(response_format: Mapping[str, Any]) -> Any:
    wrapper = response_format.get("json_schema")
    return wrapper.get("schema", wrapper.get("json_schema", wrapper)) if isinstance(wrapper, Mapping) else wrapper


def _compact(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
