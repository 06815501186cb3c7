"""Receiving bodies and preparing them, so that a slow or a large one holds up no other."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor

from starlette.requests import ClientDisconnect, Request

from kimi_k3.app.server.exchange import Refusal

MAX_BODY_BYTES = 20_000_000
SMALL_BYTES = 250_000
LARGE_BODIES_BYTES = 100_000_000  # of all the larger ones that are held at once
BODY_SECONDS, SILENT_SECONDS = 120, 20


class Uploads:
    def __init__(self) -> None:
        # One thread for small bodies and one for large, so only two bodies' tokens and images take memory at a time.
        self._workers = [ThreadPoolExecutor(1, f"kimi-k3-prepare-{size}") for size in ("small", "large")]
        self._bodies: dict[Request, bytearray] = {}

    @contextlib.asynccontextmanager
    async def receive(self, http: Request) -> AsyncIterator[tuple[bytes, Executor]]:
        """The whole body, and the thread on which to prepare it."""
        try:
            await self._read(http, body := self._bodies.setdefault(http, bytearray()))
            yield bytes(body), self._workers[len(body) > SMALL_BYTES]
        finally:
            del self._bodies[http]

    async def _read(self, http: Request, body: bytearray) -> None:
        too_large = Refusal(413, f"The body has more than the limit of {MAX_BODY_BYTES:,} bytes.")
        if int(http.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
            raise too_large
        now = asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(BODY_SECONDS), asyncio.timeout(SILENT_SECONDS) as silence:
                async for chunk in http.stream():
                    silence.reschedule(now() + SILENT_SECONDS)
                    body += chunk
                    if len(body) > MAX_BODY_BYTES:
                        raise too_large
                    if len(body) > SMALL_BYTES and sum(map(len, self._bodies.values())) > LARGE_BODIES_BYTES:
                        wait = {"Retry-After": str(SILENT_SECONDS)}
                        raise Refusal(429, "Too many large bodies are arriving at once.", "queue_full", None, wait)
        except (TimeoutError, ClientDisconnect) as error:
            raise Refusal(408, f"The body took over {BODY_SECONDS} s, or stopped for {SILENT_SECONDS} s.") from error
