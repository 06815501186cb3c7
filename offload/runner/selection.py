"""From what a pass captures of a chunk to what a user asked for: some of its rows, perhaps reduced on the device."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from kimi_k3.captures import Wanted
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.fixed_shape import FixedShape
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.footprint import FLOAT, capacity_for
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures, Rows, Value
from kimi_k3.offload.runner.programs import note_program
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.site_table import ids_of, shape_of
from kimi_k3.sites import INTEGERS, OF_KEYS, OF_QUERIES, At
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.traced import Program, SiteFunction, Traced

# That are held of a value. Each place of a route has an input and a sum.
COPIES = {**dict.fromkeys(OF_QUERIES, 0), "expert_out": 7, "expert_hidden": 12}
CURE = (
    "Reduce within a token's row, and over tokens afterwards. `at.positions` and `at.tokens` say which token a row is."
)


class Selection:
    """Making one checks the reductions. `keys` is the most tokens that a sequence will have."""

    def __init__(self, config: Config, spec: RunSpec, wanted: list[Wanted], keys: int, chunk_rows: int) -> None:
        self.wanted, self._config, self._spec, self._keys = wanted, config, spec, keys
        self._chunk_rows = chunk_rows
        self.by_layer: dict[int, list[Wanted]] = {}
        for own in wanted:
            self.by_layer.setdefault(own.layer, []).append(own)
        self._shapes = {
            one.key: shape_of(spec.index_k.config_in(config, one.layer), one.site, one.layer, spec.top_k, keys)
            for one in wanted
        }
        self.by_key: dict[str, tuple[SiteFunction, int]] = {}  # each key's reduction, and its place in the layers
        self.reductions: dict[tuple[str, int], Traced] = {}  # by key and rows
        self._applied: set[Program] = set()
        self._sites: dict[tuple[int, ...], frozenset[str]] = {}
        self.forms = {own.key: self._form(own, chunk_rows) for own in wanted}  # each one's type, and a token's shape

    def require_per_token(self, inputs: Inputs) -> None:
        """Refuse a reduction that mixes rows only at these sequences' lengths, positions or tokens."""
        for function in self.functions:
            function.require_per_token_on(inputs, self._chunk_rows, CURE)

    def sites_of(self, captures: tuple[int, ...]) -> frozenset[str]:
        """What a chunk asks for, given the `id` of each capture that has some of its positions."""
        if captures not in self._sites:
            self._sites[captures] = frozenset(f"{w.site}@{w.layer}" for w in self.wanted if id(w.capture) in captures)
        return self._sites[captures]

    def token_bytes(self, own: Wanted) -> int:
        dtype, shape = self.forms[own.key]
        return dtype.itemsize * math.prod(shape)

    @cached_property
    def row_bytes(self) -> int:
        """The most that a row of a chunk holds on the device in one layer, but for the sites in OF_QUERIES."""
        layers = ({w.site: math.prod(self._shapes[w.key]) for w in own} for own in self.by_layer.values())
        return FLOAT * max((sum(COPIES.get(site, 1) * n for site, n in own.items()) for own in layers), default=0)

    @cached_property
    def pattern_bytes(self) -> int:
        """What a row of the sites in OF_QUERIES takes on the device, with its scores."""
        sizes = {one.site: math.prod(self._shapes[one.key]) for one in self.wanted if one.site in OF_QUERIES}
        room = capacity_for(self._keys) / self._keys
        return 3 * FLOAT * sum(math.ceil(size * room) if site in OF_KEYS else size for site, size in sizes.items())

    @property
    def functions(self) -> list[SiteFunction]:
        """Its reductions, each once."""
        return [function for function, place in self.by_key.values() if place == 0]

    def begin_reducing(self, layer: int, captured: Captures) -> None:
        """Start the reductions that take a whole group."""
        for wanted in self.by_layer.get(layer, ()):
            if wanted.capture.reduce and wanted.capture.positions is None and wanted.site not in OF_QUERIES:
                self._reduce_all(wanted, captured[wanted.site].value)

    def take(self, wanted: Wanted, chunk: Chunk, captured: Rows, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Those rows of a chunk's captured value, none of them twice. The result may last only as long as the value."""
        if wanted.site in OF_QUERIES:
            places = rows if chunk.queries is None else np.searchsorted(chunk.queries, rows)
            pattern = np.asarray(captured)
            if wanted.site in OF_KEYS:
                pattern = pattern[..., : self._keys]
                later = [*[(0, 0)] * (pattern.ndim - 1), (0, self._keys - pattern.shape[-1])]
                pattern = np.pad(pattern, later, constant_values=OF_KEYS[wanted.site])
            if wanted.capture.reduce:
                return self._reduce_some(wanted, chunk, pattern, places, rows, len(pattern))
            return pattern[places].astype(self.forms[wanted.key][0], copy=False)
        if not wanted.capture.reduce:
            return np.asarray(captured)[as_slice(rows)].astype(self.forms[wanted.key][0], copy=False)
        places = captured.member.start + rows
        if wanted.capture.positions is None:
            return self._reduce_all(wanted, captured.value).on_host[places]
        return self._reduce_some(wanted, chunk, captured.value.array, places, rows, chunk.rows)

    def _reduce_all(self, wanted: Wanted, value: Value) -> Value:
        """Once for a whole group."""
        if (key := (self, wanted.key)) not in value.reduced:
            group = value.group
            reduction = self._noted(self._reduction(wanted, group.chunk_rows))
            arguments = value.array, None, group.at(wanted.layer), group.flags_of(group.members)
            reduced = _reduce(group.shape(reduction.program.calls_back), reduction, *arguments)
            value.reduced[key] = Value(reduced, group, value.fetch)
        return value.reduced[key]

    def _reduce_some(
        self, wanted: Wanted, chunk: Chunk, value: Any, places: NDArray[np.intp], rows: NDArray[np.intp], size: int
    ) -> NDArray[Any]:
        """The function is given only those `rows` of the chunk, which lie at these `places` of the value."""
        padded = np.minimum(np.arange(size), len(rows) - 1)
        at = At(np.int32(wanted.layer), np.int32(chunk.position + rows[padded]), chunk.ids[rows[padded]])
        reduction = self._noted(self._reduction(wanted, size))
        return np.asarray(_reduce(FixedShape(size), reduction, value, places[padded], at, None))[: len(rows)]

    def _noted(self, reduction: Traced) -> Traced:
        if reduction.program not in self._applied:
            self._applied.add(reduction.program)
            note_program(reduction.program)
        return reduction

    def _form(self, wanted: Wanted, rows: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if not wanted.capture.reduce:
            return self._dtype(wanted), self._shapes[wanted.key]
        is_new = wanted.key not in self.by_key
        self.reductions |= {(wanted.key, count): self._reduction(wanted, count) for count in (rows, 1)}
        many, one = (self.reductions[wanted.key, count].program.result for count in (rows, 1))
        if (many.shape[:1], one.shape) != ((rows,), (1, *many.shape[1:])):
            raise K3Error(
                f"The reduction of {wanted.key} turned {rows} rows into the shape {list(many.shape)}. It gets any run "
                "of tokens, and must keep a row for each. Reduce over tokens afterwards."
            )
        if is_new:
            self.by_key[wanted.key][0].require_per_token(rows, CURE)
        return np.dtype(many.dtype), many.shape[1:]

    def _dtype(self, own: Wanted) -> np.dtype[Any]:
        return np.dtype(np.int32 if own.site in INTEGERS else jnp.promote_types(self._spec.dtype, np.float32))

    def _reduction(self, wanted: Wanted, rows: int) -> Traced:
        if wanted.key not in self.by_key:
            assert wanted.capture.reduce
            shape = self._shapes[wanted.key]
            alike = [
                other for other in self.wanted if other.capture is wanted.capture and self._shapes[other.key] == shape
            ]
            token = jax.ShapeDtypeStruct(shape, self._dtype(wanted))
            layers = [other.layer for other in alike]
            title = f"The reduction of {wanted.capture.site}"
            function = SiteFunction(wanted.capture.reduce, token, layers, ids_of(self._config, wanted.site), title)
            self.by_key |= {other.key: (function, place) for place, other in enumerate(alike)}
        function, place = self.by_key[wanted.key]
        return function.traced(rows)[place]


def as_slice(places: NDArray[np.intp]) -> Any:
    """If they are consecutive."""
    is_run = len(places) == 1 or (np.diff(places) == 1).all()
    return slice(places[0], places[-1] + 1) if is_run else places


def selections_for(
    config: Config, specs: list[RunSpec], wanted: list[Wanted], lengths: list[int], chunk_rows: int
) -> list[Selection]:
    """For sequences with these specs and lengths. They share one, and so its reductions, unless their shapes differ."""
    has_keys = any(one.site in OF_KEYS for one in wanted)
    forms = [(spec.top_k, length if has_keys else 0) for spec, length in zip(specs, lengths, strict=True)]
    by_form = dict(zip(forms, specs, strict=True))
    made = {
        form: Selection(config, spec, wanted, form[1] or max(lengths), chunk_rows) for form, spec in by_form.items()
    }
    return [made[form] for form in forms]


def edit_bytes(config: Config, spec: RunSpec) -> int:
    """Like `Selection.row_bytes`. A pass holds more only for the sites that edits read, and for each choice's own."""
    sites = spec.edits.reads | {"expert_hidden", "expert_out"}.intersection(spec.edits.sites)
    return sum(COPIES.get(site, 1) * site_bytes(config, spec, site) for site in sites)


def site_bytes(config: Config, spec: RunSpec, site: str) -> int:
    """Of a token, in the layer where it is largest."""
    each = (shape_of(spec.index_k.config_in(config, n), site, n, spec.top_k) for n in range(config.layers))
    return FLOAT * max(map(math.prod, each))


@compiled(static_argnames="shape")
def _reduce(
    shape: FixedShape, function: Traced, value: Array, places: Array | None, at: At, live: Array | None
) -> Array:
    def apply(rows: Array, positions: Array, tokens: Array) -> Array:
        return function(
            rows.astype(jnp.float32) if rows.dtype == jnp.bfloat16 else rows, At(at.layer, positions, tokens)
        )

    taken = value if places is None else value[places]
    return shape.map(apply, taken, at.positions, at.tokens, live=None if live is None else live != 0)
