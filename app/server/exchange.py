"""One HTTP request's time in the engine: its events, and the response that they make, streamed or whole."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import partial

from absl import logging
from starlette.requests import Request as HTTPRequest

from kimi_k3.app.server.choices import ChatChoice, Event, Json, TextChoice, usage
from kimi_k3.errors import K3Error
from kimi_k3.offload import Model
from kimi_k3.offload.generation.request import Request
from kimi_k3.text.reply import Delta

KEEP_ALIVE_SECONDS = 2.0


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.headers = status, headers
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Exchange:
    def __init__(
        self, requests: list[Request], kind: type[ChatChoice | TextChoice], name: str, model: Model, echo: bool
    ) -> None:
        self._requests, self._loop = requests, asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._choices = [kind(index, request, model.tokenizer, echo) for index, request in enumerate(requests)]
        prefix, self._object, self._chunk_object = kind.names
        variant = model.runtime.variant(requests[0].spec)
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": str(variant),
            "variant": asdict(variant),
        }
        for index, request in enumerate(requests):
            request.on_delta = partial(self._post, index)

    def watch(self, http: HTTPRequest) -> None:
        """The server reports a disconnect when the client has gone, and when the response is over."""

        async def wait() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            for request in self._requests:
                request.cancelled.set()
                request.on_delta = lambda delta: None  # which also ends a cycle of references
            self._events.put_nowait(Event(0, Delta(), None, "cancelled"))

        self._watcher = asyncio.create_task(wait())

    async def whole(self) -> Json:
        async for _ in self._chunks():
            pass
        choices = [choice.whole() for choice in self._choices]
        return self._head | {"object": self._object, "choices": choices, "usage": usage(self._requests)}

    async def stream(self, with_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self._chunk_object} | ({"usage": None} if with_usage else {})
        try:
            async for chunk in self._chunks():
                yield ": keep-alive\n\n" if chunk is None else _data(head | {"choices": [chunk]})
            if with_usage:
                yield _data(head | {"choices": [], "usage": usage(self._requests)})
        except Refusal as refusal:
            yield _data(refusal.body)
        yield "data: [DONE]\n\n"

    def _post(self, index: int, delta: Delta) -> None:
        """Hand a token from the engine's thread to the event loop."""
        request = self._requests[index]
        scored = request.scores[-1] if request.scores and not request.finish_reason else None
        self._loop.call_soon_threadsafe(self._events.put_nowait, Event(index, delta, scored, request.finish_reason))

    async def _chunks(self) -> AsyncIterator[Json | None]:
        """The chunks as they come, and None after each stretch of silence."""
        left, sent = len(self._requests), self._loop.time()
        while left:
            try:
                async with asyncio.timeout_at(sent + KEEP_ALIVE_SECONDS):
                    event = await self._events.get()
            except TimeoutError:
                chunk = None
            else:
                self._raise_failure(event)
                left -= bool(event.finish_reason)
                if (chunk := self._choices[event.choice].chunk(event)) is None:
                    continue
            sent = self._loop.time()
            yield chunk

    def _raise_failure(self, event: Event) -> None:
        if event.finish_reason == "cancelled":
            raise Refusal(503, "The server is stopping.")
        if event.finish_reason == "error":
            error = self._requests[event.choice].error
            logging.error("A request failed: %s", error, exc_info=None if isinstance(error, K3Error) else error)
            raise Refusal(500, str(error) if isinstance(error, K3Error) else "An internal error; see the server's log.")


def _data(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
