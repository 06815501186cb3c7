"""What JAX does not offer of NVIDIA's driver: facts about a GPU, pinning memory that we own, and quick copies."""

import contextlib
import functools
import importlib
import re
import time
import weakref
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import logging
from numpy.typing import NDArray

from kimi_k3.compat import put_like
from kimi_k3.offload.disk.buffers import Buffer, integers

JAX_VERSIONS = ">=0.10,!=0.11.0,!=0.11.1,<=0.11.2"  # those of the `cuda` extra
LEAST_CAPABILITY = {13: (7, 5)}  # for each major version of CUDA that has dropped GPUs which JAX still supports


class DriverError(Exception):
    pass


class Copy(NamedTuple):
    """Pieces of an array on the GPU."""

    array: Any
    pieces: list[tuple[int, int, int]]  # each one's offset in the array, its address in pinned memory, and its bytes


class Copies(NamedTuple):
    """That are under way. Their arrays and their host memory must be left alone until `wait` has returned."""

    wait: Callable[[], object]
    are_done: Callable[[], bool]


class Driver:
    """One of the visible GPUs, through its primary context, which JAX uses too."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = importlib.import_module("cuda.bindings.driver")  # only Linux has it, and only a GPU needs it
        self._pinned = set[int]()
        _checked(self._cuda.cuInit, 0)
        self.count: int = _checked(self._cuda.cuDeviceGetCount)
        self._device = _checked(self._cuda.cuDeviceGet, ordinal)

    @property
    def is_integrated(self) -> bool:
        """Whether the GPU and the host have one memory between them, as on GB10 and Jetson."""
        return bool(self._attribute("INTEGRATED"))

    @property
    def is_numa_node(self) -> bool:
        """Whether the GPU has memory of its own that the system counts with the host's, as on GH200."""
        return bool(self._attribute("NUMA_CONFIG"))

    def problem(self) -> str | None:
        """Why JAX's plugin cannot run on this GPU, if it cannot."""
        cuda = max(_plugin_versions())
        capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < (least := LEAST_CAPABILITY.get(cuda, (0, 0))):
            found = "CUDA {} needs compute capability {}.{}, and this GPU has {}.{}.".format(cuda, *least, *capability)
        elif (newest := _checked(self._cuda.cuDriverGetVersion) // 1000) < cuda:
            found = f"JAX is installed for CUDA {cuda}, and this NVIDIA driver supports up to CUDA {newest}."
        else:
            return None
        older = f"jax[cuda{cuda - 1}]{JAX_VERSIONS}"
        return f"{found} Install '{older}' in the place of `jax[cuda{cuda}]`, or use --device cpu."

    def memory_bytes(self) -> tuple[int, int]:
        """The GPU's free memory, and its total."""
        with self._current():
            return _checked(self._cuda.cuMemGetInfo)

    def pin(self, buffer: Buffer) -> None:
        """Page-lock a buffer for as long as it lives, so that the GPU can copy from it directly."""
        if id(buffer) in self._pinned:
            return
        self._pinned.add(id(buffer))
        address = buffer.ctypes.data
        try:
            with self._current():
                _checked(self._cuda.cuMemHostRegister, address, buffer.nbytes, self._cuda.CU_MEMHOSTREGISTER_PORTABLE)
        except DriverError as error:
            logging.log_first_n(logging.WARNING, "Memory is not pinned, so copies to the GPU are slower: %s.", 1, error)
        weakref.finalize(buffer, self._unpin, id(buffer), address).atexit = False

    def put(self, tree: Any) -> Any:
        """Copy its NumPy arrays. From a pinned buffer JAX does that at the link's rate, some time after it is asked."""
        like = integers(0)
        return jax.tree.map(lambda values: put_like(values, like) if isinstance(values, np.ndarray) else values, tree)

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

    def start_copies(self, copies: list[Copy], to_gpu: bool) -> Copies:
        """Once their arrays are ready. Each direction has a stream of its own, so nothing else waits for them.

        A copy to the GPU changes its array, which nothing else may know of.
        """
        cuda = self._cuda
        copy = cuda.cuMemcpyHtoDAsync if to_gpu else cuda.cuMemcpyDtoHAsync
        with self._current():
            stream = self._streams[to_gpu]
            for array, pieces in copies:
                start = array.block_until_ready().unsafe_buffer_pointer()
                for offset, address, size in pieces:
                    ends = (start + offset, address) if to_gpu else (address, start + offset)
                    _checked(copy, *ends, size, stream)
            event = _checked(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            _checked(cuda.cuEventRecord, event, stream)
        started = Copies(lambda: _checked(cuda.cuEventSynchronize, event), lambda: not cuda.cuEventQuery(event)[0])
        weakref.finalize(started.wait, cuda.cuEventDestroy, event).atexit = False
        return started

    def copy_seconds(self, buffer: Buffer, target: int) -> float:
        """The time of the driver's own copy to an address on the GPU."""
        self.pin(buffer)
        with self._current():
            start = time.perf_counter()
            _checked(self._cuda.cuMemcpyHtoD, target, buffer.ctypes.data, buffer.nbytes)
            _checked(self._cuda.cuCtxSynchronize)
            return time.perf_counter() - start

    def _read(self, array: Any, target: NDArray[Any]) -> None:
        source = array.block_until_ready().unsafe_buffer_pointer()
        _checked(self._cuda.cuMemcpyDtoH, target.ctypes.data, source, target.nbytes)

    def _unpin(self, key: int, address: int) -> None:
        self._pinned.remove(key)
        with contextlib.suppress(DriverError), self._current():
            _checked(self._cuda.cuMemHostUnregister, address)

    @functools.cached_property
    def _context(self) -> Any:
        """Made on first use, since it takes memory on the GPU."""
        return _checked(self._cuda.cuDevicePrimaryCtxRetain, self._device)

    @functools.cached_property
    def _streams(self) -> dict[bool, Any]:
        flags = self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
        return {to_gpu: _checked(self._cuda.cuStreamCreate, flags) for to_gpu in (False, True)}

    def _attribute(self, name: str) -> int:
        """An attribute that an older driver does not know counts as 0."""
        attribute = getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        with contextlib.suppress(DriverError):
            return _checked(self._cuda.cuDeviceGetAttribute, attribute, self._device)
        return 0

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _checked(self._cuda.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _checked(self._cuda.cuCtxPopCurrent)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Each of the driver's functions returns a status, and then its results."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # there is no driver, or it lacks the function
        raise DriverError(str(error)) from error
    if status:
        raise DriverError(f"{function.__name__} gave {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


@functools.cache
def find_driver(ordinal: int) -> Driver | None:
    """NVIDIA's driver for one GPU, or None if there is no such GPU or JAX has no plugin for it."""
    try:
        return Driver(ordinal) if _plugin_versions() else None
    except DriverError:
        return None


def _plugin_versions() -> list[int]:
    names = (plugin.name for plugin in metadata.entry_points(group="jax_plugins"))
    return [int(found[1] or 0) for name in names if (found := re.search(r"cuda(\d*)", name))]
