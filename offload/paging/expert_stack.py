"""All the experts of a layer on a GPU, stacked along a first axis, so that the GPU can find them by its own routes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from kimi_k3.kernels import Matrix
from kimi_k3.kernels.formats import in_arrays
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.ops import MLPWeights


class ExpertStack:
    def __init__(self, first: Packed, experts: int) -> None:
        outline = jax.eval_shape(_arrays, first)
        self.weights = jax.tree.map(lambda part: jnp.zeros((experts, *part.shape), part.dtype), outline)
        sizes = [part.size * part.dtype.itemsize for part in jax.tree.leaves(outline)]
        self.nbytes, self._offsets = experts * sum(sizes), tuple(np.cumsum([0, *sizes[:-1]]).tolist())
        self._layout, self._kernels = first.layout, first.kernels

    def __setitem__(self, expert: int, packed: Packed) -> None:
        self.weights = jax.block_until_ready(_put(self.weights, packed, integers(expert)))

    def __getitem__(self, expert: int) -> Packed:
        """A copy."""
        return Packed(_bytes_of(self.weights, integers(expert)), integers(self._offsets), self._layout, self._kernels)


def _arrays(packed: Packed) -> MLPWeights:
    return jax.tree.map(in_arrays, packed.unpack(), is_leaf=lambda node: isinstance(node, Matrix))


@partial(jax.jit, donate_argnames="stack")
def _put(stack: MLPWeights, packed: Packed, expert: Int[Array, ""]) -> MLPWeights:
    return jax.tree.map(
        lambda whole, own: jax.lax.dynamic_update_index_in_dim(whole, own, expert, 0), stack, _arrays(packed)
    )


@jax.jit
def _bytes_of(stack: MLPWeights, expert: Int[Array, ""]) -> Array:
    return jnp.concatenate([part[expert].ravel().view(jnp.uint8) for part in jax.tree.leaves(stack)])
