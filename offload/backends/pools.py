"""Pools: the rows of several groups, laid end to end so that an expert meets them all at once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.offload.machine.backend import ExpertWork
from kimi_k3.offload.machine.compiled import compiled


def sorted_choices(works: list[ExpertWork], experts: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The choices that have a weight, sorted by expert; and how many each expert has.

    A choice is given by its place in the routes, laid end to end.
    """
    ids = np.concatenate([work.ids.ravel() for work in works]).astype(np.min_scalar_type(experts))
    live = np.flatnonzero(np.concatenate([work.weights.ravel() for work in works]))
    return live[np.argsort(ids[live], kind="stable")], np.bincount(ids[live], minlength=experts)


@compiled(donate_argnames="pool")
def put_rows(pool: Array, rows: Array, start: Int[Array, ""]) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(pool, rows, start, axis=0)


@compiled(static_argnames="rows")
def get_rows(pool: Array, start: Int[Array, ""], rows: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(pool, start, rows)


@compiled(donate_argnames="pool")
def put_columns(pool: Float[Array, "pool columns"], parts: list[Any], start: Int[Array, ""]) -> Array:
    """Write `parts` side by side into the pool from row `start`, converted to the pool's type."""
    rows = jnp.concatenate([part.astype(pool.dtype) for part in parts], axis=1)
    return jax.lax.dynamic_update_slice_in_dim(pool, rows, start, axis=0)


@compiled(static_argnames=("rows", "columns", "dtype"))
def get_columns(pool: Float[Array, "pool all"], start: Int[Array, ""], rows: int, columns: int, dtype: str) -> Array:
    return jax.lax.dynamic_slice_in_dim(pool, start, rows)[:, :columns].astype(dtype)
