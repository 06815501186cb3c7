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
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.settings import DECODING_EXPERTS, PROMPT_EXPERTS, WINDOW_TILES
from kimi_k3.offload.memory.footprint import pool_rows
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.experts import gpu_stages
from kimi_k3.offload.runner.experts.routes import Route, Sum


class SortedExperts:
    """Groups of one kind, laid end to end in a pool of rows. Their experts must come in ascending order."""

    def __init__(self, config: Config, routes: list[Route]) -> None:
        self._config, self._routes, first = config, routes, routes[0]
        *self._starts, rows = np.cumsum([0, *(route.rows for route in routes)]).tolist()
        self._shape = pool_rows(rows) if routes[1:] else rows, max(route.ids.shape[1] for route in routes)
        self._tile_rows, self._with_norms = tile_rows(first.kernels, first.dtype), any(r.with_norms for r in routes)
        counts = sum(np.bincount(route.ids[route.weights != 0], minlength=config.moe.experts) for route in routes)
        self._tiles = -(-np.asarray(counts) // self._tile_rows)
        self._applied, self._chosen = 0, np.count_nonzero(self._tiles)
        self._held: dict[int, Packed] = {}
        self._sums: Any = None

        sizes = (1,) if first.simulated else DECODING_EXPERTS if first.is_decoding else (PROMPT_EXPERTS,)
        self._per_stack = next((count for count in sizes if count >= self._chosen), sizes[-1])
        self._window = min(WINDOW_TILES, self._per_stack * -(-self._shape[0] // self._tile_rows))

    def put_input(self, place: int, z: Float[Array, "rows latent"]) -> None:
        """Routes are taken from the GPU where it has them: a copy to it would queue behind the experts."""
        route = self._routes[place]
        padding = (0, route.rows - len(route.ids)), (0, 0)
        ids, weights = route.on_device or (np.pad(route.ids, padding), np.pad(route.weights, padding))
        own = gpu_stages.Inputs(z, ids, weights, route.places if route.on_device else None)
        if not self._routes[1:]:
            self._inputs = own
            return
        pool = self._inputs if place else gpu_stages.empty_pool(*self._shape, z.shape[1], z.dtype)
        self._inputs = gpu_stages.put_inputs(pool, own, integers(self._starts[place]))

    def apply(self, arrived: dict[int, Packed]) -> Any:
        for expert in (expert for expert in arrived if self._tiles[expert]):
            self._held[expert] = arrived[expert]
            if len(self._held) == min(self._per_stack, self._chosen - self._applied):
                self._apply_held()
        return self._sums

    def get_sum(self, place: int) -> Sum:
        route, start = self._routes[place], self._starts[place]
        if self._sums is None:  # no expert was chosen
            zeros: Any = np.zeros((route.rows, self._config.expert_width), np.float32)
            return Sum(zeros, np.zeros(route.ids.shape, np.float32) if route.with_norms else None)
        total = (
            stages.get_rows(self._sums.totals, integers(start), route.rows) if self._routes[1:] else self._sums.totals
        )
        return Sum(total, self._norms[start:][: len(route.ids), : route.ids.shape[1]] if route.with_norms else None)

    def _apply_held(self) -> None:
        held, self._held = self._held, {}
        group = [*held.values(), *[next(iter(held.values()))] * (self._per_stack - len(held))]
        if self._routes[0].is_decoding and not self._routes[1:] and len(held) == self._chosen:
            self._sums = gpu_stages.apply_all(self._config, group, self._inputs, self._with_norms)
            return
        if self._sums is None:
            self._table, self._sums = gpu_stages.sort(self._config, self._inputs, self._tile_rows, self._with_norms)
        stack = gpu_stages.stack(group, self._routes[0].kernels)
        for number in range(-(-self._tiles[list(held)].sum() // self._window)):
            arguments = self._inputs.z, self._table, integers((self._applied, number)), self._window
            self._sums = gpu_stages.apply_window(self._config, stack, *arguments, self._sums)
        self._applied += len(held)

    @functools.cached_property
    def _norms(self) -> NDArray[np.float32]:
        return np.asarray(self._sums.norms).reshape(self._shape)
