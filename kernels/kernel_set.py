"""The code that does a model's arithmetic. Each matrix carries a set of kernels, and so does the stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.tree_util import register_static

Kernel = Callable[..., Any]


@register_static
@dataclass(frozen=True, eq=False, repr=False)
class Kernels:
    """An operation that is None is left to its definition in plain JAX, which stands where the operation is called.

    Sets are compared by identity, so make each one once.
    """

    name: str
    multiply: Kernel | None = None  # an input, by each of a list of matrices
    multiply_transposed: Kernel | None = None  # for the gradient of `multiply`
    multiply_by_head: Kernel | None = None
    simulate: Kernel | None = None  # a matrix's weights in float32, rounded to a grid
    quantize: Kernel | None = None  # a matrix, rounded into a packed format
    rms_norm: Kernel | None = None
    blend: Kernel | None = None  # the mix of AttnRes
    convolve: Kernel | None = None
    delta_rule: Kernel | None = None
    differentiable_delta_rule: Kernel | None = None  # with a kernel for its gradient
    attend: Kernel | None = None  # over MLA's latents
    flash_attention: Kernel | None = None  # for a prompt, over MLA's expanded keys and values
    sparse_attention: Kernel | None = None  # beside that, for its rows that keep only some keys
    choose_keys: Kernel | None = None  # the positions that an indexer scores highest
    unstack: Kernel | None = None  # an array's parts along its first axis
    put_rows: Kernel | None = None  # into an array, in place

    def __repr__(self) -> str:
        return f"Kernels({self.name!r})"


PLAIN = Kernels("jax")
