"""Applying routed experts with the GPU's kernels, a stack of them at a time.

The GPU sorts the choices. The host only counts them, to know how many calls a stack needs.
"""

import functools
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.kernels.cuda.products import tile_rows
from kimi_k3.offload.backends import cuda_stages, pools
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.backend import ExpertWork, Sum
from kimi_k3.offload.machine.cpu_share import NO_SHARE
from kimi_k3.offload.memory.footprint import pool_rows
from kimi_k3.router import Routes

# The experts that a stack may have. There are few sizes, so that few programs compile.
DECODING_EXPERTS = (4, 8, 16)
PROMPT_EXPERTS = 8
ROUNDED_EXPERTS = 4  # under simulated quantisation, where they may be float32
WINDOW_TILES = 32  # the most tiles of their rows in a call
LAST_WINDOW_TILES = 16  # for a stack's remainder, since the work around the products is done for empty tiles too


class SortedExperts:
    """Groups of one kind, laid end to end in a pool of rows. Their experts must come in ascending order."""

    any_order = False

    def __init__(self, config: Config, works: list[ExpertWork]) -> None:
        self._config, self._works, first = config, works, works[0]
        *self._starts, rows = np.cumsum([0, *(work.rows for work in works)]).tolist()
        self._shape = pool_rows(rows) if works[1:] else rows, max(work.ids.shape[1] for work in works)
        self._tile_rows, self._with_norms = tile_rows(first.kernels, first.dtype), any(r.with_norms for r in works)
        counts = sum(np.bincount(work.ids[work.weights != 0], minlength=config.moe.experts) for work in works)
        self._tiles = -(-np.asarray(counts) // self._tile_rows)
        self._applied, self._chosen = 0, np.count_nonzero(self._tiles)
        self._held: dict[int, Packed] = {}
        self._sums: Any = None

        self._grid = first.grid
        sizes = DECODING_EXPERTS if first.is_decoding else (PROMPT_EXPERTS,)
        if first.changes and first.changes.rewrites:
            sizes = (ROUNDED_EXPERTS if self._grid else 1,)  # a user's function gives them one at a time
        self._per_stack = next((count for count in sizes if count >= self._chosen), sizes[-1])
        self._window = min(WINDOW_TILES, self._per_stack * -(-self._shape[0] // self._tile_rows))

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        """Routes are taken from the GPU where it has them: a copy to it would queue behind the experts."""
        work = self._works[place]
        padding = (0, work.rows - len(work.ids)), (0, 0)
        routes = work.on_device or Routes(np.pad(work.ids, padding), np.pad(work.weights, padding))
        inputs = cuda_stages.Inputs(z, routes.ids, routes.weights, work.left_to_cpu if work.on_device else NO_SHARE)
        if not self._works[1:]:
            self._inputs = inputs
            return
        pool = self._inputs if place else cuda_stages.empty_pool(*self._shape, z.shape[1], z.dtype)
        self._inputs = cuda_stages.put_inputs(pool, inputs, integers(self._starts[place]))

    def apply(self, arrived: dict[int, Packed]) -> Any:
        for expert in (expert for expert in arrived if self._tiles[expert]):
            self._held[expert] = arrived[expert]
            if len(self._held) == min(self._per_stack, self._chosen - self._applied):
                self._apply_held()
        return self._sums

    def get_sum(self, place: int) -> Sum:
        work, start = self._works[place], self._starts[place]
        if self._sums is None:  # no expert was chosen
            zeros: Any = np.zeros((work.rows, self._config.expert_width), np.float32)
            return Sum(zeros, np.zeros(work.ids.shape, np.float32) if work.with_norms else None)
        total = pools.get_rows(self._sums.totals, integers(start), work.rows) if self._works[1:] else self._sums.totals
        return Sum(total, self._norms[start:][: len(work.ids), : work.ids.shape[1]] if work.with_norms else None)

    def _apply_held(self) -> None:
        held, self._held = self._held, {}
        group = [*held.values(), *[next(iter(held.values()))] * (self._per_stack - len(held))]
        work = self._works[0]
        if work.is_decoding and not self._works[1:] and len(held) == self._chosen and not self._grid:
            self._sums = cuda_stages.apply_all(self._config, group, self._inputs, self._with_norms)
            return
        if self._sums is None:
            self._table, self._sums = cuda_stages.sort(self._config, self._inputs, self._tile_rows, self._with_norms)
        stack = cuda_stages.stack(group, work.kernels, work.dtype, self._grid)
        tiles = int(self._tiles[list(held)].sum())
        for done in range(0, tiles, self._window):
            window = LAST_WINDOW_TILES if done and tiles - done <= LAST_WINDOW_TILES < self._window else self._window
            arguments = self._inputs.z, self._table, integers((self._applied, done)), window
            if work.is_reverse:
                self._sums = cuda_stages.pull_window(self._config, stack, *arguments, work.dtype, self._sums)
            else:
                self._sums = cuda_stages.apply_window(self._config, stack, *arguments, self._sums)
        self._applied += len(held)

    @functools.cached_property
    def _norms(self) -> NDArray[np.float32]:
        return np.asarray(self._sums.norms).reshape(self._shape)
