"""Edits: functions that change the value at a site."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool

from kimi_k3.captures import Positions, check_positions
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.sites import INTEGER, READ_ONLY, At, by_row, key_of, parse_site, shape_of
from kimi_k3.traced import Function, Traced, trace_layers

Values = ArrayLike | Mapping[str, ArrayLike]  # one array, or one for each layer as a run's `captured` has them
ByLayer = dict[int, dict[str, tuple[Traced, ...]]]  # and then by site


@dataclass(frozen=True, eq=False)
class Edit:
    """`function(value, at)` gives a site's new value. Its rows are any run of tokens, so treat each by itself.

    Edit("mlp_out@40", lambda value, at: value + 4 * direction)
    """

    site: str
    function: Function

    @staticmethod
    def add(site: str, vector: Values, *, positions: Positions = None) -> "Edit":
        """Add a vector to each token's value."""
        return _at(site, positions, lambda value, at: value + _of_layer(vector, site, at, value.shape[1:]))

    @staticmethod
    def zero(site: str, *, positions: Positions = None, index: int | Sequence[int] | None = None) -> "Edit":
        """Zero each token's value, or only that `index` of its first axis, such as a head."""
        if _name(site) == INTEGER:
            raise K3Error(f"Zeroing {INTEGER} would choose expert 0. To drop an expert, zero expert_weights.")

        def function(value: Array, at: At) -> Array:
            zeroed = np.zeros(size := value.shape[1], bool)
            try:
                zeroed[slice(None) if index is None else np.ravel(index)] = True
            except IndexError as error:
                raise K3Error(f"The index for {site} must be from 0 to {size - 1}, not {index!r:.40}.") from error
            return jnp.where(by_row(jnp.asarray(zeroed), value[0]), 0, value)

        return _at(site, positions, function)

    @staticmethod
    def replace(site: str, values: Values, *, positions: Positions = None) -> "Edit":
        """Put in another run's values: one row for each of the `positions`, or else a row for each position from 0."""
        if isinstance(positions, slice) and min(check_positions(positions)) >= 0 and positions.stop is not None:
            positions = range(positions.stop)[positions]

        def function(value: Array, at: At) -> Array:
            rows = _of_layer(values, site, at)
            if rows.shape[1:] != value.shape[1:]:
                wanted = ", ".join(map(str, value.shape[1:]))
                raise K3Error(f"The values for {site} must be [tokens, {wanted}], not {list(rows.shape)}.")
            if isinstance(positions, Iterable | Integral) and len(rows) == np.size(positions):
                return rows[jnp.argmax(at.positions[:, None] == np.ravel(positions), axis=1)]
            if len(rows) <= (last := _last(positions)):
                raise K3Error(f"The values for {site} have {len(rows)} rows, and none for position {last}.")
            return jnp.where(by_row(at.positions < len(rows), value), rows.at[at.positions].get(mode="clip"), value)

        if positions is None and len(counts := {np.shape(own)[:1] for own in _of_site(values, site)} - {()}) == 1:
            return _Placed(site, function, rows=counts.pop()[0])
        return _at(site, positions, function)

    @staticmethod
    def project_out(site: str, direction: Values, *, positions: Positions = None) -> "Edit":
        """Remove each token's component along a direction, which need not have length 1."""
        if any(isinstance(own, np.ndarray) and not own.any() for own in _of_site(direction, site)):
            raise K3Error(f"The direction for {site} is all zeros.")

        def function(value: Array, at: At) -> Array:
            along, axes = _of_layer(direction, site, at, value.shape[1:]), tuple(range(1, value.ndim))
            return value - jnp.sum(value * along, axis=axes, keepdims=True) / jnp.sum(along**2) * along

        return _at(site, positions, function)


@dataclass(frozen=True, eq=False)
class _Placed(Edit):
    """A ready edit that says where it acts, so that `require_reach` can check it."""

    last: int = 0  # the position that a sequence must reach
    rows: int | None = None  # of values that stand for a whole sequence


Edits = Edit | Sequence[Edit]


