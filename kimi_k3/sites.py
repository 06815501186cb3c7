"""Sites: the named values inside the model, which can be captured, edited and differentiated.

A stage passes each of its values through `sites(name, value)`. With nothing to do there, that is the value itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool

from kimi_k3.errors import K3Error
from kimi_k3.fixed_shape import AS_THEY_ARE, FixedShape
from kimi_k3.kernels.formats import STATIC
from kimi_k3.kernels.fusion import apart
from kimi_k3.ops import by_row, widen


class Values(dict[str, Any]):
    """Of the sites that an edit reads."""

    def __missing__(self, site: str) -> Any:
        raise K3Error(f"at.values has no {site!r:.40}. It has the sites that an edit names, as in reads=['mlp_in'].")


jax.tree_util.register_pytree_node(Values, lambda values: ([dict(values)], None), lambda _, parts: Values(*parts))


class At(NamedTuple):
    """Where the rows of a value are."""

    layer: Any  # an integer, which may be traced
    positions: Any  # int32 [rows], in their sequence
    tokens: Any  # likewise, their ids

    @property
    def values(self) -> Values:
        """With the same rows."""
        return Values()


class Lengths(NamedTuple):
    """Of a sequence. In a program they are arrays, with those of each row's sequence."""

    prompt: Any
    total: Any  # the most tokens that it will have


UNLAYERED = ("embedding", "final")  # they go with the first layer and the last, and are named without one
INTEGERS = frozenset({"expert_ids", "index_ids"})


# These sites are computed only for the rows that are asked for, and nothing reads them. Each has what to edit instead.
OF_QUERIES = {"mla_pattern": "attn_heads", "index_scores": "index_ids", "kda_state": "kda_decay or kda_beta"}
# Those of them whose last axis has a value for each key, with the value of a key that a row does not see.
OF_KEYS = {"mla_pattern": 0, "index_scores": -math.inf}


def key_of(name: str, layer: int | str) -> str:
    return name if name in UNLAYERED else f"{name}@{layer}"


def layer_ranges(layers: list[int], between: str = ", ") -> str:
    firsts, lasts = ([n for n in layers if n + step not in layers] for step in (-1, 1))
    return between.join(
        f"{first}-{last}" if first < last else f"{first}" for first, last in zip(firsts, lasts, strict=True)
    )


class ForRows(NamedTuple):
    """Edits that only some of a group's sequences have."""

    flags: Any  # [rows]: 1 for their tokens
    functions: tuple[Any, ...]

    @property
    def reads(self) -> list[str]:
        return [site for function in self.functions for site in function.reads]


@register_dataclass
@dataclass(frozen=True)
class Hooks:
    """What a stage is to do at its sites. It is an argument of the compiled stage."""

    capture: frozenset[str] = field(default=frozenset(), metadata=STATIC)
    edits: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # each is a `Traced`, or `ForRows`
    read: frozenset[str] = field(default=frozenset(), metadata=STATIC)  # sites whose values some edit is given
    earlier: dict[str, Array] = field(default_factory=dict)  # those values, where an earlier stage has made them
    at: At | None = None
    live: Any = None  # [rows]: 0 for padding, if there is any
    queries: Any = None  # the rows that a site in OF_QUERIES has
    lengths: Lengths | None = None  # of each row's sequence, for edits that count from the prompt's end
    probes: dict[str, Array] = field(default_factory=dict)  # zeros that are added, so their gradient is the site's
    checked: frozenset[str] = field(default=frozenset(), metadata=STATIC)  # sites whose values a user's policy gives
    shape: FixedShape = field(default=AS_THEY_ARE, metadata=STATIC)  # of the rows that an edit is given
    parts_everywhere: bool = field(default=False, metadata=STATIC)  # whether sites are barriers off a GPU too


class Seen(NamedTuple):
    values: dict[str, Array]  # floats are float32 or wider
    sound: dict[str, Bool[Array, "rows"]]  # for each complaint, the rows that give no cause for it. It names a {layer}
    gradients: dict[str, Array]  # at the captured sites, if the stage ran under `vjp`


