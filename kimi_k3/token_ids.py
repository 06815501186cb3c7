"""Checks of the token ids that a user gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from kimi_k3.errors import K3Error


def require_in_vocabulary(ids: Any, vocabulary: int) -> None:
    """`ids` is a list or an array of integers, in host memory."""
    if not len(ids):
        raise K3Error("The prompt is empty. Give at least one token.")
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocabulary:
            raise K3Error(f"Token id {token} is out of range: this model has ids 0 to {vocabulary - 1}.")


def as_ids(given: Any, vocabulary: int) -> Int[Array, "tokens"]:
    """One sequence's ids, as an array. If they are traced, only their shape and type can be checked."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    try:
        ids = jnp.asarray(given) if is_traced else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise _not_ids(given) from error
    if ids.ndim != 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise _not_ids(given)
    if not (is_traced and ids.size):
        require_in_vocabulary(ids, vocabulary)
    return jnp.asarray(ids)


def _not_ids(given: Any) -> K3Error:
    return K3Error(
        f"ids must be a flat list or array of integers, not {given!r:.60}. "
        "`load_prompt` makes them from a text, and `jax.vmap` runs a batch."
    )
