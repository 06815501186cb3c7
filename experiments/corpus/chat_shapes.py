"""The shapes of a row that is a conversation: a list of turns, a prompt and its answer, or Alpaca's."""

import itertools
import re
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, JsonValue, model_validator

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.conversations import make_chat
from kimi_k3.experiments.corpus.shapes import Content, Shape, Text
from kimi_k3.experiments.corpus.strict import Flag, Keyed, OrJSON, from_json, plain
from kimi_k3.experiments.corpus.turns import Part, Tools, Turn
from kimi_k3.offload.generation.conversation import NEAREST_EFFORTS

YES_OR_NO = re.compile(r"\s*(true|false|yes|no|on|off|[01](\.0)?)\s*", re.IGNORECASE)


Turns = Annotated[list[Turn], OrJSON, Field(description="a list of turns, each with a `role` and a `content`")]


class TemplateArguments(Keyed):
    """TRL's `chat_template_kwargs`."""

    thinking: Flag | None = Field(default=None, validation_alias=AliasChoices("thinking", "enable_thinking"))
    thinking_effort: str | None = Field(
        default=None, validation_alias=AliasChoices("thinking_effort", "reasoning_effort")
    )
    tools: Tools | None = None
    tool_choice: JsonValue = None
    response_format: dict[str, JsonValue] | None = None


NO_ARGUMENTS = TemplateArguments()


def _thinking(value: Any) -> Any:
    """A column of that name says whether thinking is on, or holds the reasoning itself."""
    if isinstance(value, str) and (found := YES_OR_NO.fullmatch(value)):
        return found[1].lower() in ("true", "yes", "on", "1", "1.0")
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else value


def _choice(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _history(value: Any) -> Any:
    """Pairs of a question and its answer, or turns."""
    if not isinstance(entries := from_json(value), list):
        return entries
    turns = []
    for entry in map(plain, entries):
        if isinstance(entry, list) and len(entry) == 2:
            turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
        else:
            turns.append(entry)
    return turns


class ChatShape(Shape):
    """What any conversation may have beside its turns."""

    system: Text = ""
    history: Annotated[list[Turn], BeforeValidator(_history)] = Field(
        default_factory=list, description="a list of pairs of texts"
    )
    tools: Annotated[Tools | None, Field(description="a list of objects")] = None
    functions: Annotated[Tools | None, Field(description="a list of objects")] = None
    thinking: Annotated[Any, BeforeValidator(_thinking)] = None
    enable_thinking: Annotated[Flag | None, Field(description="true or false")] = None
    thinking_effort: Annotated[str | None, Field(description="a string")] = None
    reasoning_effort: Annotated[str | None, Field(description="a string")] = None
    tool_choice: Annotated[JsonValue, BeforeValidator(_choice)] = None
    response_format: Annotated[dict[str, JsonValue] | None, OrJSON, Field(description="an object")] = None
    chat_template_kwargs: TemplateArguments = Field(default_factory=lambda: NO_ARGUMENTS, description="an object")

    @model_validator(mode="after")
    def _thinking_is_understood(self) -> Self:
        if not isinstance(self.thinking, bool | str | None):
            raise ValueError("`thinking` must be true or false, or the text of the reasoning")
        return self

    def turns(self) -> list[Turn]:
        raise NotImplementedError

    def earlier_turns(self) -> list[Turn]:
        return self.history

    def contents(self) -> list[Content]:
        if not (turns := self.turns()):
            return []
        opening = list(itertools.takewhile(lambda turn: turn.role in ("system", "developer"), turns))
        turns = [*opening, *self.earlier_turns(), *turns[len(opening) :]]
        if self.system.strip():
            if not opening:
                turns.insert(0, _said("system", self.system))
            elif self.system.strip() not in "".join(part.text or "" for part in opening[0].content or ()):
                raise K3Error("`system` and the system turn differ. Give --ignore system to take the turn.")
        if isinstance(self.thinking, str) and not any(turn.reasoning for turn in turns):
            if turns[-1].role != "assistant":
                raise K3Error("`thinking` holds reasoning, and the last turn is not the assistant's.")
            turns[-1].reasoning = self.thinking
        return [Content(make_chat(turns, self._form(turns)))]

    def _form(self, turns: list[Turn]) -> dict[str, Any]:
        """The other arguments of `chat.render`. Thinking is on if the row says so or has reasoning."""
        arguments = self.chat_template_kwargs
        declared = self.functions and [{"type": "function", "function": function} for function in self.functions]
        said_to_think = self.thinking if isinstance(self.thinking, bool) else None
        candidates: dict[str, list[Any]] = {
            "tools": [self.tools, declared, arguments.tools],
            "thinking": [said_to_think, self.enable_thinking, arguments.thinking],
            "thinking_effort": [self.thinking_effort, self.reasoning_effort, arguments.thinking_effort],
            "tool_choice": [self.tool_choice, arguments.tool_choice],
            "response_format": [self.response_format, arguments.response_format],
        }
        form: dict[str, Any] = {}
        for name, values in candidates.items():
            for value in values:
                if value not in (None, []) and form.setdefault(name, value) != value:
                    raise K3Error(f"the row gives `{name}` twice, with two values. Leave one out with --ignore.")
        if effort := form.get("thinking_effort", "").strip().lower():
            form["thinking_effort"] = NEAREST_EFFORTS.get(effort, effort)
        has_reasoning = any(turn.reasoning.strip() for turn in turns)
        return {"thinking": has_reasoning or effort not in ("", "none")} | form


class ChatRow(ChatShape):
    content: Turns

    def turns(self) -> list[Turn]:
        return list(self.content)


def _turns_of(role: str) -> BeforeValidator:
    """A text is one turn of that role, and an object is one turn."""

    def listed(value: Any) -> Any:
        if isinstance(value, str):
            return [{"role": role, "content": value}]
        return [value] if isinstance(value, dict) else value

    return BeforeValidator(listed)


Question = Annotated[list[Turn], _turns_of("user"), Field(description="a text or a list of turns")]
Answer = Annotated[list[Turn], _turns_of("assistant"), Field(description="a text or a list of turns")]


class CompletedChat(ChatShape):
    """Only the answer is scored. It may repeat the end of the prompt, or be the whole conversation."""

    prompt: Question
    content: Answer

    def earlier_turns(self) -> list[Turn]:
        return list(map(_unscored, super().earlier_turns()))

    def turns(self) -> list[Turn]:
        asked = list(map(_gist, self.prompt))
        answered = list(map(_gist, self.content))
        repeated = next((n for n in range(len(asked), 0, -1) if asked[-n:] == answered[:n]), 0)
        has_question = bool(answered) and answered[0][0] in ("system", "developer", "user")
        if not repeated and has_question and asked[-1][0] == "user":
            if not set(asked) <= set(answered):
                raise K3Error(
                    "the answer has a question of its own, which is not the prompt. --ignore the prompt's column."
                )
            return list(self.content)
        return [*map(_unscored, self.prompt), *self.content[repeated:]]


class AlpacaRow(ChatShape):
    instruction: Text = ""
    input: Text = ""
    context: Text = ""
    content: Answer

    def turns(self) -> list[Turn]:
        question = "\n\n".join(part for part in (self.instruction, self.input, self.context) if part.strip())
        return [_said("user", question), *self.content]


def _gist(turn: Turn) -> tuple[str, str]:
    return turn.role, "".join(part.text or "" for part in turn.content or ()).strip()


def _said(role: str, text: str) -> Turn:
    return Turn.model_construct(role=role, content=[Part(text=text)])


def _unscored(turn: Turn) -> Turn:
    return turn.model_copy(update={"scored": False})
