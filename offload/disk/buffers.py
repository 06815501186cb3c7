"""Page-aligned host memory: uncached reads need it, and JAX's CPU back end shares it without a copy."""

import contextlib
import ctypes
import functools
import mmap
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, UInt8
from numpy.typing import NDArray

from kimi_k3.offload.disk import numa

PAGE = 4096

Buffer = NDArray[np.uint8]


def page_ceil(size: int) -> int:
    return size + -size % PAGE


def allocate(size: int) -> Buffer:
    """A buffer that takes memory only as it is filled, and gives it back to the system when dropped."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and optional there
        region.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(region, np.uint8)
    if nodes := numa.spread_nodes():
        numa.spread(buffer.ctypes.data, size, nodes)
    return buffer


def share(buffer: Buffer) -> UInt8[Array, "bytes"]:
    """The buffer as a JAX array. It must not be refilled until every computation on that array has finished."""
    return jax.device_put(buffer)


def integers(value: int | tuple[Any, ...]) -> Int[Array, "..."]:
    """A cached int32 array on the current device. A Python number would be copied there on every call."""
    return _integers(value, jax.config.jax_default_device)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=8192)
def _integers(value: int | tuple[Any, ...], device: Any) -> Int[Array, "..."]:
    return jax.device_put(np.array(value, np.int32))


def trim_heap() -> None:
    """Hand freed activations back to the system; glibc would keep them, and they would count against the budget."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def drop_shared() -> None:
    """Free the buffers whose shared arrays are gone. JAX keeps its references to them until it is next called."""
    jax.device_put(np.zeros(1, np.uint8))
