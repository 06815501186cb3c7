"""Which kernels a device gets, and which operations each set has beside its products."""

from collections.abc import Callable
from functools import partial
from typing import Any

from absl import logging

from kimi_k3.kernels import backend, cpu_rows, library
from kimi_k3.kernels.cuda import attention, delta_rule, rows, tiles
from kimi_k3.kernels.names import CUDA, CUDA_DECODING, PLAIN, is_native

LEAST_CAPABILITY = (8, 0)
ON_CPU: dict[str, Callable[..., Any]] = {
    "rms_norm": cpu_rows.rms_norm,
    "blend": cpu_rows.blend,
    "convolve": cpu_rows.convolve,
    "attend": cpu_rows.attend,
}
ROW_SUMS: dict[str, Callable[..., Any]] = {"blend": rows.blend, "rms_norm": rows.rms_norm}
ON_GPU: dict[str, dict[str, Callable[..., Any]]] = {
    CUDA: ROW_SUMS | {"delta_rule": delta_rule.delta_rule, "flash_attention": attention.attend},
    CUDA_DECODING: ROW_SUMS,
}


def choose_kernels(platform: str) -> str:
    """The fastest kernels for a JAX platform. Warns when a device has to do without its own."""
    if platform == "gpu" and backend.capability() < LEAST_CAPABILITY:
        logging.warning(
            "Using plain JAX, since the GPU kernels need an NVIDIA GPU that multiplies bf16 (Ampere or later)."
        )
        return PLAIN
    if platform == "gpu" and tiles.triton is None:
        logging.warning("Using plain JAX, which is many times slower. The GPU kernels need the `cuda` extra's jax.")
        return PLAIN
    if platform != "cpu":
        return CUDA if platform == "gpu" else PLAIN
    try:
        return library.instruction_sets()[0]
    except library.UnavailableError as reason:
        logging.warning("Using plain JAX, which is many times slower than the CPU kernels, because %s.", reason)
        return PLAIN


def find_kernel(kernels: str, operation: str, **options: Any) -> Callable[..., Any] | None:
    """None if these kernels leave the operation to XLA."""
    if is_native(kernels):
        return partial(ON_CPU[operation], kernels, **options) if operation in ON_CPU else None
    kernel = ON_GPU.get(kernels, {}).get(operation)
    return partial(kernel, **options) if kernel else None
