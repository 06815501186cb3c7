"""The HTTP routes, with their checks of the API key and of a body's size."""

import asyncio
import hmac
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kimi_k3.app.server.bodies import Body, ChatBody, CompletionBody
from kimi_k3.app.server.choices import ChatChoice, Json, TextChoice
from kimi_k3.app.server.exchange import Exchange, Refusal
from kimi_k3.errors import K3Error
from kimi_k3.offload.api.service import Busy, Service
from kimi_k3.offload.generation.budget import TooLong
from kimi_k3.offload.generation.conversation import FieldError, check

MAX_BODY_BYTES = 20_000_000
BODY_SECONDS = 120


def make_app(service: Service, name: str, api_key: str | None) -> FastAPI:
    app, created, model = FastAPI(openapi_url=None), int(time.time()), service.model
    worker = ThreadPoolExecutor(1, "kimi-k3-prepare")  # so only one body's tokens and images take memory at a time
    preparing = 0

    async def authorize(http: Request) -> None:
        scheme, _, given = http.headers.get("Authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(
                401, "The API key is wrong or missing.", "invalid_api_key", None, {"WWW-Authenticate": "Bearer"}
            )

    async def complete(http: Request, shape: type[Body], kind: type[ChatChoice | TextChoice]) -> Response:
        nonlocal preparing
        loop = asyncio.get_running_loop()
        preparing += 1
        try:
            with _refusing():
                service.require_room(preparing)
                body = await loop.run_in_executor(worker, check, shape, await _read(http))
                requests = await loop.run_in_executor(worker, body.requests, service)
                exchange = Exchange(requests, kind, name, model, echo=isinstance(body, CompletionBody) and body.echo)
                service.submit(requests)
        finally:
            preparing -= 1
        exchange.watch(http)
        if not body.stream:
            return JSONResponse(await exchange.whole())
        events = exchange.stream(bool(body.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, 200, headers, "text/event-stream")

    api = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    listed = {"id": name, "object": "model", "created": created, "owned_by": "local"}
    described = listed | {"max_context": service.max_context, "variant": asdict(model.variant)}

    @api.post("/chat/completions")
    async def chat(http: Request) -> Response:
        return await complete(http, ChatBody, ChatChoice)

    @api.post("/completions")
    async def completions(http: Request) -> Response:
        return await complete(http, CompletionBody, TextChoice)

    @api.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [described]}

    @api.get("/models/{id:path}")
    async def one_model(id: str) -> Json:
        if id != name:
            raise Refusal(404, f"This server has one model, {name}.", "model_not_found", "model")
        return described

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", **service.status()}

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return JSONResponse(refusal.body, refusal.status, refusal.headers)

    @app.exception_handler(HTTPException)
    async def no_route(http: Request, error: HTTPException) -> Response:
        routes = "/v1/chat/completions, /v1/completions, /v1/models and /health"
        return await refuse(http, Refusal(error.status_code, f"{error.detail}. The routes are {routes}."))

    app.include_router(api)
    return app


async def _read(http: Request) -> bytes:
    body, too_large = bytearray(), Refusal(413, f"The body has more than the limit of {MAX_BODY_BYTES:,} bytes.")
    if int(http.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise Refusal(408, f"The body did not arrive within {BODY_SECONDS} s.") from error
    return bytes(body)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Busy as error:
        raise Refusal(429, str(error), "queue_full", None, {"Retry-After": str(error.retry_seconds)}) from error
    except K3Error as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise Refusal(400, str(error), code, error.field or None if isinstance(error, FieldError) else None) from error
