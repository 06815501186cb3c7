"""Weights that are read together: which ranges of which files, and how the bytes then become a pytree."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Int, UInt8
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.kernels import Kernels, Matrix, Window, with_kernels
from kimi_k3.kernels.formats import STATIC, in_arrays, take_rows
from kimi_k3.offload.checkpoint.shards import Padded, Tensor
from kimi_k3.offload.disk.buffers import PAGE, Buffer, integers, page_ceil, share
from kimi_k3.offload.disk.files import File

MAX_BLOCK_BYTES = 2**31 - 1  # offsets into a buffer are int32

Bind = Callable[["Block", Buffer], Any]  # turns a block's filled buffer into what its cache holds


@dataclass(slots=True)
class Extent:
    """Bytes [start, stop) of a file go to `position` in the buffer. Both have the same offset within a page."""

    file: File
    start: int
    stop: int
    position: int


@register_dataclass
@dataclass(frozen=True)
class Packed:
    """An expert as two arrays, since each array adds to the time of a copy and of a call. A stage unpacks it."""

    buffer: UInt8[Array, "bytes"]
    offsets: Int[Array, "tensors"]
    layout: Any = field(metadata=STATIC)  # the structure of the tree, and each tensor's shape and type
    kernels: Kernels = field(metadata=STATIC)

    def unpack(self) -> Any:
        structure, forms = self.layout
        windows = [Window(self.buffer, self.offsets[place], *form) for place, form in enumerate(forms)]
        return with_kernels(structure.unflatten(windows), self.kernels)


class Block:
    def __init__(self, name: str, tree: Any, part: Any = None) -> None:
        """With a `part` of the tree, it has only those tensors, which lie where they do in the whole one's buffer."""
        self.name, self.tree = name, tree if part is None else part
        self.nbytes = sum(tensor.stored_bytes for tensor in jax.tree.leaves(self.tree))
        tensors: list[Tensor] = jax.tree.leaves(tree)
        # This is enough for any alignment of the tensors, so that blocks of one kind have one shape and compile once.
        self.capacity = sum(page_ceil(tensor.nbytes) + PAGE for tensor in tensors)
        if self.capacity > MAX_BLOCK_BYTES:
            raise K3Error(f"Part of {name} has {self.nbytes:,} bytes; the limit is {MAX_BLOCK_BYTES:,}.")
        self.extents: list[Extent] = []
        self._used_bytes = 0  # of the buffer
        self._padded = [tensor for tensor in jax.tree.leaves(self.tree) if isinstance(tensor, Padded)]
        in_file_order = sorted(tensors, key=lambda tensor: (id(tensor.file), tensor.offset))
        self._positions = {tensor: self._place(tensor) for tensor in in_file_order}

    def _place(self, tensor: Tensor) -> int:
        lead, last = tensor.offset % PAGE, self.extents[-1] if self.extents else None
        is_near = last is not None and last.file is tensor.file and tensor.offset - lead <= page_ceil(last.stop)
        if last is None or not is_near or self._used_bytes > last.position + last.stop - last.start:  # after padding
            last = Extent(tensor.file, tensor.offset, tensor.offset, page_ceil(self._used_bytes) + lead)
            self.extents.append(last)
        position = last.position + tensor.offset - last.start
        last.stop = max(last.stop, tensor.offset + tensor.stored_bytes)
        self._used_bytes = max(self._used_bytes, position + tensor.nbytes)
        return position

    def _fill_padding(self, buffer: Buffer) -> None:
        """After the reads, which take whole pages."""
        for tensor in self._padded:
            self._view(buffer, tensor)[tensor.stored.shape[0] :] = tensor.fill

    def part(self, **left_out: None) -> "Block":
        """Without those fields of its tree."""
        return Block(self.name, self.tree, replace(self.tree, **left_out))

    @cached_property
    def without_shared(self) -> "Block":
        return self.part(shared=None)

    def count_weights(self) -> int:
        """Of its matrices."""
        nodes = jax.tree.leaves(self.tree, is_leaf=lambda node: isinstance(node, Matrix))
        return sum(math.prod(node.shape) for node in nodes if isinstance(node, Matrix))

    def on_disk(self) -> bool:
        return all(extent.file.has(extent.start, extent.stop) for extent in self.extents)

    def bind(self, buffer: Buffer, kernels: Kernels) -> Any:
        """The weights in a filled buffer. Matrices stay where they are; the small vectors are copied out."""
        self._fill_padding(buffer)
        whole = share(buffer[: self.capacity])

        def window(tensor: Tensor) -> Window:
            return Window(whole, integers(self._positions[tensor]), tensor.shape, tensor.dtype)

        def convert(node: Any) -> Any:
            if isinstance(node, Matrix):
                return replace(jax.tree.map(window, node), kernels=kernels)
            return jax.device_put(self._view(buffer, node).astype(np.float32))

        return jax.tree.map(convert, self.tree, is_leaf=lambda node: isinstance(node, Matrix))

    def views(self, buffer: Buffer) -> Any:
        """The tensors in a filled buffer, as NumPy's arrays. Nothing is copied."""
        self._fill_padding(buffer)
        return jax.tree.map(partial(self._view, buffer), self.tree)

    def runs(self, buffer: Buffer) -> list[Buffer]:
        """The parts of a filled buffer that hold its tensors. A few large copies take the host less time than many."""
        self._fill_padding(buffer)
        return [buffer[start:stop] for start, stop in self._runs[0]]

    def from_runs(self, runs: list[UInt8[Array, "bytes"]], kernels: Kernels) -> Any:
        """The weights on a GPU, each tensor an array of its own."""
        return _cut_out(runs, self._runs[1], kernels)

    def pack(self, whole: UInt8[Array, "bytes"], kernels: Kernels) -> Packed:
        """An expert as a `Packed`, given its filled buffer on the device."""
        offsets, layout = self._packing
        return Packed(whole, integers(offsets), layout, kernels)

    @cached_property
    def _packing(self) -> tuple[tuple[int, ...], Any]:
        tensors, structure = jax.tree.flatten(self.tree)
        forms = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        return tuple(self._positions[tensor] for tensor in tensors), (structure, forms)

    @cached_property
    def _runs(self) -> tuple[list[list[int]], Any]:
        tensors, structure = jax.tree.flatten(self.tree)
        runs, places = list[list[int]](), {}
        for tensor in sorted(tensors, key=self._positions.__getitem__):
            if (start := self._positions[tensor]) != (runs[-1][1] if runs else None):
                runs.append([start, start])
            places[tensor], runs[-1][1] = (len(runs) - 1, start - runs[-1][0]), start + tensor.nbytes
        return runs, (structure, tuple((*places[tensor], tensor.shape, tensor.dtype) for tensor in tensors))

    def _view(self, buffer: Buffer, tensor: Tensor) -> NDArray[Any]:
        return buffer[self._positions[tensor] :][: tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)


@partial(jax.jit, static_argnames="layout")
def _cut_out(runs: list[UInt8[Array, "bytes"]], layout: Any, kernels: Kernels) -> Any:
    structure, places = layout
    windows = [Window(runs[run], start, shape, dtype) for run, start, shape, dtype in places]

    def convert(node: Any) -> Any:
        if isinstance(node, Matrix):
            return replace(in_arrays(node), kernels=kernels)
        return take_rows(node, 0, node.shape[0]).astype(np.float32)

    return jax.tree.map(convert, structure.unflatten(windows), is_leaf=lambda node: isinstance(node, Matrix | Window))
