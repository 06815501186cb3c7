"""The HTTP routes, with their checks of the host's name, the API key and the origin."""

import asyncio
import hmac
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from kimi_k3.app.server.bodies import Body, ChatBody, CompletionBody
from kimi_k3.app.server.choices import ChatChoice, Json, TextChoice
from kimi_k3.app.server.exchange import Exchange, Refusal
from kimi_k3.app.server.host_names import LOOPBACK, HostNames
from kimi_k3.app.server.uploads import Uploads
from kimi_k3.errors import FieldError, K3Error, TooLong
from kimi_k3.offload.api.service import Busy, Service
from kimi_k3.offload.generation.conversation import check


def make_app(
    service: Service, name: str, api_key: str | None, origins: Sequence[str] = (), hosts: HostNames = LOOPBACK
) -> FastAPI:
    async def check_host(http: Request) -> None:
        host = http.headers.get("Host")  # a browser always sends it
        if host is not None and not hosts.accepts(host):
            raise Refusal(403, f"The server does not answer to {host!r:.80}. Add its name to --allowed_hosts.")

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_host)])
    model = service.model
    uploads = Uploads()
    origins = [origin.rstrip("/").lower() for origin in origins]
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    async def authorize(http: Request) -> None:
        scheme, _, given = http.headers.get("Authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(
                401, "The API key is wrong or missing.", "invalid_api_key", None, {"WWW-Authenticate": "Bearer"}
            )

    async def complete(http: Request, shape: type[Body], kind: type[ChatChoice | TextChoice]) -> Response:
        loop, origin = asyncio.get_running_loop(), http.headers.get("Origin")
        # A browser asks first before it sends JSON to another origin. Other types it sends at once.
        is_json = http.headers.get("Content-Type", "").lower().startswith("application/json")
        if origin and not is_json and not {origin, "*"} & set(origins):
            raise Refusal(403, "Pages from this origin may not call the server. Start it with --cors.")
        with _refusing():
            service.require_room(1)
            async with uploads.receive(http) as (text, worker):
                body = await loop.run_in_executor(worker, check, shape, text)
                requests = await loop.run_in_executor(worker, body.requests, service)
            exchange = Exchange(requests, kind, name, model, echo=isinstance(body, CompletionBody) and body.echo)
            service.submit(requests)
        exchange.watch(http)
        if not body.stream:
            return JSONResponse(await exchange.whole())
        events = exchange.stream(bool(body.stream_options.include_usage))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, 200, headers, "text/event-stream")

    api = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    listed = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "local"}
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
        hint = " There is no Responses API: set your client to chat completions." * ("/responses" in http.url.path)
        return await refuse(http, Refusal(error.status_code, f"{error.detail}. The routes are {routes}.{hint}"))

    app.include_router(api)
    return app


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Busy as error:
        raise Refusal(429, str(error), "queue_full", None, {"Retry-After": str(error.retry_seconds)}) from error
    except K3Error as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise Refusal(400, str(error), code, error.field or None if isinstance(error, FieldError) else None) from error
