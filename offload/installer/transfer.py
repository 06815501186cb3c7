"""Many fetches over an install's connections."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.naming import as_released
from kimi_k3.offload.checkpoint.shards import MAX_HEADER_BYTES, parse_header
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.installer.install import Install
from kimi_k3.offload.installer.parts import Part, divide
from kimi_k3.offload.machine.progress import Advance


class Transfer(contextlib.AbstractContextManager["Transfer"]):
    """A pool of fetches. The first failure ends them all, and is the one that is reported."""

    def __init__(self, install: Install) -> None:
        self._install, self._cancelled = install, threading.Event()
        self._pool = ThreadPoolExecutor(install.ledger.setting("connections"), "kimi-k3-fetch")
        self._failures: list[Exception] = []

    def __exit__(self, *_: Any) -> None:
        self._cancelled.set()
        self._pool.shutdown(cancel_futures=True)

    def fetch(self, runs: list[list[Part]], advance: Advance) -> list[Future[None]]:
        return [self._submit(lambda run: advance(len(self._install.fetch(run, self._cancelled))), run) for run in runs]

    def divide(self, name: str, size: int) -> Future[None]:
        """Read a shard's header, and enter its parts in the ledger."""

        def work(_: None) -> None:
            remote = self._install.remote(name)
            length = int.from_bytes(remote.fetch(0, 8, self._cancelled).tobytes(), "little") if size > 8 else 0
            if not 0 < length <= min(MAX_HEADER_BYTES, size - 8):
                raise K3Error(f"The hub's {name} is not a safetensors file.")
            header = remote.fetch(8, 8 + length, self._cancelled).tobytes()
            tensors = parse_header(header, File(self._install.folder / name), size)
            self._install.ledger.add(divide(name, size, as_released(f"The hub's {name}", tensors)))

        return self._submit(work, None)

    def wait(self, futures: list[Future[None]]) -> None:
        for future in futures:
            future.result()
            if self._failures:
                raise self._failures[0]

    def _submit(self, work: Callable[[Any], None], argument: Any) -> Future[None]:
        def guarded() -> None:
            try:
                if not self._cancelled.is_set():
                    work(argument)
            except Exception as error:
                self._failures.append(error)
                self._cancelled.set()

        return self._pool.submit(guarded)
