"""Edits: functions that change the value at a site."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array
from numpy.typing import NDArray

from kimi_k3.captures import Positions
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.index_k import AS_RELEASED, IndexK
from kimi_k3.ops import by_row
from kimi_k3.placing import Placement
from kimi_k3.site_table import ids_of, parse_site, read_sites, shape_of
from kimi_k3.sites import INTEGERS, OF_QUERIES, At, Lengths, key_of
from kimi_k3.traced import Function, SiteFunction, Traced, digest_of_array, is_concrete_array, programs_in

Values = ArrayLike | Mapping[str, ArrayLike]  # one array, or one for each layer as a run's `captured` has them
ByLayer = dict[int, dict[str, tuple[Traced, ...]]]  # and then by site

CURE = (
    "Choose tokens by `at.positions` or `at.tokens`, or give a ready edit `positions`, as in "
    "`Edit.add(site, vector, positions=-1)` for the prompt's last token. Take a mean over tokens from a capture "
    "beforehand, and draw noise with a key for each token, `jax.random.fold_in(key, position)`."
)


@dataclass(frozen=True, eq=False)
class Edit:
    """`function(value, at)` gives a site's new value. On the paged model it must treat each token by itself.

    Edit("mlp_out@40", lambda value, at: value + 4 * direction)

    `reads` names earlier sites of the same layer, whose values it then finds in `at.values`:

    Edit("mlp_out@40", lambda value, at: value + at.values["mlp_in"] @ matrix, reads=["mlp_in"])
    """

    site: str
    function: Function
    reads: str | Sequence[str] = field(default=(), kw_only=True)

    @staticmethod
    def add(site: str, vector: Values, *, positions: Positions = None) -> "Edit":
        """Add a vector to each token's value."""

        def function(value: Array, at: At) -> Array:
            return value + _of_layer(vector, site, at, value.shape[1:])

        return _at(_Terms("add", site, vector), positions, function)

    @staticmethod
    def zero(site: str, *, positions: Positions = None, index: int | Sequence[int] | None = None) -> "Edit":
        """Zero each token's value, or only that `index` of its first axis, such as a head."""
        if _name(site) == "expert_ids":
            raise K3Error("Zeroing expert_ids would choose expert 0. To drop an expert, zero expert_weights.")
        if _name(site) == "index_ids":
            raise K3Error("Zeroing index_ids would keep position 0. To drop a position, put -1 in its place.")

        def function(value: Array, at: At) -> Array:
            zeroed = np.zeros(size := value.shape[1], bool)
            try:
                zeroed[slice(None) if index is None else np.ravel(index)] = True
            except IndexError as error:
                raise K3Error(f"The index for {site} must be from 0 to {size - 1}, not {index!r:.40}.") from error
            return jnp.where(by_row(jnp.asarray(zeroed), value[0]), 0, value)

        return _at(_Terms("zero", site, index), positions, function)

    @staticmethod
    def replace(site: str, values: Values, *, positions: Positions = None) -> "Edit":
        """Put in another run's values: one row for each of the `positions`, or else a row for each position from 0."""
        terms = _Terms("replace", site, values)
        counts = {np.shape(array)[:1] for array in _of_site(values, site)} - {()}
        count = counts.pop()[0] if len(counts) == 1 else None
        placement = None if positions is None else Placement.of(positions)
        if placement and isinstance(chosen := placement.chosen, slice) and not placement.from_end:
            if chosen.stop is not None:
                placement = Placement(tuple(range(chosen.stop)[chosen]))
            elif chosen.start or (chosen.step or 1) > 1:
                return _replace_by_length(terms, placement, count)
        if placement and placement.from_end:
            return _replace_by_length(terms, placement, count)

        def function(value: Array, at: At) -> Array:
            rows = _rows_for(value, values, site, at)
            if placement and isinstance(placement.chosen, tuple) and len(rows) == len(placement.chosen):
                return rows[placement.rank(at.positions, None)]
            if len(rows) <= (last := placement.last if placement else 0):
                raise K3Error(f"The values for {site} have {len(rows)} rows, and none for position {last}.")
            return _taken(rows, at.positions, value)

        if placement:
            return _at(terms, placement.chosen, function)
        return _Ready(site, _WithTerms(function, terms), rows=count)

    @staticmethod
    def project_out(site: str, direction: Values, *, positions: Positions = None) -> "Edit":
        """Remove each token's component along a direction, which need not have length 1."""
        for own in _of_site(direction, site):
            if is_concrete_array(own):
                _require_direction(np.asarray(own, np.float64), site)

        def function(value: Array, at: At) -> Array:
            along, axes = _of_layer(direction, site, at, value.shape[1:]), tuple(range(1, value.ndim))
            return value - jnp.sum(value * along, axis=axes, keepdims=True) / jnp.sum(along**2) * along

        return _at(_Terms("project_out", site, direction), positions, function)


