"""Taking gradients back through routed experts one at a time, on any back end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import matmul, with_kernels
from kimi_k3.offload.backends import pools
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.ops import gated, widen

PIECE_ROWS = (8, 32, 128, 512)  # an expert's rows are padded to one of these, so that few programs compile
NOWHERE = 2**31 - 1


class Piece(NamedTuple):
    """Some choices of one expert."""

    rows: Int[Array, "piece"]  # of the pool
    choices: Int[Array, "piece"]  # of the routes, laid end to end
    weights: Float[Array, "piece"]


class ReversePieces:
    """An `ExpertBatch` for works that are `is_reverse`. Their rows are laid end to end in a pool."""

    any_order = False

    def __init__(self, config: Config, works: list[ExpertWork]) -> None:
        self._config = config
        self._works = works
        self._starts = np.cumsum([0, *(work.rows for work in works)]).tolist()
        self._first_choices = np.cumsum([0, *(work.ids.size for work in works)]).tolist()
        order, counts = pools.sorted_choices(works, config.moe.experts)
        self._by_expert = np.split(order, np.cumsum(counts)[:-1])
        pairs = zip(self._starts, works, strict=False)
        self._rows = np.concatenate([start + np.arange(work.ids.size) // work.ids.shape[1] for start, work in pairs])
        self._weights = np.concatenate([work.weights.ravel() for work in works]).astype(np.float32)
        rows, choices = (
            power_of_two(self._starts[-1]),
            power_of_two(self._starts[-1] * max(w.ids.shape[1] for w in works)),
        )
        self._inputs = jnp.zeros((rows, 2 * config.expert_width), jnp.float32)
        self._sums = jnp.zeros((rows, config.expert_width), jnp.float32), jnp.zeros(choices, jnp.float32)

    def put_input(self, place: int, z: Float[Array, "rows 2*latent"]) -> None:
        self._inputs = pools.put_rows(self._inputs, z, integers(self._starts[place]))

    def apply(self, arrived: dict[int, Packed]) -> Any:
        work = self._works[0]
        for expert, packed in arrived.items():
            chosen = self._by_expert[expert]
            for start in range(0, len(chosen), PIECE_ROWS[-1]):
                piece = self._piece(chosen[start : start + PIECE_ROWS[-1]])
                self._sums = pull_expert(
                    self._config, packed, work.kernels, work.dtype, self._inputs, piece, self._sums
                )
        return self._sums

    def get_sum(self, place: int) -> Sum:
        work = self._works[place]
        of_weights = np.asarray(self._sums[1])[self._first_choices[place] :][: work.ids.size].reshape(work.ids.shape)
        return Sum(pools.get_rows(self._sums[0], integers(self._starts[place]), work.rows), of_weights)

    def _piece(self, choices: Any) -> Piece:
        padding = 0, next(size for size in PIECE_ROWS if size >= len(choices)) - len(choices)
        places = (
            np.pad(part.astype(np.int32), padding, constant_values=NOWHERE) for part in (self._rows[choices], choices)
        )
        return Piece._make([*places, np.pad(self._weights[choices], padding)])


@compiled(static_argnames=("config", "dtype"), donate_argnames="sums")
def pull_expert(
    config: Config,
    packed: Packed,
    kernels: Any,
    dtype: str,
    inputs: Float[Array, "pool 2*latent"],
    piece: Piece,
    sums: tuple[Float[Array, "pool latent"], Float[Array, "choices"]],
) -> tuple[Float[Array, "pool latent"], Float[Array, "choices"]]:
    """Add to the gradients of the inputs and of the weights. The weight goes first, which spares the last product."""
    weights = with_kernels(packed.unpack(), kernels)

    def weighted(z: Array, scale: Array) -> Array:
        return matmul(scale[:, None] * widen(gated(config, weights, z)), weights.down)

    z, gradient = jnp.split(inputs.at[piece.rows].get(mode="fill", fill_value=0), 2, axis=1)
    of_z, of_weights = jax.vjp(weighted, z.astype(dtype), piece.weights)[1](gradient)
    return sums[0].at[piece.rows].add(widen(of_z), mode="drop"), sums[1].at[piece.choices].add(of_weights, mode="drop")
