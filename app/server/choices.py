"""One choice of a response in OpenAI's shapes: a chunk for each event, and the whole."""

from typing import Any, NamedTuple

from kimi_k3.app.server.offsets import Offsets
from kimi_k3.offload.api.results import message, tool_call
from kimi_k3.offload.generation.logprobs import Scored
from kimi_k3.offload.generation.recorders import PromptScorer
from kimi_k3.offload.generation.request import Request
from kimi_k3.text.reply import Delta
from kimi_k3.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Event(NamedTuple):
    choice: int
    delta: Delta
    scored: Scored | None  # of the token that brought it
    finish_reason: str


class Choice:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None, echo: bool) -> None:
        self._index, self._request, self._tokenizer, self._echo = index, request, tokenizer, echo
        self._begun = False
        self._logprobs: dict[str, list[Any]] = {}

    def chunk(self, event: Event) -> Json | None:
        """The chunk to stream for an event, or None if it has nothing to show yet."""
        fields, logprobs = self._describe(event)
        self._begun = True
        for name, values in logprobs.items():
            self._logprobs.setdefault(name, []).extend(values)
        if not (any(fields.values()) or any(logprobs.values()) or event.finish_reason):
            return None
        return self._wrap(fields, logprobs, event.finish_reason)

    def whole(self) -> Json:
        return self._wrap(self._contents(), self._logprobs, self._request.finish_reason)

    def _describe(self, event: Event) -> tuple[Json, dict[str, list[Any]]]:
        raise NotImplementedError

    def _contents(self) -> Json:
        raise NotImplementedError

    def _wrap(self, fields: Json, logprobs: Json, finish_reason: str) -> Json:
        shown = None if self._request.logprobs is None else logprobs
        return {"index": self._index, **fields, "logprobs": shown, "finish_reason": finish_reason or None}

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.to_bytes([token]) if self._tokenizer else str(token).encode()


class ChatChoice(Choice):
    names = "chatcmpl", "chat.completion", "chat.completion.chunk"  # of the id, the response and a chunk
    _calls = 0

    def _describe(self, event: Event) -> tuple[Json, dict[str, list[Any]]]:
        delta, content = event.delta, []
        fields: Json = {} if self._begun else {"role": "assistant", "content": ""}
        texts = {"content": delta.text, "reasoning_content": delta.reasoning}
        fields |= {name: text for name, text in texts.items() if text}
        if delta.call:
            fields["tool_calls"] = [{"index": self._calls, **tool_call(delta.call)}]
            self._calls += 1
        if event.scored and delta.spoken:
            best = [self._entry(*pair) for pair in event.scored.best]
            content = [self._entry(event.scored.token, event.scored.logprob) | {"top_logprobs": best}]
        return {"delta": fields}, {"content": content}

    def _contents(self) -> Json:
        reader = self._request.reader
        return {"message": message(reader) | ({"content": None} if reader.calls and not reader.text else {})}

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = self._bytes(token)
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}


class TextChoice(Choice):
    names = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None, echo: bool) -> None:
        super().__init__(index, request, tokenizer, echo)
        self._text = ""
        self._offsets = Offsets(tokenizer)

    def _describe(self, event: Event) -> tuple[Json, dict[str, list[Any]]]:
        request, tokenizer, text = self._request, self._tokenizer, event.delta.text
        logprobs: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(token: int, logprob: float | None, best: list[tuple[int, float]] | None) -> None:
            top = None if best is None else {self._name(other): value for other, value in [*best, (token, logprob)]}
            row = self._name(token), logprob, top, self._offsets.add(token)
            for column, value in zip(logprobs.values(), row, strict=True):
                column.append(value)

        if self._echo and not self._begun:
            ids = request.prompt.ids.tolist()
            text = (tokenizer.decode(ids) if tokenizer else ",".join(map(str, ids)) + "," * bool(text)) + text
            if isinstance(request.recorder, PromptScorer):
                add(ids[0], None, None)
                for scored in request.recorder.scores:
                    add(*scored)
                self._offsets.end_prompt()
        if event.scored:
            add(*event.scored)
        self._text += text
        return {"text": text}, logprobs

    def _contents(self) -> Json:
        return {"text": self._text}

    def _name(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it, so that two tokens never share a name."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


def usage(requests: list[Request]) -> Json:
    """The response's token counts. A prompt that several choices share is counted once."""
    prompts = {request.prompt: request.cached_tokens for request in reversed(requests)}
    asked, written = sum(len(prompt.ids) for prompt in prompts), sum(len(request.token_ids) for request in requests)
    return {
        "prompt_tokens": asked,
        "completion_tokens": written,
        "total_tokens": asked + written,
        "prompt_tokens_details": {"cached_tokens": sum(prompts.values())},
    }