class _Terms(NamedTuple):
    """The call that made a ready edit."""

    method: str
    site: str
    argument: Any  # its values, or for `zero` its index

    def digests(self, layers: Sequence[int]) -> list[str]:
        """Of its argument as it is now, in those layers."""
        if self.argument is None:
            return []
        if self.method == "zero":
            return [digest_of_array(np.unique(self.argument))]
        if isinstance(self.argument, Mapping):
            return [digest_of_array(self.argument[key_of(_name(self.site), layer)]) for layer in layers]
        return [digest_of_array(self.argument)]


@dataclass(frozen=True, eq=False)
class _WithTerms:
    """The terms go with the function, so that an edit whose function is replaced does not keep them."""

    function: Callable[..., Any]
    terms: _Terms

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


@dataclass(frozen=True, eq=False)
class _Ready(Edit):
    """A ready edit. It treats each token by itself, and says where it acts."""

    function: Callable[..., Any]
    placement: Placement | None = None
    rows: int | None = None  # of values whose number of rows must suit the sequence
    takes_lengths: bool = False  # whether `function` has the sequence's `Lengths` as a third argument


def require_suited(edits: Sequence[Edit], lengths: Sequence[Lengths], inherited: int = 0) -> None:
    """Refuse an edit that does not fit these sequences. The first `inherited` may be meant for other calls."""
    _require_reach(edits[inherited:], lengths)
    _require_whole_values(edits[inherited:], lengths)
    require_clear_rows(edits, lengths)


def _require_reach(edits: Sequence[Edit], lengths: Sequence[Lengths]) -> None:
    """Refuse a ready edit that acts on none of these sequences."""
    prompt, total = max(lengths)
    for edit in _ready(edits):
        if (placement := edit.placement) is None or any(map(placement.is_reached, lengths)):
            continue
        if not placement.from_end or placement.last >= total:
            raise K3Error(f"The edit of {edit.site} is for position {placement.last}, and there are {total} tokens.")
        where = placement.chosen if isinstance(placement.chosen, slice) else f"position {-placement.from_end}"
        raise K3Error(f"The edit of {edit.site} is for {where}, and the prompt has {prompt} tokens.")


def _require_whole_values(edits: Sequence[Edit], lengths: Sequence[Lengths]) -> None:
    """Refuse values without `positions` that are for none of these sequences, or for only the start of a prompt."""
    longest = max(lengths).prompt
    for edit in _ready(edits):
        if edit.placement is not None or edit.rows is None:
            continue
        if edit.rows < longest or not any(prompt <= edit.rows <= total for prompt, total in lengths):
            raise K3Error(
                f"The values for {edit.site} have {edit.rows} rows, and the prompt has {longest} tokens. "
                "Say where they go with `positions`."
            )


def require_clear_rows(edits: Sequence[Edit], sequences: Sequence[Lengths]) -> None:
    """Refuse values of which it cannot be told, for one of these sequences, where each row goes."""
    for edit, lengths in product(_ready(edits), sequences):
        if edit.placement and edit.rows is not None and edit.placement.is_reached(lengths):
            counts = [edit.placement.count(lengths.prompt, stop) for stop in lengths]
            if edit.rows not in (*counts, *lengths):
                raise K3Error(
                    f"The values for {edit.site} have {edit.rows} rows, and their positions are {counts[0]} of the "
                    f"prompt's {lengths.prompt} tokens. Give a row for each of the positions, as a capture with the "
                    "same `positions` does, or list the positions."
                )


def needs_lengths(edits: Sequence[Edit]) -> bool:
    return any(edit.takes_lengths for edit in _ready(edits))


