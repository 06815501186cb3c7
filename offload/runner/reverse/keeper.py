"""Host memory for what the pass up keeps, until the pass down needs it."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from kimi_k3.offload.disk.buffers import Buffer, allocate
from kimi_k3.offload.machine.compiling import copied
from kimi_k3.offload.machine.settings import Settings

MOST_LEAVING = 4  # arrays that the GPU still holds, on their way to the host


class Keeper:
    """On an NVIDIA GPU another thread copies them into pinned buffers, while the GPU computes."""

    def __init__(self, settings: Settings, buffers: list[Buffer]) -> None:
        """`buffers` are those that the last reverse pass left. This one leaves its own there."""
        self._settings = settings
        self._driver = settings.gpu.driver if settings.gpu else None
        self._buffers = buffers
        self._free = buffers.copy()
        buffers.clear()
        self._leaving: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, "kimi-k3-keep")

    def keep(self, tree: Any, is_overwritten: bool = False) -> Any:
        """The same tree in NumPy's arrays, which are filled once `finish` has returned."""
        if not self._driver:
            return jax.tree.map(np.array, tree)
        return jax.tree.map(self._send, copied(tree) if is_overwritten else tree)

    def finish(self) -> None:
        self._thread.shutdown()
        self._free.clear()
        while self._leaving:
            self._leaving.popleft().result()

    def bring(self, tree: Any) -> Any:
        """Start the copies back to the device."""
        return self._driver.put(tree) if self._driver else jax.tree.map(jnp.asarray, tree)

    def wait(self, tree: Any) -> Any:
        """Unless the host may run ahead. Queued work would hold memory, and buffers that are about to be reused."""
        return tree if self._settings.runs_ahead else jax.block_until_ready(tree)

    def _send(self, array: Any) -> NDArray[Any]:
        assert self._driver
        if isinstance(array, np.ndarray):
            return array
        target = self._buffer(array.nbytes).view(array.dtype).reshape(array.shape)
        self._leaving.append(self._thread.submit(self._driver.read, array, target))
        while len(self._leaving) > MOST_LEAVING:
            self._leaving.popleft().result()
        return target

    def _buffer(self, size: int) -> Buffer:
        """A new one takes the place of as many bytes of old ones."""
        assert self._driver
        place = next((place for place, buffer in enumerate(self._free) if buffer.nbytes == size), None)
        if place is None:
            freed = 0
            while self._free and freed < size:
                freed += self._free.pop().nbytes
            self._driver.pin(buffer := allocate(size))
        else:
            buffer = self._free.pop(place)
        self._buffers.append(buffer)
        return buffer
