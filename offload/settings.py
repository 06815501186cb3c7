"""From the user's choices to the scheduler's settings."""

import os

import jax

from kimi_k3.errors import K3Error
from kimi_k3.kernels import PLAIN, choose_kernels
from kimi_k3.offload import machine
from kimi_k3.offload.buffers import trim_heap
from kimi_k3.offload.files import home, make_folder
from kimi_k3.offload.footprint import COMPILER_BYTES
from kimi_k3.offload.scheduler import Settings
from kimi_k3.offload.sizes import parse_size
from kimi_k3.offload.variant import require_choice

KERNELS = ("auto", "jax")
DEVICES = ("auto", "cpu", "gpu")
READ_AHEAD = True


def make_settings(
    memory: str | int | None = None,
    expert_cache: str | int | None = None,
    kernels: str = "auto",
    device: str = "auto",
    read_ahead: bool = READ_AHEAD,
) -> Settings:
    """Call this once the checkpoint is open: what the process holds by then counts against the budget."""
    require_choice("kernels", kernels, KERNELS)
    require_choice("device", device, DEVICES)
    platform = "gpu" if device == "gpu" else "cpu"
    try:
        chosen = jax.local_devices(backend=platform)[0]
    except RuntimeError as error:
        raise K3Error(
            f"JAX finds no {platform.upper()}. Install its plugin for your card, or use --device cpu."
        ) from error
    _keep_compilations()
    trim_heap()
    return Settings(
        device=chosen,
        kernels=PLAIN if kernels == "jax" else choose_kernels(platform),
        budget_bytes=machine.default_budget() if memory is None else parse_size(memory),
        process_bytes=machine.resident_bytes() + COMPILER_BYTES,
        cache_limit_bytes=None if expert_cache is None else parse_size(expert_cache),
        read_ahead=read_ahead,
    )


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
