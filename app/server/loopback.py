"""The server on a thread of this process, for timing it on a model that is open already."""

import contextlib
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kimi_k3.app.server import routes, running
from kimi_k3.offload import Model
from kimi_k3.offload.api.service import Service

POLL_SECONDS = 0.005


@contextlib.contextmanager
def serving(model: Model, api_key: str) -> Iterator[tuple[str, int]]:
    """Yields its host and port. The batch has no limit, since a limit would stay on the model afterwards."""
    with (
        running.bind("127.0.0.1", 0) as listener,
        contextlib.closing(Service(model, max_batch=sys.maxsize)) as service,
        ThreadPoolExecutor(1, "kimi-k3-server") as thread,
    ):
        address = listener.getsockname()
        # Setting up uvicorn's logging would close this process's handlers.
        server = running.make_server(routes.make_app(service, "bench", api_key), service.close, log_config=None)
        stopped = thread.submit(server.run, [listener])
        try:
            while not (server.started or stopped.done()):
                time.sleep(POLL_SECONDS)
            yield address
        finally:
            server.should_exit = True
            stopped.result()
