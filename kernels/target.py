"""Which platform a function is being traced for."""

import re

import jax

FULL = ("cpu", "gpu")  # these have float64 and XLA's custom calls; Apple's two plugins have neither


def platform() -> str:
    """Decided while tracing, so that a back end never sees the operations that were written for another."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()


def capability() -> tuple[int, ...]:
    """An NVIDIA GPU's compute capability. Other devices have none."""
    found = getattr(jax.local_devices(backend=platform())[0], "compute_capability", "")
    return tuple(map(int, re.findall(r"\d+", found))) if "." in found else ()
