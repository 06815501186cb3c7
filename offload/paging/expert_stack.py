"""All the experts of a layer on a GPU, stacked along a first axis, so that the GPU can find them by its own routes."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Int

from kimi_k3.kernels import Kernels, Matrix, with_kernels
from kimi_k3.kernels.formats import STATIC, in_arrays
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.ops import MLPWeights


@register_dataclass
@dataclass(frozen=True)
class Stacked:
    """Stands for a `Packed` expert. The stage that unpacks it reads it where it lies."""

    stack: MLPWeights
    number: Int[Array, ""]
    kernels: Kernels = field(metadata=STATIC)

    def unpack(self) -> MLPWeights:
        return with_kernels(jax.tree.map(lambda whole: whole[self.number], self.stack), self.kernels)


class ExpertStack:
    def __init__(self, first: Packed, experts: int) -> None:
        outline = jax.eval_shape(_arrays, first)
        self.weights = jax.tree.map(lambda part: jnp.zeros((experts, *part.shape), part.dtype), outline)
        self.nbytes = sum(array.nbytes for array in jax.tree.leaves(self.weights))
        self._kernels = first.kernels

    def __setitem__(self, expert: int, packed: Packed) -> None:
        self.weights = jax.block_until_ready(_put(self.weights, packed, integers(expert)))

    def __getitem__(self, expert: int) -> Any:
        return Stacked(self.weights, integers(expert), self._kernels)


def _arrays(packed: Packed) -> MLPWeights:
    return jax.tree.map(in_arrays, packed.unpack(), is_leaf=lambda node: isinstance(node, Matrix))


@partial(jax.jit, donate_argnames="stack")
def _put(stack: MLPWeights, packed: Packed, expert: Int[Array, ""]) -> MLPWeights:
    return jax.tree.map(
        lambda whole, own: jax.lax.dynamic_update_index_in_dim(whole, own, expert, 0), stack, _arrays(packed)
    )
