"""From the user's choices to the scheduler's settings."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata
from typing import Any

import jax
import numpy as np
import psutil
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.kernels import PLAIN, choose_kernels
from kimi_k3.offload.disk.buffers import trim_heap
from kimi_k3.offload.disk.files import home, make_folder
from kimi_k3.offload.disk.sizes import format_size, parse_size
from kimi_k3.offload.machine import collective
from kimi_k3.offload.machine import limits as machine
from kimi_k3.offload.machine.devices import DEVICES, GPU, open_devices
from kimi_k3.offload.machine.hosts import ALONE, Hosts, connecting, join
from kimi_k3.offload.memory.footprint import COMPILER_BYTES, CUDA_BYTES
from kimi_k3.offload.runner.batch import CHUNK_ROWS
from kimi_k3.offload.runner.expert_parallel import ExpertParallel
from kimi_k3.offload.runner.spec import require_choice

KERNELS = ("auto", "jax")
READ_AHEAD = True
GPU_CHUNK_ROWS = 512  # fewer rows would leave the tensor cores waiting for weights


@dataclass(frozen=True)
class Settings:
    """None of these but the device, the kernels and the number of shares changes a result."""

    device: Any
    kernels: str
    budget_bytes: int
    process_bytes: int
    cache_limit_bytes: int | None
    read_ahead: bool
    gpu: GPU | None = None
    hosts: Hosts = ALONE
    more_devices: tuple[Any, ...] = ()

    @cached_property
    def shares(self) -> ExpertParallel:
        return ExpertParallel(self.hosts, (self.device, *self.more_devices))

    @property
    def runs_ahead(self) -> bool:
        """Whether the host need not wait for each computation. Elsewhere one holds host memory until it ends."""
        return bool(self.gpu and self.gpu.driver)

    @property
    def chunk_rows(self) -> int:
        """Of a prompt."""
        return GPU_CHUNK_ROWS if self.device.platform == "gpu" else CHUNK_ROWS

    @property
    def piece_rows(self) -> int:
        """A prompt's rows meet an expert in pieces of this one shape."""
        return GPU_CHUNK_ROWS if self.device.platform == "gpu" else CHUNK_ROWS // 2

    def in_common(self, fetch_bytes: int) -> "Settings":
        """With the memory of the host that has the least, so that all make the same plans."""
        gpu = self.gpu or GPU()
        own = self.budget_bytes, self.process_bytes + fetch_bytes, gpu.budget_bytes or 0, gpu.reserved_bytes
        budgets, processes, gpu_budgets, reserved = zip(*self.hosts.tell(own), strict=True)
        gpu = replace(gpu, budget_bytes=gpu.budget_bytes and min(gpu_budgets), reserved_bytes=max(reserved))
        return replace(self, budget_bytes=min(budgets), process_bytes=max(processes), gpu=self.gpu and gpu)


def make_settings(
    memory: str | int | None = None,
    expert_cache: str | int | None = None,
    kernels: str = "auto",
    device: str = "auto",
    read_ahead: bool = READ_AHEAD,
    device_memory: str | int | None = None,
    devices: int = 1,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> Settings:
    """Call this once the checkpoint is open: what the process holds by then counts against the budget."""
    require_choice("kernels", kernels, KERNELS)
    require_choice("device", device, DEVICES)
    if read_ahead not in (True, False):
        raise K3Error(f"read_ahead must be True or False, not {read_ahead!r}.")
    budget_bytes = machine.default_budget() if memory is None else parse_size(memory)
    if budget_bytes > (total := psutil.virtual_memory().total):
        logging.warning("--memory is more than this machine's %s. A large model would page.", format_size(total))
    gpu_bytes, cache_bytes = (None if size is None else parse_size(size) for size in (device_memory, expert_cache))
    joined = join(coordinator, num_processes, process_id)
    (chosen, *others), gpu = open_devices(device, gpu_bytes, devices)
    _keep_compilations()
    trim_heap()
    settings = Settings(
        device=chosen,
        kernels=PLAIN if kernels == "jax" else choose_kernels(chosen.platform),
        budget_bytes=budget_bytes,
        process_bytes=machine.resident_bytes() + COMPILER_BYTES + CUDA_BYTES * (chosen.platform == "gpu"),
        cache_limit_bytes=cache_bytes,
        read_ahead=read_ahead,
        gpu=gpu,
        hosts=Hosts(jax.process_index("cpu"), jax.process_count("cpu")) if joined else ALONE,
        more_devices=tuple(others),
    )
    if settings.hosts.count > 1:
        facts = {package: metadata.version(package) for package in ("kimi-k3-jax", "jax")}
        facts |= {"device": chosen.device_kind, "kernels": settings.kernels}
        with connecting():  # now, since at their first collective the devices do not wait long for one another
            settings.hosts.agree(facts | {"devices": devices, "expert_cache": [cache_bytes]})
            settings.shares.meet(collective.gather, [np.zeros(1, np.int32)] * devices)
    return settings


def join_first(machine: dict[str, Any]) -> None:
    """Before anything that may fail on one host alone: then the others hear of it."""
    if machine.get("coordinator"):
        make_settings(**machine)


def _keep_compilations() -> None:
    """Turn on JAX's persistent cache, unless the user has one or there is nowhere to write it."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder = make_folder(home() / "compiled")
    except K3Error:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
