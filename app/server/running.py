"""Listening, and stopping in good order."""

import asyncio
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.config import LOGGING_CONFIG

from kimi_k3.errors import K3Error


def bind(host: str, port: int) -> socket.socket:
    """Take the port. This comes before the model is loaded, so that a port in use is refused at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise K3Error(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error


def make_server(app: FastAPI, on_stop: Callable[[], None], log_config: Any = LOGGING_CONFIG) -> uvicorn.Server:
    """`on_stop` comes first, while the requests that it ends can still be answered."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            try:
                await asyncio.to_thread(on_stop)
            finally:
                await super().shutdown(sockets)

    config = uvicorn.Config(
        app, log_config=log_config, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=5
    )
    return Server(config)


def run(app: FastAPI, listener: socket.socket, on_stop: Callable[[], None]) -> None:
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # uvicorn stops in good order on SIGTERM, and not on SIGHUP
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    make_server(app, on_stop).run([listener])
