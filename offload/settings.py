"""From the user's choices to the scheduler's settings."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import psutil
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.kernels import PLAIN, choose_kernels
from kimi_k3.offload import machine
from kimi_k3.offload.batch import TILE
from kimi_k3.offload.buffers import trim_heap
from kimi_k3.offload.devices import DEVICES, Card, open_device
from kimi_k3.offload.files import home, make_folder
from kimi_k3.offload.footprint import COMPILER_BYTES, CUDA_BYTES
from kimi_k3.offload.sizes import format_size, parse_size
from kimi_k3.offload.variant import require_choice

KERNELS = ("auto", "jax")
READ_AHEAD = True
CARD_TILE = 512  # fewer rows would leave the tensor cores waiting for weights


@dataclass(frozen=True)
class Settings:
    """None of these but the device and the kernels changes a result."""

    device: Any
    kernels: str
    budget_bytes: int
    process_bytes: int
    cache_limit_bytes: int | None
    read_ahead: bool
    card: Card | None = None

    @property
    def tile_rows(self) -> int:
        """Of a prompt."""
        return CARD_TILE if self.device.platform == "gpu" else TILE

    @property
    def piece_rows(self) -> int:
        """A prompt's rows meet an expert in pieces of this one shape."""
        return CARD_TILE if self.device.platform == "gpu" else TILE // 2


def make_settings(
    memory: str | int | None = None,
    expert_cache: str | int | None = None,
    kernels: str = "auto",
    device: str = "auto",
    read_ahead: bool = READ_AHEAD,
    device_memory: str | int | None = None,
) -> Settings:
    """Call this once the checkpoint is open: what the process holds by then counts against the budget."""
    require_choice("kernels", kernels, KERNELS)
    require_choice("device", device, DEVICES)
    if read_ahead not in (True, False):
        raise K3Error(f"read_ahead must be True or False, not {read_ahead!r}.")
    budget_bytes = machine.default_budget() if memory is None else parse_size(memory)
    if budget_bytes > (total := psutil.virtual_memory().total):
        logging.warning("--memory is more than this machine's %s. A large model would page.", format_size(total))
    chosen, card = open_device(device, None if device_memory is None else parse_size(device_memory))
    _keep_compilations()
    trim_heap()
    return Settings(
        device=chosen,
        kernels=PLAIN if kernels == "jax" else choose_kernels(chosen.platform),
        budget_bytes=budget_bytes,
        process_bytes=machine.resident_bytes() + COMPILER_BYTES + CUDA_BYTES * (chosen.platform == "gpu"),
        cache_limit_bytes=None if expert_cache is None else parse_size(expert_cache),
        read_ahead=read_ahead,
        card=card,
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
