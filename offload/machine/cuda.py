"""What JAX does not offer of NVIDIA's driver: the GPU's free memory, pinning memory that we own, and a quick read."""

import contextlib
import ctypes
import functools
import time
import weakref
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import jax
import numpy as np
from absl import logging

from kimi_k3.offload.disk.buffers import Buffer

PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE


class DriverError(Exception):
    pass


class Driver:
    """The first visible GPU, through the primary context, which JAX uses too."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        self._pinned: set[int] = set()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)

    def memory_bytes(self) -> tuple[int, int]:
        """The GPU's free memory, and its total."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with self._current():
            self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def pin(self, buffer: Buffer) -> None:
        """Page-lock a buffer for as long as it lives, so that the GPU can copy from it directly."""
        if id(buffer) in self._pinned:
            return
        self._pinned.add(id(buffer))
        address = ctypes.c_void_p(buffer.ctypes.data)
        try:
            with self._current():
                self._call("cuMemHostRegister_v2", address, ctypes.c_size_t(buffer.nbytes), PORTABLE)
        except DriverError as error:
            logging.log_first_n(logging.WARNING, "Memory is not pinned, so copies to the GPU are slower: %s.", 1, error)
        weakref.finalize(buffer, self._unpin, id(buffer), address).atexit = False

    def put(self, tree: Any) -> Any:
        """From a pinned buffer JAX copies directly, at the link's full rate, and some time after it is asked to."""
        return jax.device_put(tree)

    def get(self, arrays: list[Any]) -> list[Any]:
        """Copy small arrays to the host. `jax.device_get` takes half a millisecond longer, to wake its threads."""
        copies = [np.empty(array.shape, array.dtype) for array in jax.block_until_ready(arrays)]
        with self._current():
            for array, copy in zip(arrays, copies, strict=True):
                source, target = ctypes.c_uint64(array.unsafe_buffer_pointer()), ctypes.c_void_p(copy.ctypes.data)
                self._call("cuMemcpyDtoH_v2", target, source, ctypes.c_size_t(copy.nbytes))
        return copies

    def copy_seconds(self, buffer: Buffer, target: int) -> float:
        """The time of the driver's own copy to an address on the GPU."""
        self.pin(buffer)
        with self._current():
            start = time.perf_counter()
            source = ctypes.c_void_p(buffer.ctypes.data)
            self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(target), source, ctypes.c_size_t(buffer.nbytes))
            self._call("cuCtxSynchronize")
            return time.perf_counter() - start

    def _unpin(self, key: int, address: ctypes.c_void_p) -> None:
        self._pinned.remove(key)
        with contextlib.suppress(DriverError), self._current():
            self._call("cuMemHostUnregister", address)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DriverError(f"{name} gave error {status}")


@functools.cache
def find_driver() -> Driver | None:
    """NVIDIA's driver, or None if there is no GPU or JAX has no plugin for it."""
    if not any("cuda" in plugin.name for plugin in metadata.entry_points(group="jax_plugins")):
        return None
    try:
        return Driver()
    except (OSError, DriverError):
        return None
