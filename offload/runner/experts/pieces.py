"""Routed experts one at a time, on any back end: for a part of each, for low-rank factors, and for gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3 import moe
from kimi_k3.changes import Changes
from kimi_k3.config import Config
from kimi_k3.kernels import Kernels, matmul, with_kernels
from kimi_k3.kernels.formats import base_of
from kimi_k3.kernels.fusion import apart
from kimi_k3.offload.backends import pools
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import DOWN, HIDDEN, HIDDEN_TO_EDIT, WHOLE, ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.offload.runner.learned import Learned, Places, added, at_places, with_arrays
from kimi_k3.ops import MLPWeights, widen
from kimi_k3.stages import Inline
from kimi_k3.weight_changes import changed_expert

PIECE_ROWS = (8, 32, 128, 512)  # an expert's rows are padded to one of these, so that few programs compile
NOWHERE = 2**31 - 1
FACTORS = "factors"  # as a step: what an expert's low-rank factors add to its output
UNCHANGED: tuple[Changes, ...] = ((), (), ())
PARTS: dict[str, Callable[..., Array]] = {
    HIDDEN: moe.expert_hidden,
    HIDDEN_TO_EDIT: moe.expert_hidden,
    DOWN: moe.expert_down,
}

Sums = tuple[Float[Array, "pool result"], Float[Array, "choices"]]


class Piece(NamedTuple):
    """Some choices of one expert."""

    rows: Int[Array, "piece"]  # of the pool
    choices: Int[Array, "piece"]  # of the routes, laid end to end
    weights: Float[Array, "piece"]


class How(NamedTuple):
    """What the pieces of a batch have in common."""

    config: Config
    step: str
    kernels: Kernels
    dtype: str

    def weights(self, packed: Packed, changes: tuple[Changes, ...]) -> MLPWeights:
        return with_kernels(changed_expert(Inline(), packed.unpack(), changes), self.kernels)


class ExpertPieces:
    """An `ExpertBatch`. Its works' rows are laid end to end in a pool."""

    any_order = False

    def __init__(self, config: Config, works: list[ExpertWork], step: str) -> None:
        first = works[0]
        self._works = works
        self._how = How(config, step, first.kernels, first.dtype)
        self._learned = first.learned.for_experts() if first.learned else Learned()
        # XLA's own products round by their shape, so they always get the same.
        self._sizes = (
            PIECE_ROWS
            if first.backend.is_tuned or first.is_reverse
            else PIECE_ROWS[:1]
            if first.is_decoding
            else PIECE_ROWS[1:2]
        )
        self._starts = np.cumsum([0, *(work.rows for work in works)]).tolist()
        self._first_choices = np.cumsum([0, *(work.ids.size for work in works)]).tolist()
        order, counts = pools.sorted_choices(works, config.moe.experts)
        self._by_expert = np.split(order, np.cumsum(counts)[:-1])
        pairs = zip(self._starts, works, strict=False)
        self._rows = np.concatenate([start + np.arange(work.ids.size) // work.ids.shape[1] for start, work in pairs])
        wide = np.float64 if first.dtype == "float64" else np.float32
        self._weights = np.concatenate([work.weights.ravel() for work in works]).astype(wide)
        rows = power_of_two(self._starts[-1])
        choices = rows * power_of_two(max(work.ids.shape[1] for work in works))
        given, result = first.widths(config)
        self._inputs = jnp.zeros((rows, given), wide)
        self._sums: Sums = jnp.zeros((rows, result), wide), jnp.zeros(choices, wide)

    def put_input(self, place: int, z: Float[Array, "rows given"]) -> None:
        self._inputs = pools.put_columns(self._inputs, [z], integers(self._starts[place]))

    def apply(self, arrived: dict[int, Packed]) -> Any:
        work, most = self._works[0], self._sizes[-1]
        for expert, packed in arrived.items():
            chosen, changes = self._by_expert[expert], work.changes.of(expert) if work.changes else UNCHANGED
            for start in range(0, len(chosen), most):
                arguments = (
                    self._how,
                    packed,
                    changes,
                    self._inputs,
                    self._piece(chosen[start : start + most]),
                    self._sums,
                )
                if work.is_reverse:
                    self._sums = self._learned.run(changes, partial(pull_expert, *arguments))
                else:
                    self._sums = apply_piece(*arguments)
        return self._sums

    def get_sum(self, place: int) -> Sum:
        work, by_choice = self._works[place], None
        if work.learned:
            work.learned.take_in(self._learned)
        if work.with_norms:
            by_choice = np.asarray(self._sums[1], np.float32)[self._first_choices[place] :]
            by_choice = by_choice[: work.ids.size].reshape(work.ids.shape)
        return Sum(pools.get_rows(self._sums[0], integers(self._starts[place]), work.rows), by_choice)

    def _piece(self, choices: Any) -> Piece:
        padding = 0, next(size for size in self._sizes if size >= len(choices)) - len(choices)
        places = (
            np.pad(part.astype(np.int32), padding, constant_values=NOWHERE) for part in (self._rows[choices], choices)
        )
        return Piece._make([*places, np.pad(self._weights[choices], padding)])


@compiled(static_argnames="how", donate_argnames="sums")
def apply_piece(
    how: How, packed: Packed, changes: tuple[Changes, ...], inputs: Float[Array, "pool given"], piece: Piece, sums: Sums
) -> Sums:
    """Factors add the difference that they make, to an output and to its norm. So factors of zero change no bit."""
    weights = how.weights(packed, changes)
    x = inputs.at[piece.rows].get(mode="fill", fill_value=0).astype(how.dtype)
    totals, norms = sums
    if how.step != FACTORS:
        return totals.at[piece.rows].set(PARTS[how.step](how.config, weights, x), mode="drop"), norms
    bases = MLPWeights(*map(base_of, (weights.gate, weights.up, weights.down)))
    adapted, plain = (apart(moe.expert(how.config, one, x), everywhere=True) for one in (weights, bases))
    longer = jnp.abs(piece.weights) * (jnp.linalg.norm(adapted, axis=1) - jnp.linalg.norm(plain, axis=1))
    terms = apart(piece.weights[:, None] * (adapted - plain), everywhere=True)
    return totals.at[piece.rows].add(terms, mode="drop"), norms.at[piece.choices].set(longer, mode="drop")


@compiled(static_argnames=("how", "places"), donate_argnames=("sums", "of_arrays"))
def pull_expert(
    how: How,
    packed: Packed,
    changes: tuple[Changes, ...],
    inputs: Float[Array, "pool given+result"],
    piece: Piece,
    sums: Sums,
    places: Places,
    of_arrays: list[Array],
) -> tuple[Sums, list[Array]]:
    """Add to the gradients of the inputs, of the choices' weights, and of the learned arrays among the changes."""

    def weighted(x: Array, scale: Array, arrays: list[Array]) -> Array:
        weights = how.weights(packed, with_arrays(changes, places, arrays))
        if how.step == WHOLE:  # the choice's weight goes first, which spares the last product
            return matmul(scale[:, None] * moe.expert_hidden(how.config, weights, x), weights.down)
        return PARTS[how.step](how.config, weights, x)

    x, gradient = jnp.split(inputs.at[piece.rows].get(mode="fill", fill_value=0), [sums[0].shape[1]], axis=1)
    of_x, of_scale, new = jax.vjp(weighted, x.astype(how.dtype), piece.weights, at_places(changes, places))[1](gradient)
    sums = sums[0].at[piece.rows].add(widen(of_x), mode="drop"), sums[1].at[piece.choices].add(of_scale, mode="drop")
    return sums, added(of_arrays, new)
