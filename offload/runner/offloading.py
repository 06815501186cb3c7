"""Activations that wait in host memory between the stages that use them, when the GPU's memory is full."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.disk.buffers import allocate, integers
from kimi_k3.offload.machine.cuda import Driver
from kimi_k3.offload.memory.footprint import LEAVING_GROUPS, stream_bytes
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.groups import Group

STREAM = ("total", "bank")
Arrays = dict[str, Any]  # by name: those of the STREAM, `mlp_in` and `shared_out`


class Activations:
    """Every group's activations stay on its device."""

    def visit(
        self, groups: list[Group], reads: Sequence[str] = (), writes: Sequence[str] = (), banked: int | None = None
    ) -> Iterator[Group]:
        """Each group in turn, for stages that read and write those of its arrays, and that entry of its bank."""
        return iter(groups)


class OffloadedActivations(Activations):
    """The first groups stay on the GPU, as many as have room. Between visits, the others' arrays are NumPy's."""

    def __init__(self, config: Config, driver: Driver, room_bytes: int) -> None:
        self._config, self._driver, self._room_bytes = config, driver, room_bytes
        self._homes: dict[Group, Arrays] = {}

    def visit(
        self, groups: list[Group], reads: Sequence[str] = (), writes: Sequence[str] = (), banked: int | None = None
    ) -> Iterator[Group]:
        """The next group's arrays come while this one's stages run, and another thread takes the last one's away."""
        leaving: deque[Future[None]] = deque()
        coming = ({name: _get(g, name) for name in reads if self._home(g)} for g in groups)
        arriving = self._driver.put(next(coming, {}))
        with ThreadPoolExecutor(1, "kimi-k3-offload") as thread:
            for group in groups:
                arrived, arriving = arriving, self._driver.put(next(coming, {}))
                if not (home := self._home(group)):
                    yield group
                    continue
                before = {name: _get(group, name) for name in arrived}
                if "total" in reads and "bank" not in reads:  # a stage would copy it only to hand it back
                    before["bank"], arrived["bank"] = group.stream.bank, group.stream.bank[:0]
                _set(group, arrived)
                yield group
                if group.previous_mlp_in is home["mlp_in"]:
                    home["mlp_in"], home["spare"] = home["spare"], home["mlp_in"]
                copies = [(_get(group, name), home[name]) for name in writes]
                if banked is not None:
                    copies.append((stages.get_rows(group.stream.bank, integers(banked), 1), home["bank"][banked:][:1]))
                leaving += (thread.submit(self._driver.read, *copy) for copy in copies)
                kept = {name: own for name, own in before.items() if _get(group, name) is not None}
                _set(group, kept | {name: home[name] for name in writes})
                while len(leaving) > LEAVING_GROUPS * len(copies):
                    leaving.popleft().result()
            for copy in leaving:
                copy.result()

    def _home(self, group: Group) -> Arrays:
        """Its buffers in host memory; none if it stays on the GPU."""
        if group not in self._homes:
            size = stream_bytes(self._config, group.rows, group.spec.dtype.itemsize)
            stays = size <= self._room_bytes or group.is_decoding
            self._homes[group] = {} if stays else self._allocate(group)
            self._room_bytes -= size * stays
        return self._homes[group]

    def _allocate(self, group: Group) -> dict[str, NDArray[Any]]:
        names = ["total", "mlp_in", "shared_out", *["spare"] * group.captures("lookahead_ids")]
        shape = len(names) + self._config.bank_size, group.rows, self._config.width
        self._driver.pin(buffer := allocate(int(np.prod(shape)) * group.spec.dtype.itemsize))
        planes = buffer.view(group.spec.dtype).reshape(shape)
        return dict(zip(names, planes, strict=False)) | {"bank": planes[len(names) :]}


def _get(group: Group, name: str) -> Any:
    return getattr(group.stream if name in STREAM else group, name)


def _set(group: Group, arrays: Arrays) -> None:
    if of_stream := {name: own for name, own in arrays.items() if name in STREAM}:
        group.stream = replace(group.stream, **of_stream)
    vars(group).update({name: own for name, own in arrays.items() if name not in STREAM})
