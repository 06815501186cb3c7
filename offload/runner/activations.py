"""Where each group's `Carry` waits between the stages that use it: on its device, or in host memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.layer import Carry
from kimi_k3.offload.backends.pools import get_rows
from kimi_k3.offload.disk.buffers import allocate, integers
from kimi_k3.offload.machine.cuda import Driver
from kimi_k3.offload.memory.footprint import LEAVING_GROUPS, stream_bytes
from kimi_k3.offload.runner.groups import Group

Value = TypeVar("Value")


class Activations:
    """Every carry stays on its device."""

    def __init__(self) -> None:
        self._carries: dict[Group, Carry] = {}

    def __getitem__(self, group: Group) -> Carry:
        """Its arrays may be NumPy's."""
        return self._carries[group]

    def put(self, group: Group, carry: Carry, banked: int | None = None) -> None:
        """Within a `visit`. After a group's first carry, only the entry `banked` of its bank may have changed."""
        self._carries[group] = carry

    def end_layer(self, group: Group, stream: Stream) -> None:
        """`put` the result of a layer's second half, which ran `without_bank`."""
        carry = self[group]
        self.put(group, Carry(replace(stream, bank=carry.stream.bank), carry.mlp_in))

    def visit(self, values: Iterable[Value]) -> Iterator[Value]:
        """Bring each group's value to the device in turn. Iterate to the end, which waits for what was `put`."""
        return iter(values)

    def clear(self) -> None:
        self._carries.clear()


class OffloadedActivations(Activations):
    """The first groups stay on the GPU, as many as have room. The others wait in pinned buffers."""

    def __init__(self, config: Config, driver: Driver, room_bytes: int) -> None:
        super().__init__()
        self._config = config
        self._driver = driver
        self._room_bytes = room_bytes
        self._buffers: dict[Group, list[NDArray[Any]]] = {}  # of the groups that leave, each [rows, width]
        self._leaving: deque[Future[None]] = deque()

    def visit(self, values: Iterable[Value]) -> Iterator[Value]:
        """The next group's arrays come while this one's stages run, and another thread takes the last one's away."""
        with ThreadPoolExecutor(1, "kimi-k3-offload") as self._thread:
            arrived: list[Value] = []
            for value in values:
                arrived.append(self._driver.put(value))
                if len(arrived) > 1:
                    yield arrived.pop(0)
            while arrived:
                yield arrived.pop()
            while self._leaving:
                self._leaving.popleft().result()

    def put(self, group: Group, carry: Carry, banked: int | None = None) -> None:
        is_first = group not in self._carries
        if is_first:
            self._decide(group)
        if group not in self._buffers:
            super().put(group, carry)
            return
        copies: list[tuple[Any, NDArray[Any]]] = []
        bank: Any
        if is_first:
            bank = self._allocate(carry.stream.bank)
            copies.append((carry.stream.bank, bank))
        else:
            bank = self[group].stream.bank
            if banked is not None:
                copies.append((get_rows(carry.stream.bank, integers(banked), 1), bank[banked : banked + 1]))
        carry = carry._replace(stream=replace(carry.stream, bank=bank))
        in_use = set(map(id, jax.tree.leaves(carry)))
        free = [buffer for buffer in self._buffers[group] if id(buffer) not in in_use]

        def moved(array: Any) -> Any:
            if isinstance(array, np.ndarray) or not array.ndim:
                return array
            if not free:
                free.append(self._allocate(array))
                self._buffers[group] += free
            copies.append((array, free.pop()))
            return copies[-1][1]

        super().put(group, jax.tree.map(moved, carry))
        self._leaving.append(self._thread.submit(self._read, copies))
        while len(self._leaving) > LEAVING_GROUPS:
            self._leaving.popleft().result()

    def clear(self) -> None:
        super().clear()
        self._buffers.clear()

    def _decide(self, group: Group) -> None:
        size = stream_bytes(self._config, group.rows, group.spec.dtype.itemsize)
        if size <= self._room_bytes or group.is_decoding:
            self._room_bytes -= size
        else:
            self._buffers[group] = []

    def _allocate(self, like: Any) -> NDArray[Any]:
        buffer = allocate(max(1, like.nbytes))  # a model without AttnRes has an empty bank
        self._driver.pin(buffer)
        return buffer[: like.nbytes].view(like.dtype).reshape(like.shape)

    def _read(self, copies: list[tuple[Any, NDArray[Any]]]) -> None:
        while copies:
            self._driver.read(*copies.pop())
