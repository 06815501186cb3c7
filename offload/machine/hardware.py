"""What a result says of the machine that made it."""

import platform
import re
from pathlib import Path
from typing import Any

import jax
import psutil

from kimi_k3.offload.machine.limits import usable_cores


def hardware(device: Any = None) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "cpu": names[0] if names else platform.processor() or platform.machine(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "jax": jax.__version__,
        "gpu": None if device is None or device.platform == "cpu" else device.device_kind,
    }


def describe(machine: dict[str, Any]) -> str:
    gpu = f", {machine['gpu']}" if machine["gpu"] else ""
    return "{cpu}, {cores} core{s}, {system}, jax {jax}".format(s="s" * (machine["cores"] != 1), **machine) + gpu
