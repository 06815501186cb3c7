"""Opening a model only to plan with. The machine may be one that is yet to be rented."""

import os
from dataclasses import replace
from typing import Any

import jax
import psutil

from kimi_k3.arguments import checked
from kimi_k3.errors import K3Error
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.api.settings import CPU_OPTIONS, make_settings, with_cpu_share
from kimi_k3.offload.backends import nvidia_backend
from kimi_k3.offload.checkpoint.adapters import read_adapter
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.disk.sizes import parse_size
from kimi_k3.offload.machine.cuda import find_driver
from kimi_k3.offload.machine.devices import LINK_RATE, gpu_of_size
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.footprint import CUDA_BYTES
from kimi_k3.offload.runner.spec import released_spec

PLAN_OPTIONS = ("link_rate", "gpu_tflops")
H100_TFLOPS = 989  # in dense bf16, by its data sheet
RENTED_CORES = 16


@checked
def load_for_plan(
    checkpoint: Checkpoint,
    progress: bool,
    link_rate: str | int | None = None,
    gpu_tflops: float | None = None,
    memory: str | int | None = None,
    adapter: str | os.PathLike[str] | None = None,
    **machine: Any,
) -> Model:
    """The plan is for another machine's GPU if `gpu_tflops` is given, or no GPU here has the `device_memory`."""
    rate = LINK_RATE if link_rate is None else parse_size(link_rate)
    if not rate or not (gpu_tflops is None or 0 < gpu_tflops < float("inf")):
        raise K3Error("link_rate and gpu_tflops must be above 0.")
    budget_bytes = None if memory is None else parse_size(memory)
    is_larger = budget_bytes is not None and budget_bytes > psutil.virtual_memory().total
    machine["memory"] = None if is_larger else memory
    gpu_bytes = None if machine.get("device_memory") is None else parse_size(machine["device_memory"])
    if gpu_bytes and machine.get("device") != "cpu" and (gpu_tflops or not _has_gpu_of(gpu_bytes)):
        settings = _with_rented_gpu(machine, gpu_bytes, gpu_tflops or H100_TFLOPS)
    else:
        settings = make_settings(**machine)
    if (link_rate or gpu_tflops) and not (settings.gpu and (settings.gpu.flops or not gpu_tflops)):
        raise K3Error("--link_rate and --gpu_tflops are of a GPU. To plan for one, give its --device_memory too.")
    if budget_bytes and is_larger:
        settings = replace(settings, budget_bytes=budget_bytes, is_default_budget=False)
    settings = replace(settings, gpu=settings.gpu and replace(settings.gpu, link_rate=rate))
    settings = settings.in_common(checkpoint.index.fetch_bytes)
    spec = replace(released_spec(checkpoint.config, settings.backend), cpu=settings.cpu_share)
    if adapter is not None:
        spec = spec.with_edits(checkpoint.config, read_adapter(adapter, checkpoint), settings.chunk_rows)
    return Model(Runtime(checkpoint, settings, spec, Terminal(quiet=not progress)))


def _has_gpu_of(size: int) -> bool:
    driver = None if jax.config.values["jax_platforms"] == "cpu" else find_driver(0)
    return bool(driver and not driver.problem() and size <= driver.memory_bytes()[1])


def _with_rented_gpu(machine: dict[str, Any], size: int, tflops: float) -> Settings:
    """Its devices are this machine's CPU, on which nothing is run."""
    here = {name: value for name, value in machine.items() if name not in (*CPU_OPTIONS, "device_memory")}
    here["device"] = "cpu"
    settings = make_settings(**here)
    settings = replace(
        settings,
        backend=settings.backend if machine.get("kernels") == "jax" else nvidia_backend(),
        process_bytes=settings.process_bytes + CUDA_BYTES,
        gpu=replace(gpu_of_size(size), flops=tflops * 1e12),
        threads=machine.get("threads") or RENTED_CORES,
    )
    return with_cpu_share(settings, **{name: machine[name] for name in CPU_OPTIONS if name in machine})
