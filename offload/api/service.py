"""A model's engine on a thread of its own, for requests that come at any time."""

import math
import statistics
import threading
import time
from collections import deque

from kimi_k3.errors import K3Error
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.generation.stats import Timing

MAX_BATCH, MAX_QUEUE = 8, 32


class Busy(K3Error):
    def __init__(self, retry_seconds: int) -> None:
        super().__init__(f"The queue is full. Try again in {retry_seconds} s.")
        self.retry_seconds = retry_seconds


class Service:
    """It has the model to itself until it is closed."""

    def __init__(
        self, model: Model, max_batch: int = MAX_BATCH, max_queue: int = MAX_QUEUE, max_context: int | None = None
    ) -> None:
        model.runtime.index.require_head("Serving")
        if max_batch < 1 or max_queue < 0:
            raise K3Error("max_batch must be 1 or more, and max_queue 0 or more.")
        self.model, self.capacity, self._engine = model, max_batch + max_queue, model.runtime.engine
        self._engine.max_batch = max_batch
        model.runtime.make_room_for_grammars()
        plans = model.runtime.outlook()
        self.max_context = self._engine.budget.context_limit(model.variant.top_k)
        if max_context is not None and not 1 <= max_context <= self.max_context:
            raise K3Error(f"max_context must be from 1 to {self.max_context:,}, for this model and memory budget.")
        self.max_context = max_context or self.max_context
        model.runtime.get_ready(model.runtime.spec, *plans, [self.max_context], 1)
        self._changed, self._closed = threading.Condition(), False
        self._arrived: list[Request] = []
        self._live: dict[Request, float] = {}  # with the time of its arrival
        self._durations: deque[float] = deque([1.0], maxlen=16)
        self._thread = threading.Thread(target=self._work, name="kimi-k3-engine", daemon=True)
        self._thread.start()

    def status(self) -> dict[str, int]:
        running, traffic, prefixes = len(self._engine.running), self._engine.runner.traffic, self._engine.prefixes
        requests = {"running": running, "queued": max(0, len(self._live) - running)}
        return requests | {"passes": traffic.passes, "disk_bytes": traffic.total_bytes, "kept_bytes": prefixes.nbytes}

    def require_room(self, count: int) -> None:
        """A request that was cancelled while it waited gives up its place at once."""
        with self._changed:
            for request in [request for request in self._arrived if request.cancelled.is_set()]:
                self._arrived.remove(request)
                del self._live[request]
            if self._closed or sum(not request.finish_reason for request in self._live) + count > self.capacity:
                raise Busy(math.ceil(statistics.mean(self._durations) / self.capacity))

    def submit(self, requests: list[Request]) -> None:
        """Queue all the requests, or refuse them all. Their callbacks are called on the engine's thread."""
        for request in requests:
            self._engine.budget.check(request)
        with self._changed:
            self.require_room(len(requests))
            self._arrived += requests
            self._live |= dict.fromkeys(requests, time.monotonic())
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for request in self._live:
                request.cancelled.set()
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._take_arrivals():
            self._engine.timing = Timing()  # or its list of steps would grow for ever
            try:
                self._engine.step()
            except Exception as error:
                self._engine.abort(error)

    def _take_arrivals(self) -> bool:
        with self._changed:
            for request in [request for request in self._live if request.finish_reason]:
                self._durations.append(time.monotonic() - self._live.pop(request))
            self._changed.wait_for(lambda: self._live or self._closed)
            self._engine.waiting += self._arrived
            self._arrived = []
            return bool(self._live)