class Sites:
    """Carries out some `Hooks` while a stage is traced.

    XLA fuses nothing across a site, with or without hooks. So a capture, or an edit that changes no value, leaves the
    bits alone.
    """

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.seen = Seen({}, {}, {})

    def __call__(self, name: str, value: Array) -> Array:
        hooks = self.hooks
        value = self.apart(value)
        if name in hooks.edits:
            value = self.apart(self._edited(name, value))
        if name in hooks.probes:
            value += hooks.probes[name].astype(value.dtype)
        if name in hooks.capture or name in hooks.read:
            self.seen.values[name] = _wide(value)
        return value

    def apart(self, values: Any) -> Any:
        """The barrier that a site is."""
        return apart(values, self.hooks.parts_everywhere)

    def wants(self, name: str) -> bool:
        """Ask this before computing a value that a plain run has no need of."""
        return name in self.hooks.capture or name in self.hooks.edits or name in self.hooks.read

    def changes(self, name: str) -> bool:
        return name in self.hooks.edits or name in self.hooks.probes

    def distrusts(self, name: str) -> bool:
        """Whether a user's function gives the value."""
        return name in self.hooks.checked or name in self.hooks.edits

    def require(self, is_sound: Bool[Array, "rows"], complaint: str) -> None:
        self.seen.sound[complaint] = is_sound

    def by_token(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For work with sums that only a site needs: its result for a row does not depend on the other rows."""
        return self.hooks.shape.map(function, *arguments, live=self._live())

    def redone(self, name: str, result: Array, value: Array, compute: Callable[..., Array], *others: Array) -> Array:
        """Visit a site whose `value` a kernel never holds, though its `result` is `compute(value, *others)`.

        That is computed for the rows that the site changes. The rest keep their bits.
        """
        after = self(name, value)
        if not self.changes(name):
            return result
        return where_changed(has_changed(value, after), self.by_token(compute, after, *others), result)

    def _live(self) -> Bool[Array, "rows"] | None:
        return None if self.hooks.live is None else self.hooks.live != 0

    def _value_of(self, site: str) -> Array:
        return self.seen.values[site] if site in self.seen.values else self.hooks.earlier[site]

    def _edited(self, name: str, value: Array) -> Array:
        at, given = self.hooks.at, _wide(value)
        assert at is not None

        edits = self.hooks.edits[name]
        values = {site: self._value_of(site) for edit in edits for site in edit.reads}
        owners = [edit.flags if isinstance(edit, ForRows) else None for edit in edits]

        def apply(rows: Array, positions: Array, tokens: Array, lengths: Any, values: Any, owners: list[Any]) -> Array:
            for edit, flags in zip(edits, owners, strict=True):
                edited = rows
                for function in (edit,) if flags is None else edit.functions:
                    edited = function(edited, At(at.layer, positions, tokens), lengths, values).astype(given.dtype)
                rows = edited if flags is None else jnp.where(by_row(flags != 0, rows), edited, rows)
            return rows

        edited = self.by_token(apply, given, at.positions, at.tokens, self.hooks.lengths, values, owners)
        if (live := self._live()) is not None:
            edited = jnp.where(by_row(live, value), edited, given)
        key = key_of(name, "{layer}")
        self.require(_is_finite(edited) | ~_is_finite(given), f"The edit of {key} returned NaN or infinity.")
        return edited.astype(value.dtype)


NO_SITES = Sites(Hooks())


def has_changed(before: Array, after: Array) -> Bool[Array, "rows"]:
    return (after != before).reshape(len(after), -1).any(axis=1)


def where_changed(is_changed: Bool[Array, "rows"], fresh: Array, kept: Array) -> Array:
    """The other rows keep their bits. Every row has the gradient of `fresh`."""
    return _either(by_row(~is_changed, kept), jax.lax.stop_gradient(kept), fresh)


def _is_finite(values: Array) -> Bool[Array, "rows"]:
    return jnp.isfinite(values).reshape(len(values), -1).all(axis=1)


@jax.custom_jvp
def _either(keep: Array, kept: Array, fresh: Array) -> Array:
    return jnp.where(keep, kept, fresh)


_either.defjvp(lambda primals, tangents: (_either(*primals), tangents[2]))


def _wide(value: Array) -> Array:
    return widen(value) if jnp.issubdtype(value.dtype, jnp.floating) else value
