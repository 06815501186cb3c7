"""Routing policies with a memory. Each sequence has a state in each layer, beside that of its attention."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.fixed_shape import FixedShape
from kimi_k3.mixers import State
from kimi_k3.router import InOrder, Scores
from kimi_k3.segments import Segments, stacked, unstacked

Step = Callable[[Config, Scores, Any], tuple[Int[Array, "1 k"], Float[Array, "1 k"], Any]]


@register_dataclass
@dataclass(frozen=True)
class PolicyState(State):
    values: Any  # a pytree like the policy's `initial`


@dataclass(frozen=True, eq=False)
class StatefulPolicy:
    """`step(config, scores, state)` gives one token's ids and weights, and the next state. `scores` has one row.

    Each sequence has a state in each layer, which starts as the pytree `initial`, and keeps its shapes and types.

    def step(config, scores, uses):
        _, ids = jax.lax.top_k(scores.selection + 0.01 * uses, config.moe.top_k)
        return ids, weigh(config, scores, ids), uses.at[ids[0]].add(1)

    StatefulPolicy(step, jnp.zeros(config.moe.experts))
    """

    step: Step
    initial: Any

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise K3Error(f"A StatefulPolicy takes a function and then its first state, not {self.step!r:.60}.")

    @property
    def __name__(self) -> str:
        return getattr(self.step, "__name__", type(self.step).__name__)

    def __call__(self, config: Config, scores: Scores) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        """For the tokens of one whole sequence."""
        return Sequences(self.checked_step, Segments(len(scores.affinity)), [self.first_state()])(config, scores)

    def first_state(self) -> PolicyState:
        return PolicyState(jax.tree.map(_as_array, self.initial))

    def checked_step(self, config: Config, scores: Scores, state: Any) -> tuple[Array, Array, Any]:
        result = self.step(config, scores, state)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise K3Error("A StatefulPolicy's step must return three things: ids, weights and the next state.")
        ids, weights, after = jnp.asarray(result[0]), jnp.asarray(result[1]), jax.tree.map(_as_array, result[2])
        if ids.ndim != 2 or len(ids) != 1 or ids.shape != weights.shape:
            raise K3Error(
                "A StatefulPolicy's step is for one token, so its ids and weights must both be [1, k], not "
                f"{list(ids.shape)} and {list(weights.shape)}."
            )
        if jax.tree.flatten(_described(after)) != jax.tree.flatten(_described(state)):
            raise K3Error(
                f"A StatefulPolicy's state must keep its shapes and types. Its step turned {_described(state)!s:.200} "
                f"into {_described(after)!s:.200}."
            )
        return ids, weights, jax.tree.map(lambda new, old: new.astype(old.dtype), after, state)


@dataclass(frozen=True, eq=False)
class Sequences(InOrder):
    """A step, on packed rows. There is a state for each segment."""

    step: Step
    segments: Segments
    states: list[PolicyState]
    shape: FixedShape | None = None  # in which decoded tokens, which need not wait for each other, meet the step

    def run(self, config: Config, scores: Scores) -> tuple[Array, Array, list[PolicyState]]:
        def step(token: Scores, state: PolicyState) -> tuple[tuple[Array, Array], PolicyState]:
            ids, weights, values = self.step(config, replace(token, layer=scores.layer), state.values)
            return (ids, weights), PolicyState(values)

        run = self._side_by_side if self.shape and self.segments.is_decoding else self._one_by_one
        (ids, weights), states = run(step, scores.by_row, stacked(self.states))
        return ids, weights, unstacked(states) or self.states

    def _one_by_one(self, step: Callable[..., Any], rows: Scores, states: PolicyState) -> Any:
        def take(states: PolicyState, owner: Array, token: Scores) -> Any:
            route, state = step(token, jax.tree.map(lambda array: array[owner], states))
            return jax.tree.map(lambda array, new: array.at[owner].set(new), states, state), route

        def skip(states: PolicyState, *arguments: Any) -> Any:
            _, route = jax.eval_shape(take, states, *arguments)
            return states, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), route)

        def visit(states: PolicyState, row: tuple[Array, Array, Scores]) -> Any:
            is_live, owner, token = row
            return jax.lax.cond(is_live, take, skip, states, owner, token)

        tokens = jax.tree.map(lambda array: jnp.asarray(array)[:, None], rows)
        states, routes = jax.lax.scan(visit, states, (self.segments.live, self.segments.owners, tokens))
        return jax.tree.map(lambda array: array[:, 0], routes), states

    def _side_by_side(self, step: Callable[..., Any], rows: Scores, states: PolicyState) -> Any:
        def of_row(token: Scores, state: PolicyState) -> Any:
            route, after = step(token, jax.tree.map(lambda array: array[0], state))
            return route, jax.tree.map(lambda array: array[None], after)

        assert self.shape
        by_row = jax.tree.map(lambda array: array[self.segments.owners], states)
        routes, after = self.shape.map(of_row, rows, by_row, live=self.segments.live)
        return routes, jax.tree.map(lambda array: array[self.segments.starts], after)


def _as_array(value: Any) -> Array:
    """With a type that is not weak, so that every state has the same programs. NumPy's arrays are copied."""
    try:
        array = value if isinstance(value, jax.Array) else jnp.array(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise K3Error(f"A StatefulPolicy's state is a pytree of arrays and numbers. It has {value!r:.60}.") from error
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise K3Error("A StatefulPolicy's state is saved as numbers. Make its key with `jax.random.PRNGKey`.")
    return jax.lax.convert_element_type(array, array.dtype) if getattr(array, "weak_type", True) else array


def _described(state: Any) -> Any:
    """A float may become wider, as it does in float64."""

    def described(array: Array) -> str:
        return f"{'float' if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype}{list(array.shape)}"

    return jax.tree.map(described, state)
