"""Applying routed experts one at a time, in programs of a fixed shape: the way of plain JAX."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3 import moe
from kimi_k3.config import Config
from kimi_k3.kernels import Kernels
from kimi_k3.offload.backends import pools
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.ops import widen


class DecodedToken:
    """One decoded token. Its experts may come in any order, since they are added in the order of its route."""

    any_order = True

    def __init__(self, config: Config, work: ExpertWork) -> None:
        self._config, self._work = config, work
        self._chosen = set(work.ids[work.weights != 0].tolist())
        self._outputs: dict[int, Float[Array, "1 latent"]] = {}

    def put_input(self, place: int, z: Float[Array, "1 latent"]) -> None:
        self._z = z

    def apply(self, arrived: dict[int, Packed]) -> Any:
        for expert in (expert for expert in arrived if expert in self._chosen):
            self._outputs[expert] = apply_expert(self._config, _on(self._work.kernels, arrived[expert]), self._z)
        return [self._outputs.get(expert) for expert in arrived]

    def get_sum(self, place: int) -> Sum:
        work, unused = self._work, next(iter(self._outputs.values()), self._z)  # its weight is zero
        outputs = [self._outputs.get(expert, unused) for expert in work.ids[0].tolist()]
        total, norms = weighted_sum(outputs, work.weights)
        return Sum(total, np.asarray(norms) if work.with_norms else None)


class PooledRows:
    """Groups that share a shape, a type of activation and kernels. Their experts must come in ascending order.

    An expert meets its rows in pieces of one shape. All pieces are laid out in a table at the start.
    """

    any_order = False

    def __init__(self, config: Config, works: list[ExpertWork], piece_rows: int) -> None:
        self._config, self._works, self._chunk_rows = config, works, works[0].rows
        self._pool_rows = self._chunk_rows * power_of_two(len(works))  # few sizes, so few compilations
        weights = np.concatenate([work.weights.ravel() for work in works])
        rows = [n * self._chunk_rows + np.arange(r.ids.size) // r.ids.shape[1] for n, r in enumerate(works)]
        order, counts = pools.sorted_choices(works, config.moe.experts)
        self._pieces = -(-counts // piece_rows)
        padding = self._pieces * piece_rows - counts
        # Where each choice of each token lies in the table. The last cell, never used, stands for those not live.
        self._cells = np.full(len(weights), -1)
        self._cells[order] = np.arange(len(order)) + np.repeat(np.cumsum(padding) - padding, counts)
        self._starts = np.cumsum([0, *(work.ids.size for work in works)])

        most_k = max(work.ids.shape[1] for work in works)
        shape = (self._pool_rows * most_k // piece_rows + config.moe.experts + 1, piece_rows)
        table = Pieces(np.full(shape, self._pool_rows, np.int32), np.zeros(shape, weights.dtype))
        table.rows.reshape(-1)[self._cells[order]] = np.concatenate(rows)[order]
        table.weights.reshape(-1)[self._cells[order]] = weights[order]
        self._table = jax.device_put(table)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if place == 0:
            self._inputs = new_pool(z, self._pool_rows)
        else:
            self._inputs = pools.put_rows(self._inputs, z, integers(place * self._chunk_rows))

    @cached_property
    def _sums(self) -> "Sums":
        """Made on first use, when the groups' inputs have been let go of."""
        return empty_sums(self._inputs, self._table, self._works[0].with_norms)

    def apply(self, arrived: dict[int, Packed]) -> Any:
        for expert in arrived:
            packed = _on(self._works[0].kernels, arrived[expert])
            for _ in range(self._pieces[expert]):
                self._sums = add_piece(self._config, packed, self._inputs, self._table, self._sums)
        return self._sums.done

    def get_sum(self, place: int) -> Sum:
        norms = None
        if self._sums.norms is not None:
            cells = self._cells[self._starts[place] : self._starts[place + 1]]
            norms = np.asarray(self._sums.norms).reshape(-1)[cells].reshape(self._works[place].ids.shape)
        return Sum(pools.get_rows(self._sums.totals, integers(place * self._chunk_rows), self._chunk_rows), norms)


def _on(kernels: Kernels, packed: Packed) -> Packed:
    return packed if packed.kernels == kernels else replace(packed, kernels=kernels)


@compiled(static_argnames="config")
def apply_expert(config: Config, packed: Packed, z: Float[Array, "1 latent"]) -> Float[Array, "1 latent"]:
    return moe.expert(config, packed.unpack(), z)


@compiled()
def weighted_sum(
    outputs: list[Float[Array, "1 latent"]], weights: Float[Array, "1 k"]
) -> tuple[Float[Array, "1 latent"], Float[Array, "1 k"]]:
    """The weighted sum of a token's experts, and the norm of each term.

    They are added one by one, so that further terms with a weight of zero change no bit.
    """
    terms = [jnp.where(weight != 0, weight * widen(y), 0) for y, weight in zip(outputs, weights[0], strict=True)]
    return sum(terms[1:], terms[0]), jnp.linalg.norm(jnp.stack(terms, axis=1), axis=-1).astype(jnp.float32)


class Pieces(NamedTuple):
    """For each piece, the rows of the pool that meet an expert, and their weights. Padding lies past the pool's end."""

    rows: Any
    weights: Any


class Sums(NamedTuple):
    totals: Float[Array, "pool latent"]
    norms: Float[Array, "pieces rows"] | None  # of each term, for a trace
    done: Int[Array, ""]  # pieces


@compiled(static_argnames="rows")
def new_pool(first: Float[Array, "chunk latent"], rows: int) -> Float[Array, "pool latent"]:
    return jnp.pad(first, ((0, rows - len(first)), (0, 0)))


@compiled(static_argnames="with_norms")
def empty_sums(inputs: Float[Array, "pool latent"], pieces: Pieces, with_norms: bool) -> Sums:
    norms = jnp.zeros(pieces.rows.shape, jnp.float32) if with_norms else None
    return Sums(jnp.zeros_like(widen(inputs)), norms, jnp.int32(0))


@compiled(static_argnames="config", donate_argnames="sums")
def add_piece(config: Config, packed: Packed, inputs: Float[Array, "pool latent"], pieces: Pieces, sums: Sums) -> Sums:
    """Put the next piece through its expert."""
    rows, weights = pieces.rows[sums.done], pieces.weights[sums.done]
    terms = weights[:, None] * moe.expert(config, packed.unpack(), inputs.at[rows].get(mode="fill", fill_value=0))
    norms = sums.norms
    if norms is not None:
        lengths = jnp.linalg.norm(terms, axis=-1).astype(norms.dtype)
        norms = jax.lax.dynamic_update_index_in_dim(norms, lengths, sums.done, axis=0)
    return Sums(sums.totals.at[rows].add(terms, mode="drop"), norms, sums.done + 1)
