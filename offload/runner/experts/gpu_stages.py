"""The stages that apply routed experts with the GPU's kernels: sorted by expert, and many experts to a call."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, with_kernels
from kimi_k3.kernels.cuda import products, sorting
from kimi_k3.kernels.cuda.sorting import Sorted, Window
from kimi_k3.kernels.names import CUDA_DECODING
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.runner.stages import stage
from kimi_k3.ops import MLPWeights, activate, widen

Ids = Int[Array, "rows k"]
Weights = Float[Array, "rows k"]


class Sums(NamedTuple):
    totals: Float[Array, "rows latent"]
    norms: Float[Array, "rows*k"] | None  # of each term, for a trace


def _sort(
    config: Config, ids: Ids, weights: Weights, places: int | None, tile_rows: int, with_norms: bool
) -> tuple[Sorted, Sums]:
    """The choices in each row's first `places`, by expert; and empty sums."""
    totals, norms = jnp.zeros((len(ids), config.expert_width), jnp.float32), jnp.zeros(ids.size, jnp.float32)
    weights = weights if places is None else weights.at[:, places:].set(0)
    return sorting.sort(ids, weights, config.moe.experts, tile_rows), Sums(totals, norms if with_norms else None)


def _stack(group: list[Packed], kernels: str) -> MLPWeights:
    experts = [with_kernels(packed.unpack(), kernels) for packed in group]
    return jax.tree.map(lambda *own: products.stack(list(own)), *experts, is_leaf=lambda node: isinstance(node, Matrix))


sort = stage(_sort, static_argnames=("config", "places", "tile_rows", "with_norms"))
stack = stage(_stack, static_argnames="kernels")


@partial(stage, static_argnames=("config", "tiles"), donate_argnames="sums")
def apply_window(
    config: Config,
    experts: MLPWeights,
    z: Float[Array, "rows latent"],
    table: Sorted,
    place: Any,
    tiles: int,
    sums: Sums,
) -> Sums:
    """`place` is the rank of the stack's first expert among the chosen, and the number of a window of its tiles."""
    window = sorting.window(table, table.ranks - place[0], experts.gate.shape[0], place[1], tiles)
    return _apply(config, experts, z, table, window, sums)


@partial(stage, static_argnames=("config", "places", "with_norms"))
def apply_all(
    config: Config, group: list[Packed], z: Array, ids: Ids, weights: Weights, places: int | None, with_norms: bool
) -> Sums:
    """In one call, for decoded rows that chose only these experts."""
    table, sums = _sort(config, ids, weights, places, products.tile_rows(CUDA_DECODING, z.dtype), with_norms)
    window = sorting.window(table, table.ranks, len(group), 0, len(table.ranks))
    return _apply(config, _stack(group, CUDA_DECODING), z, table, window, sums)


def apply_whole_stack(
    config: Config, experts: MLPWeights, z: Float[Array, "rows latent"], ids: Ids, weights: Weights
) -> tuple[Float[Array, "rows latent"], Int[Array, ""]]:
    """The weighted sums, from a stack of all the layer's experts; and how many of them were used."""
    table, sums = _sort(config, ids, weights, None, products.tile_rows(experts.gate.kernels, z.dtype), False)
    window = sorting.window(table, table.experts, config.moe.experts, 0, len(table.experts))
    used = jnp.max(table.ranks + 1, where=table.ranks < sorting.NOWHERE, initial=0)
    return _apply(config, experts, z, table, window, sums).totals, used


def _apply(config: Config, experts: MLPWeights, z: Array, table: Sorted, window: Window, sums: Sums) -> Sums:
    """`moe.expert` for each row of the window."""
    multiply = partial(products.multiply_tiles, owners=window.owners)
    x = z.at[window.choices // table.places.shape[1]].get(mode="fill", fill_value=0)
    outputs = multiply(activate(config, multiply(x, experts.gate), multiply(x, experts.up)), experts.down)
    totals, norms = sorting.add_outputs(sums.totals, outputs, table, window), sums.norms
    if norms is not None:
        lengths = jnp.linalg.norm(window.weights[:, None] * widen(outputs), axis=-1)
        norms = norms.at[window.choices].set(lengths, mode="drop")
    return Sums(totals, norms)
