"""Weights that are read together: which ranges of which files, and how the bytes then become a pytree."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from kimi_k3.errors import K3Error
from kimi_k3.kernels import MXFP4, Dense, Int8, Matrix, Window
from kimi_k3.offload.buffers import PAGE, Buffer, page_ceil, share
from kimi_k3.offload.files import File
from kimi_k3.offload.shards import Tensor

MAX_BLOCK_BYTES = 2**31 - 1  # offsets into a buffer are int32


@dataclass(slots=True)
class Extent:
    """Bytes [start, stop) of a file go to `position` in the buffer. `start` and `position` lie on pages."""

    file: File
    start: int
    stop: int
    position: int


class Block:
    def __init__(self, name: str, tree: Any) -> None:
        self.name, self.tree = name, tree
        tensors: list[Tensor] = jax.tree.leaves(tree)
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        # Enough wherever the tensors lie, so that blocks of one kind have one shape and compile once.
        self.capacity = sum(page_ceil(tensor.nbytes) + PAGE for tensor in tensors)
        if self.capacity > MAX_BLOCK_BYTES:
            raise K3Error(f"Part of {name} has {self.nbytes:,} bytes; the limit is {MAX_BLOCK_BYTES:,}.")
        self.extents: list[Extent] = []
        self._positions = {
            tensor: self._place(tensor) for tensor in sorted(tensors, key=lambda t: (id(t.file), t.offset))
        }

    def _place(self, tensor: Tensor) -> int:
        start, last = tensor.offset - tensor.offset % PAGE, self.extents[-1] if self.extents else None
        if last is None or last.file is not tensor.file or start > page_ceil(last.stop):
            last = Extent(tensor.file, start, start, last.position + page_ceil(last.stop - last.start) if last else 0)
            self.extents.append(last)
        last.stop = max(last.stop, tensor.offset + tensor.nbytes)
        return last.position + tensor.offset - last.start

    def bind(self, buffer: Buffer, kernels: str) -> Any:
        """The weights in a filled buffer. Matrices stay where they are; the small vectors are copied out."""
        shared = share(buffer[: self.capacity])

        def vector(tensor: Tensor) -> Array:
            values = buffer[self._positions[tensor] :][: tensor.nbytes].view(tensor.dtype)
            return jax.device_put(values.reshape(tensor.shape).astype(np.float32))

        return self._weights(shared, lambda tensor: _offset(self._positions[tensor], shared.device), vector, kernels)

    def outline(self, kernels: str) -> Any:
        """The shapes of what `bind` returns, which are enough to compile for."""
        shaped = jax.ShapeDtypeStruct
        buffer, offset = shaped((self.capacity,), np.uint8), shaped((), np.int32)
        return self._weights(buffer, lambda _: offset, lambda tensor: shaped(tensor.shape, np.float32), kernels)

    def _weights(
        self, buffer: Any, offset: Callable[[Tensor], Any], vector: Callable[[Tensor], Any], kernels: str
    ) -> Any:
        def window(tensor: Any) -> Window:
            return Window(buffer, offset(tensor), tensor.shape, tensor.dtype)

        def convert(node: Any) -> Any:
            if isinstance(node, Dense):
                return Dense(window(node.values), kernels)
            if isinstance(node, Int8 | MXFP4):
                return type(node)(window(node.codes), window(node.scales), kernels)
            return vector(node)

        return jax.tree.map(convert, self.tree, is_leaf=lambda node: isinstance(node, Matrix))


@functools.lru_cache(maxsize=8192)
def _offset(position: int, device: Any) -> Int[Array, ""]:
    with jax.default_device(device):
        return jax.device_put(np.int32(position))
