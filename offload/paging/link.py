"""Copying blocks from host memory to the GPU, and states both ways."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kimi_k3.kernels import Kernels
from kimi_k3.offload.backends.cpu import HostExpert
from kimi_k3.offload.checkpoint.blocks import Block, Packed
from kimi_k3.offload.disk.buffers import Buffer
from kimi_k3.offload.machine.cuda import Copies, Copy, Driver
from kimi_k3.offload.paging.traffic import Traffic


@dataclass
class Staged:
    """What the host's tiers hold in the place of weights, when a GPU computes."""

    block: Block
    buffer: Buffer

    @functools.cached_property
    def on_cpu(self) -> HostExpert:
        """An expert for the CPU's kernels, where it lies."""
        weights = self.block.views(self.buffer)
        return HostExpert(weights.gate, weights.up, weights.down)


class Link:
    def __init__(self, driver: Driver | None, traffic: Traffic, kernels: Kernels) -> None:
        self.driver = driver
        self._traffic = traffic
        self._kernels = kernels
        self._states: Copies | None = None  # the latest that were sent to the GPU
        self.put = driver.put if driver else _put_private

    def send(self, staged: Staged, reused: bool) -> Callable[[], Any]:
        """Start the copy of a block. If the buffer is about to be `reused`, finish it too.

        A copy waits for all that was computed before it was asked for, so ask early. What is computed after the
        returned function has given the weights waits for the copy, so call that late.
        """
        self._prepare(staged)
        runs = self.put(staged.block.runs(staged.buffer))
        return functools.partial(staged.block.from_runs, jax.block_until_ready(runs) if reused else runs, self._kernels)

    def send_experts(self, experts: Sequence[Staged]) -> list[Packed]:
        """Start the copies of several experts."""
        for staged in experts:
            self._prepare(staged)
        copies = self.put([staged.buffer[: staged.block.capacity] for staged in experts])
        return [staged.block.pack(copy, self._kernels) for staged, copy in zip(experts, copies, strict=True)]

    def copy_states(self, copies: list[Copy], to_gpu: bool) -> Copies:
        assert self.driver
        self._traffic.state_link_bytes += sum(size for copy in copies for _, _, size in copy.pieces)
        started = self.driver.start_copies(copies, to_gpu)
        self._states = started if to_gpu else self._states
        return started

    @property
    def is_bringing_states(self) -> bool:
        return bool(self._states and not self._states.are_done())

    def _prepare(self, staged: Staged) -> None:
        if self.driver:
            self.driver.pin(staged.buffer)
        self._traffic.link_bytes += staged.block.nbytes


def _put_private(tree: Any) -> Any:
    """Copy first: a back end that computes in host memory may go on using the very memory that it is given."""
    return jax.device_put(jax.tree.map(np.array, tree))
