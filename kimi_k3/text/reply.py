"""Reading what the model writes, a token at a time: plain text, or a reply in the chat format.

Structure comes from token ids alone, so text that spells a marker stays text.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kimi_k3.text.chat import CLOSE, END_OF_MESSAGE, OPEN, SEP
from kimi_k3.text.tokenizer import Tokenizer

ATTRIBUTE = re.compile(r'([^\s=]+)="([^"]*)"')


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, as the model wrote it


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    call: ToolCall | None = None
    spoken: bool = False  # whether the token is part of the text, though that may be held back


class Reader:
    """For a model without a tokenizer: the text is the ids, with commas between them."""

    def __init__(self) -> None:
        self.text, self.reasoning, self.stopped = "", "", False
        self.calls: list[ToolCall] = []

    def push(self, token: int) -> Delta:
        self.text += (text := f"{',' * bool(self.text)}{token}")
        return Delta(text)

    def finish(self) -> Delta:
        """At the end, return the text that was held back."""
        return Delta()

    def expected(self) -> list[int]:
        """The tokens that the format calls for next."""
        return []

    def required(self) -> int | None:
        """The only token that may come next, if there is just one."""
        return None


class TextReader(Reader):
    """Holds back half a character, and whatever may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, silent: Iterable[int] = (), stops: Sequence[str] = ()) -> None:
        super().__init__()
        self._tokenizer, self._silent, self._stops = tokenizer, frozenset(silent), [stop for stop in stops if stop]
        self._decode, self._held = tokenizer.stream_decoder(), ""

    def push(self, token: int) -> Delta:
        return Delta() if token in self._silent else self._add(self._decode([token], False))

    def finish(self) -> Delta:
        return Delta() if self.stopped else self._add(self._decode([], True), final=True)

    def _add(self, text: str, final: bool = False) -> Delta:
        held = self._held + text
        if found := [held.index(stop) for stop in self._stops if stop in held]:
            end, self.stopped = min(found), True
        else:
            doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
            end = len(held) if final else next(doubtful, len(held))
        self.text += held[:end]
        self._held = held[end:]
        return Delta(held[:end], spoken=True)


def plain_reader(tokenizer: Tokenizer | None, silent: Iterable[int], stops: Sequence[str] = ()) -> Reader:
    return TextReader(tokenizer, silent, stops) if tokenizer else Reader()


class _Element(NamedTuple):
    name: str
    attributes: dict[str, str]


class ChatReader(TextReader):
    """Begins after the generation prompt. Stop strings apply to the answer, and an unfinished call is dropped."""

    def __init__(
        self, tokenizer: Tokenizer, thinking: bool, has_tools: bool, silent: Iterable[int], stops: Sequence[str] = ()
    ) -> None:
        super().__init__(tokenizer, silent, stops)
        control = tokenizer.control
        self._open, self._close, self._sep, self._end = (control[m] for m in (OPEN, CLOSE, SEP, END_OF_MESSAGE))
        self._has_tools, self._answered = has_tools, False
        self._stack = [_Element("message", {}), _Element("think" if thinking else "response", {})]
        self._tag: list[int] = []  # its marker and what followed, until the separator
        self._body, self._members, self._raw = "", dict[str, object](), ""
        self._expected: list[int] = []

    @property
    def _inside(self) -> str:
        return self._stack[-1].name if self._stack else ""

    def expected(self) -> list[int]:
        return self._expected

    def required(self) -> int | None:
        """With no tool to call, the message must end when its answer does."""
        return self._expected[0] if self._answered and not self._has_tools and self._expected else None

    def push(self, token: int) -> Delta:
        self._expected = self._expected[1:] if self._expected[:1] == [token] else []
        if token in (self._open, self._close):
            self._tag = [token]
            if token == self._close and self._stack:
                self._answered |= self._inside == "response"
                self._expected = self._expected or self._closing()
            return self._add(self._decode([], True))._replace(spoken=False)
        if self._tag and token == self._sep:
            (marker, *ids), self._tag = self._tag, []
            name, _, attributes = self._tokenizer.decode(ids).partition(" ")
            return self._enter(name, attributes) if marker == self._open else self._leave(name)
        if self._tag:
            self._tag.append(token)
        return Delta() if self._tag or token == self._sep else super().push(token)

    def finish(self) -> Delta:
        last = Delta() if self.stopped else self._add(self._decode([], True))
        return last if self.stopped else last._replace(text=last.text + super()._add("", final=True).text)

    def _add(self, text: str, final: bool = False) -> Delta:
        if self._inside == "think":
            self.reasoning += text
            return Delta(reasoning=text)
        if self._inside in ("tools", "call", "argument", "json"):
            self._body += text
            return Delta()
        return super()._add(text, final)

    def _enter(self, name: str, attributes: str) -> Delta:
        values = {key: text.replace("&quot;", '"').replace("&amp;", "&") for key, text in ATTRIBUTE.findall(attributes)}
        self._stack.append(_Element(name, values))
        self._body = ""
        if name == "call":
            self._members, self._raw = {}, ""
        return Delta()

    def _leave(self, name: str) -> Delta:
        """Elements left open within it end too. A tag that closes nothing is passed over."""
        while any(element.name == name for element in self._stack):
            if (element := self._stack.pop()).name != name:
                continue
            if name == "argument":
                self._members[element.attributes.get("key", "")] = _value(self._body, element.attributes.get("type"))
            elif name == "json":
                self._raw = self._body
            elif name == "call" and self._has_tools and (tool := element.attributes.get("tool")):
                self.calls.append(ToolCall(tool, self._raw or json.dumps(self._members, ensure_ascii=False)))
                return Delta(call=self.calls[-1])
            break
        return Delta()

    def _closing(self) -> list[int]:
        def tag(name: str) -> list[int]:
            return [*self._tokenizer.encode(name), self._sep]

        inside = self._inside
        if inside == "think":
            return [*tag(inside), self._open, *tag("response")]
        if inside == "tools" or (inside == "response" and not self._has_tools):
            return [*tag(inside), self._close, *tag("message"), self._end]
        return tag(inside) + [self._end] * (inside == "message")


def _value(text: str, kind: str | None) -> object:
    if kind != "string":
        with contextlib.suppress(ValueError, RecursionError):
            json.dumps(value := json.loads(text), allow_nan=False)  # Python reads NaN, which JSON lacks
            return value
    return text
