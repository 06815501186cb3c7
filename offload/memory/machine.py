"""A machine as the memory plan sees it. It holds no device, so it may describe one that is somewhere else."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.machine.packing import Packing
from kimi_k3.offload.machine.settings import CHUNK_ROWS, GROUP_ROWS, Settings
from kimi_k3.offload.memory.claims import NOTHING, Bytes


class GPUMemory(NamedTuple):
    budget_bytes: int | None = None  # None if it shares the host's memory, as Apple's does
    reserved_bytes: int = 0  # by the driver and by JAX


@dataclass(frozen=True)
class Machine:
    """The bytes are those of one process."""

    backend: Backend
    budget_bytes: int
    process_bytes: int = 0  # what the process needs before it holds any weight
    cache_limit_bytes: int | None = None
    gpu: GPUMemory | None = None
    chunk_rows: int = CHUNK_ROWS  # of a prompt
    group_rows: int = GROUP_ROWS
    runs_ahead: bool = False  # whether the host may queue work without waiting, as it may for an NVIDIA GPU
    devices: int = 1  # of each process
    processes: int = 1
    cpu_share: CPUShare = NO_SHARE
    is_default_budget: bool = False
    other_models: Bytes = NOTHING  # what the other open models have planned

    @classmethod
    def of(cls, settings: Settings) -> Self:
        gpu = settings.gpu
        return cls(
            backend=settings.backend,
            budget_bytes=settings.budget_bytes,
            process_bytes=settings.process_bytes,
            cache_limit_bytes=settings.cache_limit_bytes,
            gpu=GPUMemory(gpu.budget_bytes, gpu.reserved_bytes) if gpu else None,
            chunk_rows=settings.chunk_rows,
            group_rows=settings.group_rows,
            runs_ahead=settings.runs_ahead,
            devices=len(settings.devices),
            processes=settings.hosts.count,
            cpu_share=settings.cpu_share,
            is_default_budget=settings.is_default_budget,
        )

    @property
    def ranks(self) -> int:
        """The devices that share the experts."""
        return self.processes * self.devices

    @property
    def can_offload(self) -> bool:
        """Whether a prompt's streams and a sequence's state can wait in host memory, when a GPU has no room."""
        return self.runs_ahead and self.devices == 1

    def packing(self, backend: Backend | None = None) -> Packing:
        """Of prompts' chunks, on its own back end or on an arm's."""
        return (backend or self.backend).packing(self.chunk_rows, self.group_rows)

    def scaled(self, factor: int) -> Self:
        """With so many times the memory, on the host and on any GPU."""
        gpu = self.gpu
        if gpu and gpu.budget_bytes:
            gpu = gpu._replace(budget_bytes=factor * gpu.budget_bytes)
        return replace(self, budget_bytes=factor * self.budget_bytes, gpu=gpu)
