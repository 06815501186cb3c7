"""Sites: the named values inside the model, which can be captured, edited and differentiated.

A stage passes each of its values through `sites(name, value)`. With nothing to do there, that is the value itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool

from kimi_k3.kernels.formats import STATIC
from kimi_k3.ops import widen


class At(NamedTuple):
    """Where the rows of a value are."""

    layer: Any  # an integer, which may be traced
    positions: Any  # int32 [rows], in their sequence
    tokens: Any  # likewise, their ids


class Lengths(NamedTuple):
    """Of a sequence. They may be traced."""

    prompt: Any
    total: Any  # the most tokens that it will have


UNLAYERED = ("embedding", "final")  # they go with the first layer and the last, and are named without one
INTEGER, READ_ONLY = "expert_ids", "mla_pattern"


def key_of(name: str, layer: int) -> str:
    return name if name in UNLAYERED else f"{name}@{layer}"


def layer_ranges(layers: list[int], between: str = ", ") -> str:
    firsts, lasts = ([n for n in layers if n + step not in layers] for step in (-1, 1))
    return between.join(
        f"{first}-{last}" if first < last else f"{first}" for first, last in zip(firsts, lasts, strict=True)
    )


@register_dataclass
@dataclass(frozen=True)
class Hooks:
    """What a stage is to do at its sites. It is an argument of the compiled stage."""

    capture: frozenset[str] = field(default=frozenset(), metadata=STATIC)
    edits: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # pytrees, called with a value, `at` and `lengths`
    at: At | None = None
    count: Any = None  # rows from this one on are padding
    queries: Any = None  # the rows that `mla_pattern` has
    lengths: Lengths | None = None  # for edits that count from the prompt's end
    probes: dict[str, Array] = field(default_factory=dict)  # zeros that are added, so their gradient is the site's


class Seen(NamedTuple):
    values: dict[str, Array]  # floats are float32 or wider
    sound: dict[str, Bool[Array, ""]]  # for each edited site, whether what was finite has stayed so
    changed: dict[str, Bool[Array, ""]]  # and whether any value is another
    gradients: dict[str, Array]  # at the captured sites, if the stage ran under `vjp`


class Sites:
    """Carries out some `Hooks` while a stage is traced."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.seen = hooks, Seen({}, {}, {}, {})

    def wants(self, name: str) -> bool:
        """Ask this before computing a value that a plain run has no need of."""
        return name in self.hooks.capture or name in self.hooks.edits

    def __call__(self, name: str, value: Array) -> Array:
        hooks = self.hooks
        if name in hooks.edits:
            value = self._edited(name, value)
        if name in hooks.probes:
            value += hooks.probes[name].astype(value.dtype)
        if name in hooks.capture:
            self.seen.values[name] = _wide(value)
        return value

    def _edited(self, name: str, value: Array) -> Array:
        """An edit sees the last token again in place of padding, so it never has to divide by a row of zeros."""
        at, count, rows = self.hooks.at, self.hooks.count, jnp.arange(len(value))
        assert at is not None and count is not None
        real = jnp.minimum(rows, count - 1)
        given = edited = _wide(value)[real]
        for edit in self.hooks.edits[name]:
            real_at = At(at.layer, at.positions[real], at.tokens[real])
            edited = edit(edited, real_at, self.hooks.lengths).astype(given.dtype)
        self.seen.sound[name] = jnp.isfinite(edited).all() | ~jnp.isfinite(given).all()
        self.seen.changed[name] = (edited != given).any()
        return jnp.where(by_row(rows < count, value), edited.astype(value.dtype), value)


NO_SITES = Sites(Hooks())


def by_row(flags: Bool[Array, "rows"], like: Array) -> Array:
    return flags.reshape(-1, *[1] * (like.ndim - 1))


def redone(result: Array, before: Array, after: Array, compute: Callable[[Array], Array]) -> Array:
    """`result` is a kernel's `compute(before)`. Redo it for the rows that a site changed; the rest keep their bits."""
    if after is before:
        return result
    unchanged = (after == before).reshape(len(after), -1).all(axis=1)
    return _either(by_row(unchanged, result), jax.lax.stop_gradient(result), compute(after))


@jax.custom_jvp
def _either(keep: Array, kept: Array, fresh: Array) -> Array:
    return jnp.where(keep, kept, fresh)


_either.defjvp(lambda primals, tangents: (_either(*primals), tangents[2]))


def _wide(value: Array) -> Array:
    return widen(value) if jnp.issubdtype(value.dtype, jnp.floating) else value
