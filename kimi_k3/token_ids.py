"""Checks of the token ids that a user gives."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import ArrayLike, NDArray

from kimi_k3.errors import K3Error


def require_any(count: int) -> None:
    if not count:
        raise K3Error("The prompt is empty. Give at least one token.")


def require_in_vocabulary(ids: ArrayLike, vocabulary: int) -> None:
    ids = np.asarray(ids)
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise K3Error(f"Token id {outside[0]} is out of range: this model has ids 0 to {vocabulary - 1}.")


def as_ids(given: Any, vocabulary: int) -> Int[Array, "tokens"]:
    """One sequence's ids, as an array. If they are traced, only their shape and type can be checked."""
    try:
        ids = _as_array(given)
    except (TypeError, ValueError) as error:
        raise _not_ids(given) from error
    require_any(ids.size)
    if ids.ndim != 1 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise _not_ids(given)
    if isinstance(ids, np.ndarray):
        require_in_vocabulary(ids, vocabulary)
    return jnp.asarray(ids)


def _as_array(given: Any) -> NDArray[Any] | Array:
    """NumPy's where the values are known, since JAX would wrap an id of more than 32 bits."""
    try:
        return np.asarray(given)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(given)


def _not_ids(given: Any) -> K3Error:
    return K3Error(
        f"ids must be a flat list or array of integers, not {given!r:.60}. "
        "`load_prompt` makes them from a text, and `jax.vmap` runs a batch."
    )
