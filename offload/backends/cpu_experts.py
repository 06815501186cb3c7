"""Applying all the routed experts that have arrived in one call of the CPU's kernels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels
from kimi_k3.kernels.cpu import products
from kimi_k3.kernels.cpu.products import Choices
from kimi_k3.kernels.simulated import Grid
from kimi_k3.offload.backends import pools
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.footprint import power_of_two

CALL_SIZES = (16, 128)  # the experts of a call are padded to one of these, so that few programs compile


def _in_calls(chosen: dict[int, Packed], counts: NDArray[np.intp]) -> Iterator[tuple[list[Packed], NDArray[np.int32]]]:
    """For each call, its experts; and each one's first choice and number of them, given how many every expert has."""
    left, firsts = list(chosen), np.cumsum(counts) - counts
    while experts := left[: CALL_SIZES[-1]]:
        size, left = next(size for size in CALL_SIZES if size >= len(experts)), left[len(experts) :]
        spans = np.zeros((size, 2), np.int32)
        spans[: len(experts), 0], spans[: len(experts), 1] = firsts[experts], counts[experts]
        yield [chosen[expert] for expert in experts] + [chosen[experts[0]]] * (size - len(experts)), spans


class GroupedExperts:
    """Groups of one kind, laid end to end in a pool of rows.

    A prompt's experts must come in ascending order, and are added as they come. A decoded token's may come in any
    order: each of its terms has a row of its own, and they are added at the end, in the order of its route.
    """

    def __init__(self, config: Config, works: list[ExpertWork]) -> None:
        self._config = config
        self._works = works
        self._grid = works[0].grid
        self._k = max(work.ids.shape[1] for work in works)
        self.any_order = works[0].is_decoding
        *self._starts, rows = np.cumsum([0, *(work.rows for work in works)]).tolist()
        self._rows = power_of_two(rows) if works[1:] else rows
        order, self._counts = pools.sorted_choices(works, config.moe.experts)
        cells = np.arange(self._rows * self._k, dtype=np.int32).reshape(self._rows, self._k)
        by_group = (cells[start:][: len(r.ids), : r.ids.shape[1]] for start, r in zip(self._starts, works, strict=True))
        self._cells = np.concatenate([part.ravel() for part in by_group])[order]  # of each choice, in [rows, k]

        table = Choices(*(np.zeros(cells.size, dtype) for dtype in (np.int32, np.int32, np.float32)))
        table.sources[: len(order)] = self._cells // self._k
        table.targets[: len(order)] = self._cells if works[0].is_decoding else self._cells // self._k
        table.weights[: len(order)] = np.concatenate([work.weights.ravel() for work in works])[order]
        self._choices = jax.device_put(table) if works[1:] else table

    @cached_property
    def _sums(self) -> tuple[Float[Array, "targets latent"], Float[Array, "choices"]]:
        """The totals and the norms. They are made on first use, when the groups' inputs have been let go of."""
        choices = self._rows * self._k
        return empty_sums(choices if self._works[0].is_decoding else self._rows, self._config.expert_width, choices)

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        if not self._works[1:]:
            self._inputs = z
            return
        if place == 0:
            self._inputs = jnp.zeros((self._rows, z.shape[1]), jnp.float32)
        self._inputs = pools.put_columns(self._inputs, [z], integers(self._starts[place]))

    def apply(self, arrived: dict[int, Packed]) -> Any:
        work = self._works[0]
        chosen = {expert: packed for expert, packed in arrived.items() if self._counts[expert]}
        for group, spans in _in_calls(chosen, self._counts):
            arrays = spans, self._inputs, self._choices, *self._sums
            self._sums = apply_experts(self._config, group, *arrays, work.kernels, work.dtype, self._grid)
        return self._sums

    def get_sum(self, place: int) -> Sum:
        work, start = self._works[place], self._starts[place]
        totals, _ = self._sums
        if work.is_decoding:
            total = add_terms(totals, integers(start), work.rows, self._k)
        else:
            total = pools.get_rows(totals, integers(start), work.rows) if self._works[1:] else totals
        return Sum(
            total, self._norms_by_token[start:][: len(work.ids), : work.ids.shape[1]] if work.with_norms else None
        )

    @cached_property
    def _norms_by_token(self) -> NDArray[np.float32]:
        norms = np.zeros((self._rows, self._k), np.float32)
        norms.reshape(-1)[self._cells] = np.asarray(self._sums[1])[: len(self._cells)]
        return norms


@compiled(static_argnames=("config", "dtype", "grid"), donate_argnames=("totals", "norms"))
def apply_experts(
    config: Config,
    group: list[Packed],
    spans: Int[Array, "experts 2"],
    z: Float[Array, "sources latent"],
    choices: Choices,
    totals: Float[Array, "targets latent"],
    norms: Float[Array, "choices"],
    kernels: Kernels,
    dtype: str,
    grid: Grid | None = None,
) -> tuple[Float[Array, "targets latent"], Float[Array, "choices"]]:
    """`moe.expert` for each expert on the rows that chose it, weighted and added, in one call of the CPU's kernels."""
    columns: Any = range(len(group[0].offsets))
    layout = replace(group[0], offsets=columns, kernels=kernels).unpack()
    buffers, offsets = [packed.buffer for packed in group], jnp.stack([packed.offsets for packed in group])
    experts = products.ExpertGroup((layout.gate, layout.up, layout.down), buffers, offsets, spans)
    caps = config.situ_caps or (None, None)
    return products.apply_experts(totals, norms, z, choices, experts, caps, dtype == "bfloat16", grid)


@compiled(static_argnums=(0, 1, 2))
def empty_sums(
    targets: int, latent: int, choices: int
) -> tuple[Float[Array, "targets latent"], Float[Array, "choices"]]:
    return jnp.zeros((targets, latent), jnp.float32), jnp.zeros(choices, jnp.float32)


@compiled(static_argnames=("rows", "k"))
def add_terms(
    terms: Float[Array, "pool*k latent"], start: Int[Array, ""], rows: int, k: int
) -> Float[Array, "rows latent"]:
    """Each token's k terms, one by one, so that further terms of zero change no bit."""
    by_token = jax.lax.dynamic_slice_in_dim(terms, start * k, rows * k).reshape(rows, k, -1)
    return sum((by_token[:, n] for n in range(1, k)), by_token[:, 0])
