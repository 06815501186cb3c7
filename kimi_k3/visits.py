"""The captures and edits of one call of `forward`: giving each stage its hooks, and collecting what it saw."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from kimi_k3.captures import CaptureLike, resolve
from kimi_k3.config import Config
from kimi_k3.edits import Edits, listed, needs_lengths, require_clear_rows, trace_edits
from kimi_k3.router import Policy, Scores
from kimi_k3.sites import READ_ONLY, At, Hooks, Lengths, hooked, require_sound
from kimi_k3.symbolic.layers import at_of
from kimi_k3.traced import kept_value


class Visits:
    def __init__(
        self,
        config: Config,
        policy: Policy,
        at: At,
        dtype: DTypeLike,
        capture: CaptureLike,
        edits: Edits,
        keys: int | None,
    ) -> None:
        """`keys` is how many of them `mla_pattern` has. With None it has as many as the state has room for."""
        self._at, self._keys, count = at, keys, len(at.tokens)
        self._wanted = [(own, own.capture.rows(count, count)) for own in resolve(config, capture)]
        k = _count_k(config, policy, at) if (given := listed(edits)) else 0
        self._edits = trace_edits(config, given, [count], k, dtype)[count]
        self._lengths = Lengths(at.positions[-1] + 1, at.positions[-1] + 1) if needs_lengths(given) else None
        if keys is not None:
            require_clear_rows(given, [Lengths(count, count)])
        asked = [rows for own, rows in self._wanted if own.site == READ_ONLY]
        self._queries: Any = np.unique(np.concatenate(asked)) if asked else None
        self._values: dict[tuple[str, int], Array] = {}

    def wants(self, layer: int, site: str) -> bool:
        return site in self._captured_in(layer)

    def __call__(self, layer: int, stage: Callable[..., Any], *arguments: Any, compiled: bool = True) -> Any:
        """Run a stage of a layer. Layers of one kind that have the same hooks are traced once."""
        call = _compiled(stage) if compiled else hooked(stage)
        capture, edits = self._captured_in(layer), self._edits.get(layer, {})
        if not (capture or edits):
            return call(*arguments)
        at = self._at._replace(layer=layer)
        hooks = Hooks(capture, edits, at, jnp.int32(len(at.tokens)), self._queries, self._lengths)
        result, seen = call(*arguments, sites=hooks)
        require_sound(seen.sound, layer)
        self._values |= {(site, layer): value for site, value in seen.values.items()}
        return result

    def captured(self) -> dict[str, Array]:
        captured = {}
        for own, rows in self._wanted:
            value = self._values[own.site, own.layer]
            is_pattern = own.site == READ_ONLY and self._queries is not None
            value = value[np.searchsorted(self._queries, rows), :, : self._keys] if is_pattern else value[rows]
            at = at_of(own.layer, self._at.positions[rows], self._at.tokens[rows])
            try:
                captured[own.key] = own.capture.reduce(value, at) if own.capture.reduce else value
            except jax.errors.UnexpectedTracerError as error:
                raise kept_value(f"The reduction of {own.capture.site}") from error
        return captured

    def _captured_in(self, layer: int) -> frozenset[str]:
        return frozenset(own.site for own, _ in self._wanted if own.layer == layer)


@functools.cache
def _compiled(stage: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(hooked(stage), static_argnames={"config"} & inspect.signature(stage).parameters.keys())


def _count_k(config: Config, policy: Policy, at: At) -> int:
    if not config.moe_layers:
        return 0
    scores = jnp.zeros((len(at.tokens), config.moe.experts))
    layer: Any = np.int32(config.moe_layers[0])
    outline = Scores(scores, scores, layer, at.tokens, at.positions)
    return jax.eval_shape(lambda: policy(config, outline))[0].shape[1]