def length_marks(edits: Sequence[Edit], lengths: Lengths) -> dict[int, int]:
    """The positions from which the edits depend on the sequence's lengths, each with a number that tells those."""
    marks: dict[int, int] = {}
    for edit in _ready(edits):
        if edit.placement and edit.takes_lengths:
            from_end = max(0, lengths.prompt - edit.placement.from_end)
            first = from_end if edit.rows is None else edit.placement.first(lengths.prompt)
            mark = lengths.prompt + (edit.rows is not None) * (lengths.total << 32)
            marks[first] = max(marks.get(first, 0), mark)
    return marks


def _ready(edits: Sequence[Edit]) -> list[_Ready]:
    return [edit for edit in edits if isinstance(edit, _Ready)]


def _at(terms: _Terms, positions: Positions, function: Function) -> Edit:
    if positions is None:
        return _Ready(terms.site, _WithTerms(function, terms))
    placement = Placement.of(positions)

    def there(value: Array, at: At, lengths: Lengths | None = None) -> Array:
        is_chosen = placement.has(at.positions, lengths and lengths.prompt)
        return jnp.where(by_row(is_chosen, value), function(value, at), value)

    return _Ready(terms.site, _WithTerms(there, terms), placement, takes_lengths=bool(placement.from_end))


def _replace_by_length(terms: _Terms, placement: Placement, count: int | None) -> Edit:
    """Only the sequence's length tells whether the values are for these positions or for all."""
    _, site, values = terms
    if count is None and _of_site(values, site):
        raise K3Error(f"The values for {site} must have a row for each token, and as many in every layer.")

    def function(value: Array, at: At, lengths: Lengths) -> Array:
        rows = _rows_for(value, values, site, at)
        is_whole = (len(rows) == lengths.prompt) | (len(rows) == lengths.total)
        is_whole &= len(rows) != placement.count(*lengths)
        places = jnp.where(is_whole, at.positions, placement.rank(at.positions, lengths.prompt))
        is_chosen = placement.has(at.positions, lengths.prompt)
        return jnp.where(by_row(is_chosen, value), _taken(rows, places, value), value)

    return _Ready(site, _WithTerms(function, terms), placement, count, takes_lengths=True)


def _require_direction(direction: NDArray[np.float64], site: str) -> None:
    if not direction.any():
        raise K3Error(f"The direction for {site} is all zeros.")
    if np.square(direction).sum() > np.finfo(np.float32).max:
        raise K3Error(f"The direction for {site} is too long to square in float32. Divide it by its length.")


def _rows_for(value: Array, values: Values, site: str, at: At) -> Array:
    rows = _of_layer(values, site, at)
    if rows.shape[1:] != value.shape[1:]:
        wanted = ", ".join(map(str, value.shape[1:]))
        raise K3Error(f"The values for {site} must be [tokens, {wanted}], not {list(rows.shape)}.")
    return rows


def _taken(rows: Array, places: Array, value: Array) -> Array:
    """A token whose place is past the rows keeps its value."""
    return jnp.where(by_row(places < len(rows), value), rows.at[places].get(mode="clip"), value)


def _of_site(values: Values, site: str) -> list[ArrayLike]:
    if not isinstance(values, Mapping):
        return [values]
    return [own for key, own in values.items() if key.partition("@")[0] == _name(site)]


def _name(site: str) -> str:
    return str(site).partition("@")[0].strip().lower()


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


class SiteEdit(NamedTuple):
    """An edit in those of its layers whose values have one shape."""

    edit: Edit
    name: str
    layers: list[int]
    shape: tuple[int, ...]
    function: SiteFunction

    def terms(self) -> list[Any] | None:
        """What a ready edit is known by, whatever program JAX makes of it. None for a user's function."""
        edit = self.edit
        if not (isinstance(edit, _Ready) and isinstance(edit.function, _WithTerms)):
            return None
        positions: Any = edit.placement and edit.placement.chosen
        if isinstance(positions, slice):
            stop = None if positions.stop is None else int(positions.stop)
            positions = {"start": int(positions.start or 0), "stop": stop, "step": int(positions.step or 1)}
        return [edit.function.terms.method, positions, edit.function.terms.digests(self.layers)]


