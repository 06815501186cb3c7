"""Which shape a record has, and which of its columns fill that shape."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from kimi_k3.errors import K3Error
from kimi_k3.experiments.corpus.chat_shapes import AlpacaRow, ChatRow, CompletedChat
from kimi_k3.experiments.corpus.options import Options, key_of
from kimi_k3.experiments.corpus.shapes import (
    IGNORED_LABEL,
    MASKS,
    CompletedIds,
    CompletedText,
    Content,
    IdsRow,
    RepeatedPrompt,
    Shape,
    TextRow,
)
from kimi_k3.experiments.corpus.strict import from_json, is_empty, plain, refusal
from kimi_k3.experiments.corpus.turns import ROLES

IDS, TURNS = ("ids", "input_ids"), ("messages", "conversations", "conversation")
COLUMNS = ("ids", "text", "input_ids", *TURNS, "instruction", "completion")  # the first that a row has is read
IMAGES = ("images", "image")
PREFERENCES = ("chosen", "rejected")
PROMPTS = {  # for a column of answers, those that may hold what it answers
    **dict.fromkeys(("completion", "response", "output", "answer", "solution"), ("prompt",)),
    **dict.fromkeys(PREFERENCES, ("prompt", *TURNS, "instruction", "question", "input")),
}
BARE = "row"  # the column of a row that is only a text or a list
SPELLED_IDS = re.compile(r"\s*\[\s*\d+\s*(,\s*\d+\s*)+\]\s*")
OPENS_TURN = re.compile(r"""\s*\[?\s*"?\{\s*\\?["'](role|from|content|value)\b""", re.IGNORECASE)
NAMES_ROLE = re.compile(rf"""["'](role|from)\\?["']\s*:\s*\\?["']({"|".join(ROLES)})\\?["']""", re.IGNORECASE)
CONVERSING = ("system", "system_prompt", "history")  # columns that make two texts a conversation, even when empty
# Beside ids, columns that say which tokens belong together or are scored.
ABOUT_TOKENS = re.compile(r"(?<!special_tokens_)mask|label|weight|segment|position|doc.*_ids|seq.*_(ids|len)|seqlens")
PROMPT_LENGTH = re.compile(r"(prompt|prefix|source)_(len|length)")
SHAPES: dict[str, type[Shape]] = {"text": TextRow, "ids": IdsRow, "turns": ChatRow}

Choice = tuple[type[Shape], dict[str, str]]  # a shape, and the columns of those of its fields that have other names


class Record:
    """A record's columns by their keys. It notes the ones that are used."""

    def __init__(self, value: Any, options: Options) -> None:
        self._options = options
        self._is_bare = isinstance(value := plain(value), str | list)
        if self._is_bare:
            value = {BARE: value}
        if not isinstance(value, Mapping):
            raise K3Error(f"a row must be an object with `text` or `ids`, not {value!r:.40}.")
        named = [(key_of(name), plain(item)) for name, item in value.items()]
        self.given = {key: item for key, item in named if key and key not in options.ignored}
        if len(self.given) < len(named):
            self._take_namesakes(named)
        self.filled = {key: item for key, item in self.given.items() if not is_empty(item)}
        self.used: set[str] = set()
        self.pairing = ""  # how a text and its answer were put together
        self.column = self._choose_column()

    def take(self, names: Iterable[str]) -> Any:
        """The value of the first of these columns that has one."""
        name = self._first(names)
        self.used.update([name] if name else [])
        return self.filled.get(name)

    def contents(self) -> list[Content]:
        """The sequences that it holds: none if it is empty, and several if they are packed."""
        has_only_input = self.column == "instruction" and {"input", "output"} <= self.filled.keys()
        if self.column not in self.filled and not has_only_input:
            self.used.add(self.column)
            return [Content("")] if self.column and self.given[self.column] in ("", None) else []
        shape, renamed = self._choose_shape()
        columns = {field: renamed.get(field, field) for field in _fields_of(shape)}
        columns = {
            field: column for field, column in columns.items() if field in renamed or column not in renamed.values()
        }
        values = {field: self.filled[column] for field, column in columns.items() if column in self.filled}
        if self.given.get(columns["content"]) == "":
            values["content"] = ""
        if shape is CompletedChat:
            values |= {field: self._turns(columns[field], columns["prompt"]) for field in ("prompt", "content")}
        if "labels" in values and not self._is_list("labels"):  # a class, as beside a text
            del values["labels"]
        self.used.update(columns[field] for field in values)
        self._require_nothing_lost(shape)
        try:
            return shape.model_validate(values, context=self._options.ignored).contents()
        except ValidationError as error:
            raise refusal(error, shape, columns) from error

    def listed(self) -> str:
        return f"{', '.join(map(repr, self.given)):.300}" or "none"

    def _take_namesakes(self, named: list[tuple[str, Any]]) -> None:
        """Of columns whose names differ only in letter case, a row may fill one."""
        for key in self.given:
            values = [item for name, item in named if name == key and not is_empty(item)]
            if values[1:] and key in (*COLUMNS, *self._options.columns):
                raise K3Error(f"it has two columns named `{key}`, in different letter case.")
            if values:
                self.given[key] = values[0]

    def _first(self, names: Iterable[str]) -> str:
        return next(filter(self.filled.__contains__, names), "")

    def _is_list(self, name: str) -> bool:
        value = self.filled.get(name)
        return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))

    def _choose_column(self) -> str:
        """The first that has a value; or in an empty row, the first that is there."""
        if self._is_bare:
            return BARE
        names = self._options.columns or COLUMNS
        has_masks = "input_ids" in self.filled and any(map(self._is_list, ("labels", *MASKS)))
        if has_masks and not self._options.columns and "ids" not in self.filled:
            return "input_ids"
        if name := self._first(names) or next((name for name in names if name in self.given), ""):
            return name
        if self._options.columns:
            raise K3Error(f"there is no column {self._options.column!r:.60}. Its columns are {self.listed()}.")
        if self.given.keys().isdisjoint(IMAGES):
            raise K3Error(
                f"a row needs `text` or `ids`, `messages` or `image`. Its columns are {self.listed()}: "
                "choose one with --column, and for an answer its question "
                "with --prompt_column. In a CSV, the header must come first."
            )
        return ""

    def _choose_shape(self) -> Choice:
        column = self.column
        renamed = {"content": column, "system": self._first(("system", "system_prompt"))}
        if prompt := self._prompt_column():
            return self._completed(prompt, renamed)
        if column == "instruction" and (answer := self._first(("output", "response", "completion", "answer"))):
            return AlpacaRow, renamed | {"content": answer}
        if column == "instruction":
            if "output" not in self.given:
                raise K3Error("`instruction` needs an `output`. Name another column of answers with --prompt_column.")
            return AlpacaRow, renamed | {"content": "output"}
        return SHAPES[self._kind(column)], renamed

    def _prompt_column(self) -> str:
        if (asked := self._options.prompt_column) is None:
            return self._first(PROMPTS.get(self.column, ()))
        if key_of(asked) not in self.given:
            raise K3Error(f"there is no column {asked!r:.60}. Its columns are {self.listed()}.")
        if key_of(asked) == self.column:
            raise K3Error(f"`{self.column}` cannot be its own prompt. Name the answers with --column.")
        return self._first([key_of(asked)])

    def _completed(self, prompt: str, renamed: dict[str, str]) -> Choice:
        kinds = {self._kind(prompt), self._kind(self.column, prompt)}
        if prompt == "instruction" and kinds == {"text"}:
            return AlpacaRow, renamed
        renamed = renamed | {"prompt": prompt}
        if "ids" in kinds:
            return CompletedIds, renamed
        is_preference = self.column in PREFERENCES
        is_chat = any(self.given.get(name) is not None for name in CONVERSING) or (is_preference and prompt != "prompt")
        if kinds == {"text"}:
            self.pairing = "a conversation" if is_chat else "one text"
        if is_chat or "turns" in kinds:
            return CompletedChat, renamed
        return RepeatedPrompt if is_preference else CompletedText, renamed

    def _turns(self, column: str, prompt: str) -> Any:
        value = self.filled[column]
        try:
            return from_json(value) if self._kind(column, prompt) == "turns" else value
        except ValueError as error:
            raise K3Error(f"`{column}` {error}.") from error

    def _kind(self, column: str, prompt: str = "") -> str:
        """By its name, or else by its value. The answer to a text is a text, even if it was asked to write a chat."""
        value = self.filled[column]
        if column in IDS or column in TURNS:
            return "ids" if column in IDS else "turns"
        if column == "text" or isinstance(value, int | float | bytes):
            return "text"
        if isinstance(value, str):
            is_ids = column.endswith(("ids", "tokens")) and SPELLED_IDS.fullmatch(value)
            answers_text = prompt not in ("", column) and column not in PREFERENCES and self._kind(prompt) == "text"
            is_turns = not (self._is_bare or answers_text) and _spells_turns(value)
            return "ids" if is_ids else "turns" if is_turns else "text"
        return "ids" if isinstance(value, list) and not isinstance(value[0], dict | str) else "turns"

    def _require_nothing_lost(self, shape: type[Shape]) -> None:
        """Refuse a column that is about the row's tokens, if its shape has no use for it."""
        for name in self.filled.keys() - self.used - {*self._options.columns, key_of(self._options.group_by)}:
            has_ignored_labels = (
                name == "labels" and self._is_list(name) and str(IGNORED_LABEL) in str(self.filled[name])
            )
            if name in MASKS or has_ignored_labels:
                raise K3Error(
                    f"`{name}` fits no tokens, since `{self.column}` is tokenized here. In a conversation, give a turn "
                    f'that is not scored `"weight": 0`. Or give --ignore {name} to go on without it.'
                )
            is_about_tokens = (ABOUT_TOKENS.search(name) and self._is_list(name)) or PROMPT_LENGTH.fullmatch(name)
            if shape in (IdsRow, CompletedIds) and is_about_tokens:
                raise K3Error(
                    f"`{name}` seems to say which tokens are scored or belong together, and is not read. Rename it to "
                    f"`loss_mask`, `labels`, `position_ids` or `seq_lengths`, or give --ignore {name}."
                )


@functools.cache
def _fields_of(shape: type[Shape]) -> tuple[str, ...]:
    return tuple(shape.model_fields)


def _spells_turns(text: str) -> bool:
    """Whether it is turns that were saved as a text, as in CSV."""
    return bool(OPENS_TURN.match(text) and NAMES_ROLE.search(text))
