"""Packed rows: the tokens of several sequences in one array, and a table that says which rows are whose.

Only a mixer's `attend` reads the table. Every other stage treats each row by itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Int

from kimi_k3.kernels import PLAIN, Kernels
from kimi_k3.kernels.formats import STATIC
from kimi_k3.ops import by_row, tuned

Tree = TypeVar("Tree")


@register_dataclass
@dataclass(frozen=True)
class Segments:
    """Each segment is consecutive tokens of one sequence. Rows that lie in none are padding."""

    rows: int = field(metadata=STATIC)
    given: Int[Array, "segments 2"] | None = None  # without it, all the rows are one segment
    is_decoding: bool = field(default=False, metadata=STATIC)  # then no segment has more than one token

    @property
    def table(self) -> Int[Array, "segments 2"]:
        """Each one's first row, and its number of tokens, which may be 0."""
        return jnp.array([[0, self.rows]], jnp.int32) if self.given is None else self.given

    @property
    def starts(self) -> Int[Array, "segments"]:
        return self.table[:, 0]

    @property
    def counts(self) -> Int[Array, "segments"]:
        return self.table[:, 1]

    @property
    def longest(self) -> int:
        """A bound on the counts."""
        return 1 if self.is_decoding else self.rows

    @property
    def live(self) -> Bool[Array, "rows"]:
        return self._holds().any(axis=1)

    @property
    def owners(self) -> Int[Array, "rows"]:
        """Each row's segment. That of padding is 0."""
        return self._holds().argmax(axis=1).astype(jnp.int32)

    @property
    def offsets(self) -> Int[Array, "rows"]:
        """Each row's place in its segment. That of padding is 0."""
        return jnp.where(self.live, jnp.arange(self.rows, dtype=jnp.int32) - self.starts[self.owners], 0)

    def without_padding(self, values: Array) -> Array:
        """With zeros in the rows of padding, whatever they held."""
        return values if self.given is None else jnp.where(by_row(self.live, values), values, 0)

    def _holds(self) -> Bool[Array, "rows segments"]:
        rows = jnp.arange(self.rows, dtype=jnp.int32)[:, None]
        return (self.starts <= rows) & (rows < self.starts + self.counts)


def each_segment(
    function: Callable[[Any, Any], tuple[Any, Array]], segments: Segments, states: Any, inputs: Any
) -> tuple[Any, Array]:
    """Apply `function(state, inputs) -> state, outputs`, which is written for one sequence, to each segment.

    `states` has a first axis of segments. The inputs and outputs have one of rows, and the function finds zeros after
    its own tokens.
    """
    if segments.given is None or segments.rows == 1:
        state, outputs = function(jax.tree.map(lambda array: array[0], states), inputs)
        return stacked([state]), outputs
    order = jnp.arange(segments.longest, dtype=jnp.int32)

    def take(rows: Int[Array, "longest"], values: Array) -> Array:
        return jnp.asarray(values).at[rows].get(mode="fill", fill_value=0)

    @jax.checkpoint  # or a gradient would keep every segment's work at once
    def apply(outputs: Array, place: Int[Array, "2"], state: Any) -> tuple[Array, Any]:
        rows = jnp.where(order < place[1], place[0] + order, segments.rows)
        state, found = function(state, jax.tree.map(partial(take, rows), inputs))
        return outputs.at[rows].set(found, mode="drop"), state

    def step(outputs: Array, segment: tuple[Array, Any]) -> tuple[Array, Any]:
        place, state = segment
        return jax.lax.cond(place[1] > 0, apply, lambda outputs, _, state: (outputs, state), outputs, place, state)

    first = jax.tree.map(lambda array: array[0], states)
    _, like = jax.eval_shape(function, first, jax.tree.map(partial(take, order), inputs))
    empty = jnp.zeros((segments.rows, *like.shape[1:]), like.dtype)
    outputs, states = jax.lax.scan(step, empty, (segments.table, states))
    return states, outputs


@register_dataclass
@dataclass(frozen=True)
class Stacked:
    """Each segment's state, along a first axis. `attend` takes it in the place of a list, which has more arrays."""

    states: Any


def stacked(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def unstacked(tree: Tree, kernels: Kernels = PLAIN) -> list[Tree]:
    def unstack(stack: Array) -> tuple[Array, ...]:
        """A stack of one needs no copy."""
        return tuned(kernels.unstack if len(stack) > 1 else None, jnp.unstack, stack)

    arrays, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, parts) for parts in zip(*map(unstack, arrays), strict=True)]
