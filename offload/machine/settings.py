"""Where a model runs, and how much memory it may use."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.machine.devices import GPU, open_device
from kimi_k3.offload.machine.expert_parallel import ExpertParallel
from kimi_k3.offload.machine.hosts import ALONE, Hosts
from kimi_k3.offload.machine.limits import peak_resident_bytes

CHUNK_ROWS = 128
GPU_CHUNK_ROWS = 512  # fewer rows would leave the tensor cores waiting for weights
GROUP_ROWS = 512
LARGE_GROUP_ROWS = 2048  # on a GPU that can spare their workspace
LARGE_GPU_BYTES = 20 * 10**9


@dataclass(frozen=True)
class Settings:
    """Of these, only the kind of device, the number of devices, the back end and the CPU's share change a result."""

    devices: tuple[Any, ...]  # of this process
    backend: Backend
    budget_bytes: int
    process_bytes: int  # what the process needs before it holds any weight
    cache_limit_bytes: int | None
    read_ahead: bool
    gpu: GPU | None = None
    hosts: Hosts = ALONE
    is_default_budget: bool = False
    threads: int = 1  # that compute on the CPU
    cpu_share: CPUShare = NO_SHARE

    @property
    def device(self) -> Any:
        return self.devices[0]

    @property
    def platform(self) -> str:
        """JAX's name for the kind of device, which may be one that is only planned for."""
        return "gpu" if self.gpu and self.gpu.flops else self.device.platform

    @property
    def idle_cores(self) -> int:
        """Those that have no arithmetic to do."""
        return self.threads if self.gpu and not self.cpu_share else 0

    @cached_property
    def cpu(self) -> Any:
        return open_device("cpu", None)[0]

    def fetch(self, arrays: list[Any]) -> list[Any]:
        """Copy small arrays to the host, by the quickest way."""
        if not self.gpu:
            return [np.asarray(array) for array in arrays]
        driver = self.gpu.driver if len(self.devices) == 1 else None
        return driver.get(arrays) if driver else jax.device_get(arrays)

    @cached_property
    def parallel(self) -> ExpertParallel:
        return ExpertParallel(self.hosts, self.devices)

    @property
    def runs_ahead(self) -> bool:
        """Whether the host may queue work without waiting. Except on an NVIDIA GPU, queued work holds host memory."""
        return bool(self.gpu and (self.gpu.driver or self.gpu.flops))

    @property
    def chunk_rows(self) -> int:
        """The most tokens of a prompt's chunk."""
        return GPU_CHUNK_ROWS if self.platform == "gpu" else CHUNK_ROWS

    @property
    def group_rows(self) -> int:
        """The most rows of a group of prompts' chunks."""
        is_large = self.gpu and (self.gpu.budget_bytes or 0) >= LARGE_GPU_BYTES
        return LARGE_GROUP_ROWS if is_large else GROUP_ROWS

    @property
    def piece_rows(self) -> int:
        """In plain JAX, an expert is applied to a prompt's rows in pieces of this many."""
        return GPU_CHUNK_ROWS if self.platform == "gpu" else CHUNK_ROWS // 2

    def peak_bytes(self) -> tuple[int, int | None]:
        """The most that the process has held, and the most that JAX's arrays have taken of an NVIDIA GPU."""
        return peak_resident_bytes(), self.gpu.peak_bytes(self.device) if self.gpu else None

    def in_common(self, fetch_bytes: int) -> "Settings":
        """With the memory of the host that has the least, so that all hosts make the same plans."""
        gpu = self.gpu or GPU()
        own = self.budget_bytes, self.process_bytes + fetch_bytes, gpu.budget_bytes or 0, gpu.reserved_bytes
        budgets, processes, gpu_budgets, reserved = zip(*self.hosts.tell(own), strict=True)
        gpu = replace(gpu, budget_bytes=gpu.budget_bytes and min(gpu_budgets), reserved_bytes=max(reserved))
        return replace(self, budget_bytes=min(budgets), process_bytes=max(processes), gpu=self.gpu and gpu)