def require_reach(edits: Sequence[Edit], lengths: list[tuple[int, int]]) -> None:
    """Refuse a ready edit that suits none of a call's sequences. `lengths` are each one's prompt and most tokens."""
    prompt, total = max(lengths)
    for edit in (edit for edit in edits if isinstance(edit, _Placed)):
        if all(total <= edit.last for _, total in lengths):
            raise K3Error(f"The edit of {edit.site} is for position {edit.last}, and there are {total} tokens.")
        if edit.rows is not None and not any(prompt <= edit.rows <= total for prompt, total in lengths):
            raise K3Error(
                f"The values for {edit.site} have {edit.rows} rows, and the prompt has {prompt} tokens. "
                "Say where they go with `positions`."
            )


def _at(site: str, positions: Positions, function: Function) -> Edit:
    if positions is None:
        return Edit(site, function)
    if min(check_positions(positions), default=0) < 0:
        raise K3Error("An edit's positions count from 0, since it does not know where its sequence will end.")

    def there(value: Array, at: At) -> Array:
        return jnp.where(by_row(_among(at, positions), value), function(value, at), value)

    return _Placed(site, there, last=_last(positions))


def _last(positions: Positions) -> int:
    """The last that must exist: a slice may run past the end."""
    if positions is None or isinstance(positions, slice):
        return (positions and positions.start) or 0
    return max(check_positions(positions), default=0)


def _of_site(values: Values, site: str) -> list[ArrayLike]:
    if not isinstance(values, Mapping):
        return [values]
    return [own for key, own in values.items() if key.partition("@")[0] == _name(site)]


def _name(site: str) -> str:
    return str(site).partition("@")[0].strip().lower()


def _among(at: At, positions: Any) -> Bool[Array, "rows"]:
    if not isinstance(positions, slice):
        return (at.positions[:, None] == np.ravel(positions).astype(np.int32)).any(axis=1)
    start, stop, step = jnp.asarray(np.array(positions.indices(2**31 - 1), np.int32))
    return (start <= at.positions) & (at.positions < stop) & ((at.positions - start) % step == 0)


def _of_layer(values: Values, site: str, at: At, shape: tuple[int, ...] | None = None) -> Array:
    """With a `shape`, it is broadcast to that."""
    if isinstance(values, Mapping):
        if (key := key_of(_name(site), int(at.layer))) not in values:
            raise K3Error(f"The edit of {site} was given no {key}. Capture it in the other run.")
        values = values[key]
    array = jnp.asarray(values)
    if shape is None:
        return array
    try:
        return jnp.broadcast_to(array, (1, *shape))
    except ValueError as error:
        raise K3Error(f"The vector for {site} must have the shape {list(shape)}, not {list(array.shape)}.") from error


def listed(edits: Edits) -> list[Edit]:
    given: list[Any] = list(edits) if isinstance(edits, Iterable) else [edits]
    if not all(isinstance(edit, Edit) and callable(edit.function) for edit in given):
        raise K3Error(
            "An edit needs a site and a function, as in edits=[Edit('mlp_out@3', lambda value, at: 2 * value)]."
        )
    return given


def trace_edits(config: Config, edits: Edits, rows: int, k: int, dtype: DTypeLike) -> ByLayer:
    """Check the edits for so many rows. Those of one site are applied in their order."""
    by_layer: ByLayer = {}
    for edit in listed(edits):
        (name, layers), title = parse_site(config, edit.site), f"The edit of {edit.site}"
        if name == READ_ONLY:
            raise K3Error(f"{name} can be captured, and not edited. Edit attn_heads.")
        if name == "lens":
            logging.log_first_n(
                logging.WARNING, "Nothing reads the lens, so an edit of it changes only its capture.", 1
            )
        kind = np.dtype(np.int32) if name == INTEGER else jnp.promote_types(dtype, jnp.float32)
        shapes = {layer: (rows, *shape_of(config, name, layer, k)) for layer in layers}
        for shape, run in groupby(sorted(layers, key=shapes.__getitem__), shapes.__getitem__):
            alike, value = list(run), jax.ShapeDtypeStruct(shape, kind)
            for layer, traced in zip(alike, trace_layers(edit.function, value, alike, title), strict=True):
                result, own = traced.program.result, by_layer.setdefault(layer, {})
                if result.shape != shape:
                    raise K3Error(f"{title} turned the shape {list(shape)} into {list(result.shape)}. It must keep it.")
                if name == INTEGER and not jnp.issubdtype(result.dtype, jnp.integer):
                    raise K3Error(f"{title} must return integers, not {result.dtype}.")
                own[name] = (*own.get(name, ()), traced)
    return by_layer
