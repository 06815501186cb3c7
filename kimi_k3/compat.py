"""What differs between the versions of JAX that are supported."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental


def allow_float64(allowed: bool) -> AbstractContextManager[Any]:
    switch = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]
    return switch(allowed)
