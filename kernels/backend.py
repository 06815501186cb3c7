"""Which back end a function is being traced for."""

import jax

FULL = ("cpu", "gpu")  # these have float64 and XLA's custom calls; Apple's two plugins have neither


def platform() -> str:
    """Decided while tracing, so that a back end never sees the operations that were written for another."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()
