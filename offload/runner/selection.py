"""From what a pass captures of a chunk to what a user asked for: some of its rows, perhaps reduced on the device."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from numpy.typing import NDArray

from kimi_k3.captures import Wanted
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.memory.footprint import FLOAT, capacity_for
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.runner.stages import stage
from kimi_k3.sites import INTEGER, READ_ONLY, At, shape_of
from kimi_k3.traced import Traced, digest_of_all, trace_layers

COPIES = {READ_ONLY: 0, "expert_out": 7}  # that are held of a value; each place of a route has an input and a sum


class Selection:
    """Making one checks the reductions. `keys` is the most tokens that a sequence will have."""

    def __init__(self, config: Config, spec: RunSpec, wanted: list[Wanted], keys: int, chunk_rows: int) -> None:
        self.wanted, self._config, self._spec, self._keys = wanted, config, spec, keys
        self.by_layer: dict[int, list[Wanted]] = {}
        for own in wanted:
            self.by_layer.setdefault(own.layer, []).append(own)
        self._shapes = {own.key: shape_of(config, own.site, own.layer, spec.top_k, keys) for own in wanted}
        self._traced: dict[tuple[str, int], Traced] = {}
        self.forms = {own.key: self._form(own, chunk_rows) for own in wanted}  # each one's type, and a token's shape

    def token_bytes(self, own: Wanted) -> int:
        dtype, shape = self.forms[own.key]
        return dtype.itemsize * math.prod(shape)

    @property
    def row_bytes(self) -> int:
        """The most that a row of a chunk holds on the device in one layer, but for `mla_pattern`."""
        layers = ({w.site: math.prod(self._shapes[w.key]) for w in own} for own in self.by_layer.values())
        return FLOAT * max((sum(COPIES.get(site, 1) * n for site, n in own.items()) for own in layers), default=0)

    @property
    def pattern_bytes(self) -> int:
        """What a row of `mla_pattern` takes on the device, with its scores."""
        is_wanted = any(own.site == READ_ONLY for own in self.wanted)
        return is_wanted * 3 * FLOAT * self._config.mla.heads * capacity_for(self._keys)

    def digest(self) -> str:
        """Of what the reductions do. Ask before any is applied."""
        return digest_of_all(self._traced)

    def take(self, own: Wanted, chunk: Chunk, value: Any, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Those rows of a chunk's captured value, none of them twice."""
        places, size = rows, chunk.rows
        if own.site == READ_ONLY:
            places = rows if chunk.queries is None else np.searchsorted(chunk.queries, rows)
            value, size = np.asarray(value)[..., : self._keys], len(value)
            value = np.pad(value, ((0, 0), (0, 0), (0, self._keys - value.shape[-1])))
        if not own.capture.reduce:
            return np.asarray(value)[places].astype(self.forms[own.key][0], copy=False)
        padded = np.minimum(np.arange(size), len(rows) - 1)
        tokens, positions = (part[rows[padded]] for part in chunk.tokens_and_positions)
        at = At(np.int32(own.layer), positions, tokens)
        return np.asarray(_reduce(self._reduction(own, size), value, places[padded], at))[: len(rows)]

    def _form(self, own: Wanted, rows: int) -> tuple[np.dtype[Any], tuple[int, ...]]:
        if not own.capture.reduce:
            return self._dtype(own), self._shapes[own.key]
        many, one = (self._reduction(own, count).program.result for count in (rows, 1))
        if (many.shape[:1], one.shape) != ((rows,), (1, *many.shape[1:])):
            raise K3Error(
                f"The reduction of {own.key} turned {rows} rows into the shape {list(many.shape)}. It gets any run of "
                "tokens, and must keep a row for each. Reduce over tokens afterwards."
            )
        return np.dtype(many.dtype), many.shape[1:]

    def _dtype(self, own: Wanted) -> np.dtype[Any]:
        return np.dtype(np.int32 if own.site == INTEGER else jnp.promote_types(self._spec.dtype, np.float32))

    def _reduction(self, own: Wanted, rows: int) -> Traced:
        if (own.key, rows) not in self._traced:
            assert own.capture.reduce
            shape = self._shapes[own.key]
            alike = [w for w in self.wanted if w.capture is own.capture and self._shapes[w.key] == shape]
            value, title = (
                jax.ShapeDtypeStruct((rows, *shape), self._dtype(own)),
                f"The reduction of {own.capture.site}",
            )
            traced = trace_layers(own.capture.reduce, value, [w.layer for w in alike], title)
            self._traced |= {(w.key, rows): one for w, one in zip(alike, traced, strict=True)}
        return self._traced[own.key, rows]


def edit_bytes(config: Config, spec: RunSpec) -> int:
    """Like `Selection.row_bytes`. Only an edit of `expert_out` makes a pass hold more than it would."""
    return FLOAT * COPIES["expert_out"] * spec.top_k * config.expert_width if "expert_out" in spec.edits.sites else 0


@stage
def _reduce(function: Traced, value: Array, rows: Int[Array, "rows"], at: At) -> Array:
    taken = value[rows]
    return function(taken.astype(jnp.float32) if taken.dtype == jnp.bfloat16 else taken, at)
