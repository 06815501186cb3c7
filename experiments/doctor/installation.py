"""What this installation would compute on, and with how much memory and disk."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3, Pool
from kimi_k3.experiments.bench.ways import Way, measure_ways
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.backends import PLAIN_JAX
from kimi_k3.offload.disk.buffers import PAGE, allocate
from kimi_k3.offload.disk.files import File, home
from kimi_k3.offload.disk.writing import make_folder
from kimi_k3.offload.machine.hardware import hardware


@dataclass(frozen=True)
class Installation:
    hardware: dict[str, Any]
    backend: str
    kernels: list[str]  # the best first
    available_bytes: int
    budget_bytes: int  # the default of `memory`
    device_budget_bytes: int | None  # that of `device_memory`
    home: str
    free_disk_bytes: int
    uncached_reads: bool
    ways: list[Way]  # of decoding K3 with the int8 backbone, if there is an NVIDIA GPU


def inspect_installation(device: str = "auto", device_memory: int | None = None) -> Installation:
    settings, folder = make_settings(device=device, device_memory=device_memory), make_folder(home())
    return Installation(
        hardware=hardware(settings.device),
        backend=settings.device.platform,
        kernels=list(dict.fromkeys([settings.backend.name, PLAIN_JAX.name])),
        available_bytes=psutil.virtual_memory().available,
        budget_bytes=settings.budget_bytes,
        device_budget_bytes=settings.gpu.budget_bytes if settings.gpu else None,
        home=str(folder),
        free_disk_bytes=shutil.disk_usage(folder).free,
        uncached_reads=_reads_uncached(folder),
        ways=measure_ways(Pool(K3, "int8").checkpoint.index, settings, K3.moe.top_k) if settings.runs_ahead else [],
    )


def _reads_uncached(folder: Path) -> bool:
    try:
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(PAGE))
            (file := File(Path(probe.name))).read(0, PAGE, allocate(PAGE))
    except OSError as error:
        raise K3Error(f"Cannot write in {folder}: {error.strerror}. Set KIMI_K3_HOME to a writable folder.") from error
    return file.uncached
