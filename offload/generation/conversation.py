"""A conversation in OpenAI's shape: checking it, and making its prompt."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kimi_k3.errors import FieldError, K3Error
from kimi_k3.images import Image
from kimi_k3.offload.checkpoint.folder import MAX_FILE_BYTES, Checkpoint
from kimi_k3.offload.generation.constraint import Constraint
from kimi_k3.offload.generation.promises import find_rules, read_choice
from kimi_k3.offload.generation.prompts import Prompt, make_prompt, open_image, require_tokenizer, take
from kimi_k3.text import chat
from kimi_k3.text.reply import ChatReader
from kimi_k3.text.tokenizer import Tokenizer

DEFAULT_EFFORT = "max"
# OpenAI's efforts, and the nearest that K3 has.
NEAREST_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}

Shape = TypeVar("Shape", bound=BaseModel)


def check(shape: type[Shape], value: Any) -> Shape:
    """Validate a value, or the bytes of its JSON, and name the first field that is wrong."""
    try:
        if isinstance(value, bytes):
            value = pydantic_core.from_json(value.decode("utf-8-sig"), allow_inf_nan=False)
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        plainer = {"extra_forbidden": "This field is not supported", "model_type": "An object is needed"}
        problem = first["msg"].removeprefix("Value error, ").replace(" after validation", "")
        raise FieldError(".".join(map(str, first["loc"]))[:200], f"{plainer.get(first['type'], problem)}.") from error
    except ValueError as error:
        raise K3Error(f"Not valid JSON in UTF-8: {error!s:.200}.") from error


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else [] if content is None else content


class Part(BaseModel):
    type: Literal["text", "image", "image_url"]
    text: str = ""
    image: Any = None
    image_url: Any = None

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.type == "text" and "text" not in self.model_fields_set:
            raise ValueError("A text part needs its text")
        return self

    @property
    def source(self) -> Any:
        return self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url or self.image


class Function(BaseModel):
    name: str
    arguments: Any = None


class Call(BaseModel):
    id: str | None = None
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, call: Any) -> Any:
        return {**call, "function": call} if isinstance(call, dict) and not call.get("function") else call


class Message(BaseModel):
    """Fields that the chat format does not use are ignored, since clients send back all that they were given."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    id: str | None = None
    tool: str | None = None
    partial: bool | None = None


class Conversation(BaseModel):
    """The arguments of `chat.render`, and `parallel_tool_calls`."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    thinking: bool = True
    thinking_effort: str | None = DEFAULT_EFFORT
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    image_prompts: list[str] | None = None

    @property
    def all_tools(self) -> list[dict[str, Any]]:
        return [*(self.tools or []), *(tool for message in self.messages for tool in message.tools or [])]

    @property
    def begun(self) -> list[str]:
        """The texts of the answer that a partial message has begun. If there are any, its thinking is over."""
        last = self.messages[-1]
        return [part.text for part in last.content if part.text] if last.partial else []

    def image_parts(self) -> list[Part]:
        return [part for message in self.messages for part in message.content if part.type != "text"]

    def segments(self, images: Sequence[Image] = (), most_tokens: float = math.inf) -> list[chat.Segment]:
        """Render it. If `images` has one for each image part, a placeholder that a user typed stays ordinary text."""
        shown = {id(part): image.size for part, image in zip(self.image_parts(), images, strict=False)}

        def plain(message: Message) -> Mapping[str, Any]:
            content = [chat.image_segment(*shown[id(p)]) if id(p) in shown else dict(p) for p in message.content]
            role = "system" if message.role == "developer" else message.role
            return message.model_dump(exclude={"content"}) | {"role": role, "content": content}

        form: dict[str, Any] = {name: value for name, value in self if name not in ("messages", "parallel_tool_calls")}
        return chat.render(list(map(plain, self.messages)), **form, most_tokens=most_tokens)

    def prompt(
        self, model: Checkpoint, opener: Callable[[Any, str], Image] = open_image, most_tokens: float = math.inf
    ) -> Prompt:
        _tokenizer(model)  # without which no image is worth opening
        parts = self.image_parts()
        images = [opener(part.source, f"Image {n}") for n, part in enumerate(parts, 1) if model.vision]
        return encoded_prompt(model, self.segments(images, most_tokens), images, most_tokens)

    def reader(self, model: Checkpoint, stop: str | Sequence[str]) -> ChatReader:
        may_call = bool(self.all_tools) and read_choice(self.tool_choice)[0] != "none"
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) for text in stops):
            raise FieldError("stop", "It is a text, or a list of texts.")
        return ChatReader(_tokenizer(model), self.thinking and not self.begun, may_call, chat_stop_ids(model), stops)

    def constraint(self, model: Checkpoint) -> Constraint | None:
        if not (rules := find_rules(self.all_tools, self.tool_choice, self.parallel_tool_calls, self.response_format)):
            return None
        begun = chat.encode(_tokenizer(model), map(chat.Segment, self.begun))
        return Constraint(_tokenizer(model), rules, self.thinking and not begun, begun)


def encoded_prompt(
    model: Checkpoint, segments: list[chat.Segment], images: Sequence[Image] = (), most_tokens: float = math.inf
) -> Prompt:
    tokenizer = _tokenizer(model)
    ids: list[int] = []
    ends = [0]
    encoded: dict[chat.Segment, list[int]] = {}  # most segments are tags, and recur
    for segment in segments:
        if segment not in encoded:
            encoded[segment] = take(tokenizer.tokens(*segment), most_tokens, besides=len(ids))
        ids += encoded[segment]
        ends.append(len(ids))
    prompt = make_prompt(model, ids, images, most_tokens)
    landmarks = [ends[count] for count in chat.landmarks(segments)]
    for placed in prompt.images:
        landmarks = [at + (placed.stop - placed.start - 1) * (at > placed.start) for at in landmarks]
    return replace(prompt, landmarks=tuple(landmarks))


def conversation_ids(tokenizer: Tokenizer, path: Path) -> list[int]:
    """The token ids of a JSON file that holds the arguments of `chat.render`. An image is one placeholder."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise K3Error(f"It is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        conversation = check(Conversation, path.read_bytes())
        parts = conversation.image_parts() if conversation.image_prompts is None else []
        segments = conversation.segments([open_image(part.source, f"Image {n}") for n, part in enumerate(parts, 1)])
    except (OSError, K3Error) as error:
        raise K3Error(f"{path}: {getattr(error, 'strerror', error)}") from error
    return chat.encode(chat.require_markers(tokenizer), segments)


def chat_stop_ids(model: Checkpoint) -> frozenset[int]:
    return model.stop_ids | {_tokenizer(model).control[chat.END_OF_MESSAGE]}


def _tokenizer(model: Checkpoint) -> Tokenizer:
    return chat.require_markers(require_tokenizer(model))
