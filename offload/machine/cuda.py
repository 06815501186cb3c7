"""What JAX does not offer of NVIDIA's driver: facts about a GPU, pinning memory that we own, and quick copies."""

import contextlib
import ctypes
import functools
import re
import time
import weakref
from collections.abc import Iterator, Sequence
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from absl import logging
from numpy.typing import NDArray

from kimi_k3.compat import put_like
from kimi_k3.offload.disk.buffers import Buffer, integers

PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE
INTEGRATED, MAJOR, MINOR, NUMA_CONFIG = 18, 75, 76, 130  # CU_DEVICE_ATTRIBUTE_
JAX_VERSIONS = ">=0.10,!=0.11.0,!=0.11.1,<=0.11.2"  # those of the `cuda` extra
LEAST_CAPABILITY = {13: (7, 5)}  # for each major version of CUDA that has dropped GPUs which JAX still supports


class DriverError(Exception):
    pass


class Driver:
    """One of the visible GPUs, through its primary context, which JAX uses too."""

    def __init__(self, ordinal: int) -> None:
        self._library, self._pinned = ctypes.CDLL("libcuda.so.1"), set[int]()
        self._call("cuInit", 0)
        self.count, self._device = self._ask("cuDeviceGetCount"), self._ask("cuDeviceGet", ordinal)

    @property
    def is_integrated(self) -> bool:
        """Whether the GPU and the host have one memory between them, as on GB10 and Jetson."""
        return bool(self._attribute(INTEGRATED))

    @property
    def is_numa_node(self) -> bool:
        """Whether the GPU has memory of its own that the system counts with the host's, as on GH200."""
        return bool(self._attribute(NUMA_CONFIG))

    def problem(self) -> str | None:
        """Why JAX's plugin cannot run on this GPU, if it cannot."""
        cuda, capability = max(_plugin_versions()), (self._attribute(MAJOR), self._attribute(MINOR))
        if capability < (least := LEAST_CAPABILITY.get(cuda, (0, 0))):
            found = "CUDA {} needs compute capability {}.{}, and this GPU has {}.{}.".format(cuda, *least, *capability)
        elif (newest := self._ask("cuDriverGetVersion") // 1000) < cuda:
            found = f"JAX is installed for CUDA {cuda}, and this NVIDIA driver supports up to CUDA {newest}."
        else:
            return None
        older = f"jax[cuda{cuda - 1}]{JAX_VERSIONS}"
        return f"{found} Install '{older}' in the place of `jax[cuda{cuda}]`, or use --device cpu."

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
        like = integers(0)
        return jax.tree.map(lambda values: put_like(values, like) if isinstance(values, np.ndarray) else values, tree)

    def fill(self, target: Any, rows: Sequence[NDArray[Any]]) -> jax.Array:
        """Start copying into the first rows of an idle array. Returns a view of it, which is ready once they are in.

        This is DLPack's way to hand over an array that is still being written: on the stream that JAX names.
        """

        def export(stream: int) -> Any:
            start, step = target.unsafe_buffer_pointer(), target.nbytes // len(target)
            with self._current():
                for number, row in enumerate(rows):
                    ends = ctypes.c_uint64(start + number * step), ctypes.c_void_p(row.ctypes.data)
                    self._call("cuMemcpyHtoDAsync_v2", *ends, ctypes.c_size_t(row.nbytes), ctypes.c_void_p(stream))
            return target.__dlpack__()

        producer = SimpleNamespace(__dlpack__=export, __dlpack_device__=target.__dlpack_device__)
        return put_like(jax.dlpack.from_dlpack(producer), target)

    def get(self, arrays: list[Any]) -> list[Any]:
        """Copy small arrays to the host. `jax.device_get` takes half a millisecond longer, to wake its threads."""
        copies = [np.empty(array.shape, array.dtype) for array in arrays]
        with self._current():
            for array, copy in zip(arrays, copies, strict=True):
                self._read(array, copy)
        return copies

    def read(self, array: Any, target: NDArray[Any]) -> None:
        """Copy an array into host memory of our own, once it is ready. Computation goes on meanwhile."""
        with self._current():
            self._read(array, target)

    def copy_seconds(self, buffer: Buffer, target: int) -> float:
        """The time of the driver's own copy to an address on the GPU."""
        self.pin(buffer)
        with self._current():
            start = time.perf_counter()
            source = ctypes.c_void_p(buffer.ctypes.data)
            self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(target), source, ctypes.c_size_t(buffer.nbytes))
            self._call("cuCtxSynchronize")
            return time.perf_counter() - start

    def _read(self, array: Any, target: NDArray[Any]) -> None:
        source = ctypes.c_uint64(array.block_until_ready().unsafe_buffer_pointer())
        self._call("cuMemcpyDtoH_v2", ctypes.c_void_p(target.ctypes.data), source, ctypes.c_size_t(target.nbytes))

    def _unpin(self, key: int, address: ctypes.c_void_p) -> None:
        self._pinned.remove(key)
        with contextlib.suppress(DriverError), self._current():
            self._call("cuMemHostUnregister", address)

    @functools.cached_property
    def _context(self) -> ctypes.c_void_p:
        """Made on first use, since it takes memory on the GPU."""
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context := ctypes.c_void_p()), self._device)
        return context

    def _attribute(self, number: int) -> int:
        """An attribute that an older driver does not know counts as 0."""
        with contextlib.suppress(DriverError):
            return self._ask("cuDeviceGetAttribute", number, self._device)
        return 0

    def _ask(self, name: str, *arguments: Any) -> int:
        self._call(name, ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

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
def find_driver(ordinal: int) -> Driver | None:
    """NVIDIA's driver for one GPU, or None if there is no such GPU or JAX has no plugin for it."""
    try:
        return Driver(ordinal) if _plugin_versions() else None
    except (OSError, DriverError):
        return None


def _plugin_versions() -> list[int]:
    names = (plugin.name for plugin in metadata.entry_points(group="jax_plugins"))
    return [int(found[1] or 0) for name in names if (found := re.search(r"cuda(\d*)", name))]
