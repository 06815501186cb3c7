"""Keeping XLA from fusing what made a value with what uses it. What it fuses, it may round in another way."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kimi_k3.kernels import target


def apart(values: Any, everywhere: bool = False) -> Any:
    """On an NVIDIA GPU this costs nothing. Elsewhere it may cost a copy, so it is done only `everywhere`."""
    if target.platform() == "gpu":
        return jax.lax.optimization_barrier(values)
    if not everywhere:
        return values
    return jax.tree.map(lambda array: _through_loop(array) if _has_floats(array) else array, values)


def _has_floats(array: Array) -> bool:
    return array.size > 0 and jnp.issubdtype(array.dtype, jnp.floating)


@jax.custom_jvp
def _through_loop(array: Array) -> Array:
    """The CPU's XLA fuses across a barrier, but not across a loop. This one never runs."""
    return jax.lax.while_loop(lambda array: array.ravel()[0] > jnp.inf, jnp.negative, array)


_through_loop.defjvp(lambda primals, tangents: (_through_loop(*primals), tangents[0]))
