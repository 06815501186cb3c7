"""The back ends: plain JAX, the CPU's kernels and CUDA. Nothing outside this folder asks which one it has."""

from absl import logging

from kimi_k3.kernels import library
from kimi_k3.offload.backends import cpu
from kimi_k3.offload.backends.plain import PLAIN_JAX
from kimi_k3.offload.machine.backend import Backend

__all__ = ["PLAIN_JAX", "are_alike", "choose_backend", "nvidia_backend"]


def choose_backend(platform: str) -> Backend:
    """The fastest for a JAX platform. Warns when a device has to do without its own."""
    if platform == "gpu":
        from kimi_k3.offload.backends import cuda  # Pallas is slow to import

        if problem := cuda.problem():
            logging.warning(problem)
            return PLAIN_JAX
        return cuda.CUDA
    if platform != "cpu":
        return PLAIN_JAX
    try:
        return cpu.backend_on(library.instruction_sets()[0])
    except library.UnavailableError as reason:
        logging.warning("Using plain JAX, which is many times slower than the CPU kernels, because %s.", reason)
        return PLAIN_JAX


def nvidia_backend() -> Backend:
    """For a plan, whether or not it could run here."""
    from kimi_k3.offload.backends import cuda

    return cuda.CUDA


def are_alike(name: str, other: str) -> bool:
    """Whether one back end may go on from what the other has saved. The CPU's instruction sets may."""
    return name == other or {name, other} <= cpu.DECODES_ON.keys()
