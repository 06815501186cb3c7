"""The stages that apply routed experts with the GPU's kernels: sorted by expert, and many experts to a call."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import Config
from kimi_k3.kernels import Kernels, Matrix, with_kernels
from kimi_k3.kernels.cuda import products, sorting
from kimi_k3.kernels.cuda.rows import lengths
from kimi_k3.kernels.cuda.sets import FOR_DECODING
from kimi_k3.kernels.cuda.sorting import Sorted, Window
from kimi_k3.kernels.formats import STATIC
from kimi_k3.kernels.simulated import Grid
from kimi_k3.moe import ExpertOutputs
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.ops import MLPWeights, activate
from kimi_k3.router import Routes
from kimi_k3.stages import stage


@register_dataclass
@dataclass(frozen=True)
class Inputs:
    z: Float[Array, "rows latent"]
    ids: Any  # [rows, k]
    weights: Any
    left_to_cpu: CPUShare = field(default=NO_SHARE, metadata=STATIC)

    def live_weights(self) -> Float[Array, "rows k"]:
        weights = self.weights.astype(jnp.float32)
        return jnp.where(self.left_to_cpu.takes(self.ids), 0, weights) if self.left_to_cpu else weights


class Sums(NamedTuple):
    totals: Float[Array, "rows latent"]
    norms: Float[Array, "rows*k"] | None  # of each term, for a trace


@compiled(static_argnums=(0, 1, 2, 3))
def empty_pool(rows: int, k: int, latent: int, dtype: Any) -> Inputs:
    return Inputs(jnp.zeros((rows, latent), dtype), jnp.zeros((rows, k), jnp.int32), jnp.zeros((rows, k), jnp.float32))


@compiled(donate_argnames="pool")
def put_inputs(pool: Inputs, inputs: Inputs, start: Int[Array, ""]) -> Inputs:
    parts = Inputs(inputs.z, inputs.ids, inputs.live_weights())
    return jax.tree.map(lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0), pool, parts)


def sort_choices(config: Config, inputs: Inputs, tile_rows: int, with_norms: bool) -> tuple[Sorted, Sums]:
    """The choices by expert, and empty sums."""
    norms = jnp.zeros(inputs.ids.size, jnp.float32) if with_norms else None
    table = sorting.sort(inputs.ids, inputs.live_weights(), config.moe.experts, tile_rows)
    return table, Sums(jnp.zeros((len(inputs.z), config.expert_width), jnp.float32), norms)


def stack_experts(group: list[Packed], kernels: Kernels, dtype: str, grid: Grid | None = None) -> MLPWeights:
    """For rows of that type, and rounded to a grid if one is given."""

    def join(*matrices: Matrix) -> Any:
        return products.stack(list(matrices), dtype, grid)

    experts = [with_kernels(packed.unpack(), kernels) for packed in group]
    return jax.tree.map(join, *experts, is_leaf=lambda node: isinstance(node, Matrix))


sort = Program(sort_choices, static_argnames=("config", "tile_rows", "with_norms"))
stack = Program(stack_experts, static_argnames=("dtype", "grid"))


@compiled(static_argnames=("config", "tiles"), donate_argnames="sums")
def apply_window(
    config: Config,
    experts: MLPWeights,
    z: Float[Array, "rows latent"],
    table: Sorted,
    place: Any,
    tiles: int,
    sums: Sums,
) -> Sums:
    """`place` is the rank of the stack's first expert among the chosen, and how many of its tiles are done."""
    window = sorting.window(table, table.ranks - place[0], experts.gate.shape[0], place[1], tiles)
    return _apply(config, experts, z, table, window, sums)


@compiled(static_argnames=("config", "tiles", "dtype"), donate_argnames="sums")
def pull_window(
    config: Config,
    experts: Any,
    both: Float[Array, "rows 2*latent"],
    table: Sorted,
    place: Any,
    tiles: int,
    dtype: str,
    sums: Sums,
) -> Sums:
    """The gradient of `apply_window`, for a work that `is_reverse`. No expert's output is computed."""
    window = sorting.window(table, table.ranks - place[0], experts.gate.shape[0], place[1], tiles)
    multiply = partial(products.multiply_tiles, owners=window.owners)
    back = partial(products.multiply_tiles_transposed, owners=window.owners)
    x, of_outputs = jnp.split(_rows_of(both, table, window).astype(dtype), 2, axis=1)
    inner, of_activation = jax.vjp(partial(activate, config), multiply(x, experts.gate), multiply(x, experts.up))
    of_inner = back(of_outputs, experts.down)
    of_gate, of_up = of_activation(of_inner.astype(dtype))
    of_x = back(of_gate, experts.gate) + back(of_up, experts.up)
    assert sums.norms is not None
    of_weights = sums.norms.at[window.choices].set(jnp.sum(of_inner * inner, axis=1), mode="drop")
    return Sums(sorting.add_outputs(sums.totals, of_x, table, window), of_weights)


@compiled(static_argnames=("config", "with_norms"))
def apply_all(config: Config, group: list[Packed], inputs: Inputs, with_norms: bool) -> Sums:
    """In one call, for decoded rows that chose only these experts."""
    table, sums = sort_choices(config, inputs, products.tile_rows(FOR_DECODING, inputs.z.dtype), with_norms)
    window = sorting.window(table, table.ranks, len(group), 0, len(table.ranks))
    return _apply(config, stack_experts(group, FOR_DECODING, inputs.z.dtype.name), inputs.z, table, window, sums)


@stage()
def apply_stack(config: Config, experts: MLPWeights, routes: Routes, z: Float[Array, "rows latent"]) -> ExpertOutputs:
    """From a stack of all the layer's experts, so that the host need not know the routes."""
    inputs = Inputs(z, routes.ids, routes.weights)
    table, sums = sort_choices(config, inputs, products.tile_rows(experts.gate.kernels, z.dtype), False)
    window = sorting.window(table, table.experts, config.moe.experts, 0, len(table.experts))
    return ExpertOutputs([_apply(config, experts, z, table, window, sums).totals])


def _apply(config: Config, experts: MLPWeights, z: Array, table: Sorted, window: Window, sums: Sums) -> Sums:
    """`moe.expert` for each row of the window."""
    multiply = partial(products.multiply_tiles, owners=window.owners)
    x = _rows_of(z, table, window)
    outputs = multiply(activate(config, multiply(x, experts.gate), multiply(x, experts.up)), experts.down)
    totals, norms = sorting.add_outputs(sums.totals, outputs, table, window), sums.norms
    if norms is not None:
        norms = norms.at[window.choices].set(jnp.abs(window.weights) * lengths(outputs), mode="drop")
    return Sums(totals, norms)


def _rows_of(z: Array, table: Sorted, window: Window) -> Array:
    return z.at[window.choices // table.places.shape[1]].get(mode="fill", fill_value=0)
