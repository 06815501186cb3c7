"""Taking gradients back through a layer's routed experts, each of which is read once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.offload.memory.footprint import power_of_two
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.reverse import pullbacks
from kimi_k3.router import Routes

PIECE_ROWS = (8, 32, 128, 512)  # an expert's rows are padded to one of these, so that few programs compile


class Choices(NamedTuple):
    """A group's routes, and which of its choices need their expert."""

    routes: Routes
    live: NDArray[np.bool_]
    apart: bool  # whether each choice's output has a gradient of its own, in which its weight is already


class ReverseExperts:
    """Making one starts the reads. Groups' rows are laid end to end in a pool."""

    def __init__(self, weights: LayerSource, layer: int, groups: list[Choices]) -> None:
        self._weights = weights
        self._layer = layer
        self._k = groups[0].routes.ids.shape[1]
        self._starts = np.cumsum([0, *(len(group.live) for group in groups)])
        outputs = np.cumsum([0, *(len(group.live) * (self._k if group.apart else 1) for group in groups)])
        parts = []
        for (routes, live, apart), start, output in zip(groups, self._starts, outputs, strict=False):
            rows, slots = np.nonzero(live)
            places = (
                start + rows,
                (start + rows) * self._k + slots,
                output + (rows * self._k + slots if apart else rows),
            )
            parts.append((routes.ids[live], *places, np.where(apart, 1, routes.weights[live])))
        self._experts, *self._columns = map(np.concatenate, zip(*parts, strict=True))
        for number, cache in weights.on_each_device(weights.experts):
            cache.request(layer, weights.settings.parallel.owned_by(number, np.unique(self._experts).tolist()), False)

    def pull(
        self, inputs: list[Float[Array, "rows latent"]], gradients: list[Float[Array, "... latent"]]
    ) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """For each group, the gradients of its input and of its weights, given that of its experts' outputs."""
        weights, parallel, pools = self._weights, self._weights.settings.parallel, (_pool(inputs), _pool(gradients))
        rows, latent = pools[0].shape
        totals = []
        for _, cache in weights.on_each_device(weights.experts):
            given = jax.device_put(pools)
            sums = jnp.zeros((rows, latent), jnp.float32), jnp.zeros(rows * self._k, jnp.float32)
            for arrived in cache.take(self._layer):
                for expert, packed in arrived.items():
                    for piece in self._pieces(expert):
                        sums = pullbacks.pull_expert(weights.config, packed, *given, piece, sums)
                jax.block_until_ready(sums)
            totals.append(np.hstack([sums[0], np.asarray(sums[1]).reshape(rows, -1)]))
        total = parallel.total(totals)
        parts = np.split(total, self._starts[1:])
        return [(part[:, :latent].astype(z.dtype), part[:, latent:]) for part, z in zip(parts, inputs, strict=False)]

    def _pieces(self, expert: int) -> list[pullbacks.Piece]:
        chosen, pieces = np.flatnonzero(self._experts == expert), []
        for piece in np.split(chosen, range(PIECE_ROWS[-1], len(chosen), PIECE_ROWS[-1])):
            padding = 0, next(size for size in PIECE_ROWS if size >= len(piece)) - len(piece)
            *places, weights = (column[piece] for column in self._columns)
            padded: Any = (np.pad(place.astype(np.int32), padding, constant_values=2**31 - 1) for place in places)
            pieces.append(pullbacks.Piece._make([*padded, np.pad(weights.astype(np.float32), padding)]))
        return pieces


def _pool(arrays: list[Array]) -> NDArray[Any]:
    """Their rows end to end, and zeros up to a power of two."""
    rows = [np.asarray(array).reshape(-1, array.shape[-1]) for array in arrays]
    count = sum(map(len, rows))
    return np.concatenate([*rows, np.zeros((power_of_two(count) - count, rows[0].shape[1]), rows[0].dtype)])
