"""A conversation's turn as data sets have it: OpenAI's `role` and `content`, or ShareGPT's `from` and `value`."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from kimi_k3.experiments.corpus.options import key_of
from kimi_k3.experiments.corpus.strict import Flag, Keyed, OrJSON, from_json

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("observation", "function", "ipython", "function_response"), "tool"),
}
CONTENTS = ("content", "value", "text", "parts")
THOUGHTS = {  # how other models open and close their reasoning
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "◁think▷": "◁/think▷",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
}
SOLUTION = re.compile(r"<\|begin_of_solution\|>\s*(.*?)\s*<\|end_of_solution\|>\s*", re.DOTALL)
CALL_MARKERS = (
    *("<tool_call>", "<tool_calls>", "<TOOLCALL>", "[TOOL_CALLS]", "<|tool_calls_section_begin|>", "<|python_tag|>"),
    *("<function_call>", "<functioncall>", "<function=", "<tool_response>"),
)
# At the start of a line or before its JSON. Anywhere else, a text only speaks of the marker.
SPELLED_CALL = re.compile("^[ \t]*({0})|({0})\\s*[{{[]".format("|".join(map(re.escape, CALL_MARKERS))), re.MULTILINE)

Tools = Annotated[list[Annotated[dict[str, JsonValue], OrJSON]], OrJSON]


class Part(Keyed):
    HARMLESS = frozenset({"index", "cache_control", "annotations", "detail"})
    MAY_BE_BLANK = frozenset({"text"})
    NEVER_IGNORED = frozenset({"text", "type", "image", "url", "path"})

    type: Literal["text", "input_text", "output_text", "image", "image_url"] = "text"
    text: str | None = None
    image: Any = Field(default=None, validation_alias=AliasChoices("image", "image_url", "url", "path"))

    @property
    def is_image(self) -> bool:
        return self.type.startswith("image")

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if self.text if self.is_image else self.text is None or self.image is not None:
            raise ValueError("must be a `text`, or an image with the `type` image")
        return self


def _as_given(value: Any, check: Callable[[Any], Any]) -> Any:
    check(value)
    return value  # and not its copy, which would lose the mark of a table


class Function(Keyed):
    name: str
    arguments: Annotated[JsonValue, WrapValidator(_as_given)] = Field(
        default=None, validation_alias=AliasChoices("arguments", "parameters", "args")
    )


class Call(Keyed):
    HARMLESS = frozenset({"type", "index"})

    id: str | None = None
    function: Function

    @classmethod
    def reshape(cls, keys: dict[str, Any]) -> dict[str, Any]:
        return keys if "function" in keys else {"id": keys.pop("id", None), "function": keys}


def _role(name: str) -> str:
    if key_of(name) not in ROLES:
        raise ValueError(f"is unknown: {name!r:.40} is not a role. They are {', '.join(ROLES)}")
    return ROLES[key_of(name)]


def _parts(content: Any) -> Any:
    parts = [content] if isinstance(content, str) else content
    return [{"text": part} if isinstance(part, str) else part for part in parts] if isinstance(parts, list) else parts


def _listed(calls: Any) -> Any:
    return calls if isinstance(calls := from_json(calls), list) else [calls]


class Turn(Keyed):
    HARMLESS = frozenset(
        {"uuid", "index", "turn_identifier", "timestamp", "created", "created_at", "model", "language", "lang"}
        | {"finish_reason", "logprobs", "usage", "num_tokens", "annotations", "cache_control"}
        | {"country", "state", "hashed_ip", "header", "redacted", "toxic"}  # WildChat's
    )
    MAY_BE_BLANK = frozenset(CONTENTS)

    role: Annotated[str, AfterValidator(_role)] = Field(validation_alias=AliasChoices("role", "from"))
    content: Annotated[list[Part] | None, BeforeValidator(_parts)] = Field(
        default=None, validation_alias=AliasChoices(*CONTENTS)
    )
    name: str | None = None
    reasoning: str = Field(default="", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking"))
    calls: Annotated[list[Call], BeforeValidator(_listed)] = Field(
        default_factory=list, validation_alias=AliasChoices("tool_calls", "function_call")
    )
    tools: Tools = Field(default_factory=list)
    tool_call_id: str | None = None
    id: str | int | None = None
    tool: str | None = None
    scored: Flag = Field(default=True, validation_alias=AliasChoices("weight", "loss"))

    @classmethod
    def reshape(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """ShareGPT gives a call as a turn's value. Some servers give the reasoning under two names."""
        if key_of(keys.get("role", keys.get("from"))) == "function_call":
            keys = {"tool_calls" if key in CONTENTS else key: value for key, value in keys.items()}
        if "reasoning" in keys and keys["reasoning"] == keys.get("reasoning_content"):
            del keys["reasoning"]
        return keys

    @model_validator(mode="after")
    def _fits_its_role(self, info: ValidationInfo) -> Self:
        ignored = info.context or frozenset()
        if self.content is None and not (self.calls or self.reasoning or self.tools):
            raise ValueError("has no `content`")
        if self.role != "assistant" and (self.calls or self.reasoning):
            raise ValueError("has reasoning or tool calls, and is not the assistant's")
        if self.tools and self.role not in ("system", "developer"):
            raise ValueError("has `tools`, and is not a system turn")
        if self.tools and any(part.text for part in self.content or ()):
            raise ValueError("has `tools` and a text, and K3's format drops that text. Put the tools in a column")
        if self.role == "assistant" and self.content and self.content[0].text:
            self._take_thought(self.content[0], ignored)
        if self.role in ("assistant", "user"):
            for part in self.content or ():
                _require_no_spelled_call(part.text or "", self.role, ignored)
        return self

    def _take_thought(self, first: Part, ignored: frozenset[str]) -> None:
        """Move reasoning that opens the answer between tags to where K3's format has it."""
        text = (first.text or "").lstrip()
        for opening, closing in THOUGHTS.items():
            # Templates that write the opening tag themselves leave it out of the answer.
            is_thought = text.startswith(opening) or (f"{closing}\n" in text and opening not in text)
            if not is_thought or key_of(opening) in ignored:
                continue
            thought, is_closed, answer = text.removeprefix(opening).partition(closing)
            cure = f"Mend the row, or give --ignore '{opening}' to score it as the answer's text"
            if not is_closed:
                raise ValueError(f"opens a thought with {opening}, and never closes it. {cure}")
            if thought.strip() and self.reasoning.strip() not in ("", thought.strip()):
                raise ValueError(f"has one thought after {opening}, and another as its reasoning. {cure}")
            self.reasoning = self.reasoning or thought.strip()
            solution = SOLUTION.fullmatch(answer.lstrip())
            first.text = solution[1] if solution else answer.lstrip()
            return


def _require_no_spelled_call(text: str, role: str, ignored: frozenset[str]) -> None:
    """K3 has its own format for calls, and would be scored on another model's. A user may explain that format."""
    if "<" not in text and "[" not in text:  # as in most turns, and far quicker to see
        return
    found = SPELLED_CALL.search(text) if role == "assistant" else SPELLED_CALL.match(text)
    if found and key_of(marker := found[1] or found[2]) not in ignored:
        raise ValueError(
            f"spells a tool's call or result with {marker}, which is another model's format. Give calls as "
            f"`tool_calls` and results as turns of the role `tool`, or give --ignore '{marker}' to take it as text"
        )