def trace_edits(
    config: Config,
    edits: Sequence[Edit],
    row_counts: Sequence[int],
    k: int,
    dtype: DTypeLike,
    per_token: bool = False,
    index_k: IndexK = AS_RELEASED,
) -> dict[int, ByLayer]:
    return trace_site_edits(site_edits(config, edits, k, dtype, index_k), row_counts, per_token)


def site_edits(
    config: Config, edits: Sequence[Edit], k: int, dtype: DTypeLike, index_k: IndexK = AS_RELEASED
) -> list[SiteEdit]:
    found = []
    for edit in edits:
        name, layers = parse_site(config, edit.site)
        if name in OF_QUERIES:
            raise K3Error(f"{name} can be captured, and not edited. Edit {OF_QUERIES[name]}.")
        if name == "lens":
            logging.log_first_n(
                logging.WARNING, "Nothing reads the lens, so an edit of it changes only its capture.", 1
            )
        sites = [name, *read_sites(config, name, layers, edit.reads)]
        kinds = [np.dtype(np.int32) if site in INTEGERS else jnp.promote_types(dtype, jnp.float32) for site in sites]
        shapes = {n: [shape_of(index_k.config_in(config, n), site, n, k) for site in sites] for n in layers}
        for of_sites, run in groupby(sorted(layers, key=shapes.__getitem__), shapes.__getitem__):
            alike = list(run)
            token, *read = map(jax.ShapeDtypeStruct, of_sites, kinds)
            ids, reads = (
                ids_of(config, "index_ids" if "index_ids" in sites else name),
                dict(zip(sites[1:], read, strict=True)),
            )
            function = SiteFunction(edit.function, token, alike, ids, _title(edit), needs_lengths([edit]), reads)
            found.append(SiteEdit(edit, name, alike, token.shape, function))
    return found


def trace_site_edits(edits: Sequence[SiteEdit], row_counts: Sequence[int], per_token: bool) -> dict[int, ByLayer]:
    """Check the edits for each number of rows, the most first. Those of one site are applied in their order.

    All are traced for one number before any is for the next, so that a value that one keeps for another has the shape
    that the other expects, and is refused for what it is.
    """
    by_rows: dict[int, ByLayer] = {rows: {} for rows in row_counts}
    for (rows, by_layer), (edit, name, layers, shape, function) in product(by_rows.items(), edits):
        for layer, traced in zip(layers, function.traced(rows), strict=True):
            _require_like(traced.program.result, [rows, *shape], name, _title(edit))
            by_site = by_layer.setdefault(layer, {})
            by_site[name] = (*by_site.get(name, ()), traced)
    for function in users_functions(edits) if per_token else ():
        function.require_per_token(row_counts[0], CURE)
    return by_rows


def users_functions(edits: Sequence[SiteEdit]) -> list[SiteFunction]:
    return [placed.function for placed in edits if not isinstance(placed.edit, _Ready)]


def _title(edit: Edit) -> str:
    return f"The edit of {edit.site}"


def require_per_token_gradients(config: Config, edits: Sequence[Edit], rows: int, k: int, dtype: DTypeLike) -> None:
    """A `custom_vjp` may mix rows where its function does not, as by clipping the norm of the whole gradient."""

    def pulled_back(function: Function, value: Array, at: At) -> Array:
        result, pull = jax.vjp(lambda given: function(given, at), value)
        return pull(jnp.sin(value).astype(result.dtype))[0]  # any gradient that has a row for each token

    for edit in edits:
        if not isinstance(edit, _Ready) and _name(edit.site) not in INTEGERS:
            programs = programs_in(trace_edits(config, [edit], [1], k, dtype))
            if any("custom_vjp" in str(program.jaxpr) for program in programs):
                backward = Edit(edit.site, partial(pulled_back, edit.function), reads=edit.reads)
                trace_edits(config, [backward], (rows, 1), k, dtype, per_token=True)


def _require_like(result: jax.ShapeDtypeStruct, shape: list[int], name: str, title: str) -> None:
    if list(result.shape) != shape:
        raise K3Error(f"{title} turned the shape {shape} into {list(result.shape)}. It must keep it.")
    if name in INTEGERS and not jnp.issubdtype(result.dtype, jnp.integer):
        raise K3Error(f"{title} must return integers, not {result.dtype}.")
