"""From a user's options for the machine to `Settings`."""

import inspect
from dataclasses import replace
from importlib import metadata
from typing import Any

import jax
import psutil
from absl import logging

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.kernels import Kernels, library
from kimi_k3.offload.backends import PLAIN_JAX, choose_backend, cpu
from kimi_k3.offload.disk.buffers import trim_heap
from kimi_k3.offload.disk.sizes import format_size, parse_size
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.compilation import keep_compilations
from kimi_k3.offload.machine.cpu_share import SPLITS, CPUShare
from kimi_k3.offload.machine.devices import DEVICES, integrated_arena_bytes, open_devices
from kimi_k3.offload.machine.hosts import ALONE, Hosts, join
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.claims import claimed
from kimi_k3.offload.memory.footprint import COMPILER_BYTES, CUDA_BYTES, THREAD_BYTES
from kimi_k3.offload.runner.spec import require_choice

KERNELS = ("auto", "jax")
READ_AHEAD = True
CPU_OPTIONS = ("cpu_experts", "cpu_shared_experts", "cpu_split")
LINK_THREADS = 2  # that keep the link and the GPU busy through a large batch's step, and so want cores of their own


@checked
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
    threads: int | None = None,
    cpu_experts: float = 0.0,
    cpu_shared_experts: bool = False,
    cpu_split: str = SPLITS[0],
) -> Settings:
    """Call this once the checkpoint is open: what the process holds by then counts against the budget."""
    require_choice("kernels", kernels, KERNELS)
    require_choice("device", device, DEVICES)
    if read_ahead not in (True, False):
        raise K3Error(f"read_ahead must be True or False, not {read_ahead!r}.")
    _, held = claimed()  # other open models' weights are left out here, and counted by each plan
    budget_bytes = limits.default_budget(held.host, -integrated_arena_bytes()) if memory is None else parse_size(memory)
    if budget_bytes > (total := psutil.virtual_memory().total):
        logging.warning("--memory is more than this machine's %s. A large model would page.", format_size(total))
    gpu_bytes, cache_bytes = (None if size is None else parse_size(size) for size in (device_memory, expert_cache))
    threads = limits.limit_threads(threads)
    joined = join(coordinator, num_processes, process_id)
    found, gpu = open_devices(device, gpu_bytes, devices, budget_bytes)
    if gpu and gpu.driver and gpu.budget_bytes:  # memory that the system counts for both must be planned once
        if gpu.driver.is_integrated:
            budget_bytes = max(0, budget_bytes - gpu.budget_bytes)
        elif gpu.driver.is_numa_node and memory is None:
            budget_bytes = limits.default_budget(held.host, gpu.driver.memory_bytes()[0] * gpu.driver.count)
    chosen, process_bytes = found[0], COMPILER_BYTES + CUDA_BYTES * (found[0].platform == "gpu") - held.host
    process_bytes += THREAD_BYTES * threads * (chosen.platform == "cpu")
    keep_compilations()
    trim_heap()
    settings = Settings(
        devices=tuple(found),
        backend=PLAIN_JAX if kernels == "jax" else choose_backend(chosen.platform),
        budget_bytes=budget_bytes,
        process_bytes=process_bytes + limits.resident_bytes(),
        cache_limit_bytes=cache_bytes,
        read_ahead=read_ahead,
        gpu=gpu and replace(gpu, reserved_bytes=gpu.reserved_bytes - held.gpu),
        hosts=Hosts(jax.process_index("cpu"), jax.process_count("cpu")) if joined else ALONE,
        is_default_budget=memory is None,
        threads=threads,
    )
    settings = with_cpu_share(settings, cpu_experts, cpu_shared_experts, cpu_split)
    if settings.cpu_share.is_by_number and threads >= 4 * LINK_THREADS:
        library.set_threads(threads - LINK_THREADS)
    settings.parallel.connect(lambda: _facts_in_common(settings))
    return settings


@checked
def with_cpu_share(
    settings: Settings, cpu_experts: float = 0.0, cpu_shared_experts: bool = False, cpu_split: str = SPLITS[0]
) -> Settings:
    require_choice("cpu_split", cpu_split, SPLITS)
    if not 0 <= cpu_experts <= 1:
        raise K3Error(f"cpu_experts is a share of each token's experts, from 0 to 1, not {cpu_experts!r}.")
    if cpu_split != SPLITS[0] and not cpu_experts:
        raise K3Error("--cpu_split says which experts --cpu_experts takes. Give that too.")
    if not (cpu_experts or cpu_shared_experts):
        return settings
    return replace(settings, cpu_share=CPUShare(cpu_experts, cpu_shared_experts, _beside_a_gpu(settings), cpu_split))


def _facts_in_common(settings: Settings) -> dict[str, Any]:
    """What all the processes of a run must share."""
    versions = {package: metadata.version(package) for package in ("kimi-k3-jax", "jax")}
    return versions | {
        "device": settings.device.device_kind,
        "kernels": settings.backend.name,
        "devices": len(settings.devices),
        "expert_cache": [settings.cache_limit_bytes],
    }


def _beside_a_gpu(settings: Settings) -> Kernels:
    """The kernels for the CPU's share."""
    options = "--cpu_experts and --cpu_shared_experts give the CPU a share of an NVIDIA GPU's work"
    if not settings.runs_ahead:
        raise K3Error(f"{options}, and none is in use. Leave them out.")
    if not settings.parallel.is_one_device:
        raise K3Error(f"{options}, and only with one device in one process. Leave them out.")
    if not settings.backend.is_tuned:
        raise K3Error(f"{options}, and not in plain JAX. Leave them out, or --kernels jax.")
    try:
        return cpu.backend_on(library.instruction_sets()[0]).decoding_kernels
    except library.UnavailableError as reason:
        raise K3Error(f"{options}, and the CPU's kernels cannot run, because {reason}.") from reason


MACHINE_OPTIONS = frozenset(inspect.signature(make_settings).parameters)


def join_first(machine: dict[str, Any]) -> Hosts:
    """Join the other processes before anything that may fail on one host alone, so that they hear of a failure."""
    if not machine.get("coordinator"):
        return ALONE
    return make_settings(**{name: value for name, value in machine.items() if name in MACHINE_OPTIONS}).hosts
