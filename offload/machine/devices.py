"""Choosing the device that computes, and finding how much of its memory may be planned."""

import contextlib
import functools
import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.kernels.target import FULL
from kimi_k3.offload.machine.cuda import Driver, find_driver

DEVICES = ("auto", "cpu", "gpu")
MAX_DEVICES = 64
CONTEXT_BYTES = 1_000_000_000  # on the GPU but outside JAX's arena: the context, cuBLAS, compiled programs
GAP_SHARE = 0.06  # of the arena, for the gaps between its arrays
FREE_SHARE = 0.95
LINK_RATE = 50 * 10**9  # about what 16 lanes of PCIe 5 carry
INTEGRATED_HOST_SHARE, INTEGRATED_HOST_BYTES = 0.4, 10_000_000_000  # of one memory, the host gets the lesser
LOCAL_RANKS = ("SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
VISIBLE = "jax_cuda_visible_devices"
ASYNC_DISPATCH = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"  # another thread launches the kernels, while Python goes on
ARENA_SETTINGS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


@dataclass(frozen=True)
class GPU:
    """A device that weights are copied to. Apple's has no budget of its own: it shares the host's."""

    budget_bytes: int | None = None
    reserved_bytes: int = 0
    driver: Driver | None = None
    link_rate: int = LINK_RATE  # in bytes a second, for plans
    flops: float | None = None  # in dense bf16, if it is an NVIDIA GPU of another machine, which is only planned for

    def peak_bytes(self, device: Any) -> int | None:
        """The most that JAX's arrays have taken of an NVIDIA GPU."""
        return device.memory_stats()["peak_bytes_in_use"] if self.driver else None


_integrated: dict[int, Any] = {}  # the integrated GPUs that have been opened


def integrated_arena_bytes() -> int:
    """What JAX has taken of the host's memory for an integrated GPU. A later model plans that memory too."""
    return sum(device.memory_stats().get("pool_bytes", 0) for device in _integrated.values())


def open_devices(choice: str, budget_bytes: int | None, count: int, host_bytes: int) -> tuple[list[Any], GPU | None]:
    """The first `count` devices of a kind. Each is assumed to have as much memory as the first.

    `host_bytes` is the budget for the host's memory, within which an integrated GPU's must fit.
    """
    if not isinstance(count, int) or not 1 <= count <= MAX_DEVICES:
        raise K3Error(f"devices must be from 1 to {MAX_DEVICES}, not {count!r}.")
    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        with contextlib.suppress(RuntimeError):  # the back end has started
            jax.config.update("jax_num_cpu_devices", count)
    if driver := _prepare_nvidia(choice, count):
        if driver.is_integrated and budget_bytes is None:
            budget_bytes = host_bytes - min(INTEGRATED_HOST_BYTES, int(INTEGRATED_HOST_SHARE * host_bytes))
        _size_arena(driver, budget_bytes)
        if count == 1:
            os.environ.setdefault(ASYNC_DISPATCH, "1")
    first, gpu = open_device(choice, budget_bytes)
    if len(found := jax.local_devices(backend=first.platform) if count > 1 else [first]) < count:
        cure = " Call `load` before anything else uses JAX, or set JAX_NUM_CPU_DEVICES." * (first.platform == "cpu")
        raise K3Error(f"{count} devices are asked for, and JAX has {len(found)}.{cure}")
    return found[:count], gpu


def open_device(choice: str, budget_bytes: int | None) -> tuple[Any, GPU | None]:
    """`auto` is an NVIDIA GPU if JAX has one, and otherwise the CPU, on a Mac too."""
    try:
        device = jax.local_devices(backend="cpu" if choice == "cpu" else None)[0]
    except RuntimeError as error:
        raise K3Error(f"JAX could not start its back end: {error!s:.300}") from error
    if device.platform == "gpu":
        return device, _measure_gpu(device, find_driver(device.local_hardware_id), budget_bytes)
    if choice == "gpu" and device.platform == "cpu":
        raise K3Error("JAX finds no GPU. Install the extra for yours (cuda, metal or mps), or use --device cpu.")
    if budget_bytes is not None:
        raise K3Error("--device_memory bounds an NVIDIA GPU, and none is in use. Here --memory bounds everything.")
    if choice == "gpu":  # JAX would say for each stage that Apple's back ends update no array in place
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return device, GPU()
    return with_float64(device), None


def with_float64(device: Any) -> Any:
    """The device itself, or the CPU in the place of Apple's GPU."""
    return device if device.platform in FULL else jax.local_devices(backend="cpu")[0]


def _prepare_nvidia(choice: str, count: int) -> Driver | None:
    """The driver of the GPU that JAX is about to take. One that it cannot use is named before JAX fails on it."""
    if jax.config.values["jax_platforms"] == "cpu" or not (first := find_driver(0)):
        return None
    if (rank := _local_rank()) is not None:
        start = 0 if first.count == count else rank * count  # the first, if the scheduler shows each task its own GPUs
        if start + count > first.count and choice != "cpu":
            raise K3Error(f"Task {rank} of this host needs GPU {start + count - 1}, and {first.count} are visible.")
        jax.config.update(VISIBLE, ",".join(str((start + n) % first.count) for n in range(min(count, first.count))))
    visible = jax.config.values[VISIBLE]
    driver = first if visible == "all" else find_driver(min(map(int, visible.split(","))))
    if driver and (problem := driver.problem()):
        if choice == "gpu":
            raise K3Error(problem)
        if choice == "auto":
            logging.warning("The CPU is used. %s", problem)
        jax.config.update("jax_platforms", "cpu")
        return None
    return None if choice == "cpu" else driver


@functools.cache
def _local_rank() -> int | None:
    """This task's number on its host, if `jax.distributed` has taken it for the number of a GPU."""
    ranks = [os.environ[name] for name in LOCAL_RANKS if name in os.environ]
    chosen = "JAX_LOCAL_DEVICE_IDS" not in os.environ and jax.config.values[VISIBLE] in ranks
    return int(jax.config.values[VISIBLE]) if chosen else None


def _size_arena(driver: Driver, budget_bytes: int | None) -> None:
    """JAX takes one arena on the GPU. Its size is read once, when the back end starts."""
    if not any(name in os.environ for name in ARENA_SETTINGS):
        free, total = driver.memory_bytes()
        arena = FREE_SHARE * free - CONTEXT_BYTES / 2  # part of the context is there already
        arena = arena if budget_bytes is None else min(arena, budget_bytes - CONTEXT_BYTES)
        os.environ[ARENA_SETTINGS[0]] = f"{max(arena, CONTEXT_BYTES / 10) / total:.6f}"


def _measure_gpu(device: Any, driver: Driver | None, budget_bytes: int | None) -> GPU:
    if not (stats := device.memory_stats()):
        raise K3Error("JAX reports no memory for the GPU. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
    if driver and driver.is_integrated:
        _integrated[device.local_hardware_id] = device
    budget = stats["bytes_limit"] + CONTEXT_BYTES
    gpu = gpu_of_size(budget if budget_bytes is None else min(budget, budget_bytes))
    return replace(gpu, reserved_bytes=gpu.reserved_bytes + stats["bytes_in_use"], driver=driver)


def gpu_of_size(budget_bytes: int) -> GPU:
    gaps = int(GAP_SHARE * max(0, budget_bytes - CONTEXT_BYTES))
    return GPU(budget_bytes, CONTEXT_BYTES + gaps)
