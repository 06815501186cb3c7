"""The kernels of `native/` that have no weight matrix. Each has its definition in plain JAX, where it is called.

XLA's own sums and square roots round differently in arrays of different shapes, so rows could not be stacked for them.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.library import floats, kernel


def rms_norm(
    instruction_set: str, x: Float[Array, "*rows width"], gain: Float[Array, "width"], eps: float
) -> Float[Array, "*rows width"]:
    return kernel("rms_norm", instruction_set, floats(*x.shape))(_wide(x), _wide(gain), eps=np.float32(eps)).astype(
        x.dtype
    )


def blend(
    instruction_set: str,
    bank: Float[Array, "depth tokens width"],
    filled: Int[Array, ""],
    last: Float[Array, "tokens width"],
    gain: Float[Array, "width"],
    query: Float[Array, "1 width"],
    eps: float,
) -> Float[Array, "tokens width"]:
    """A softmax blend of the first `filled` entries and `last`. A score is the query times the normed entry."""
    call = kernel("blend", instruction_set, floats(*last.shape))
    return call(bank, filled.astype(jnp.int32), last, _wide(gain * query), eps=np.float32(eps)).astype(last.dtype)


def convolve(
    instruction_set: str,
    taps: Float[Array, "channels 1 taps"],
    history: Float[Array, "taps-1 channels"],
    inputs: Float[Array, "tokens channels"],
) -> Float[Array, "tokens channels"]:
    """The SiLU of a causal convolution of each channel."""
    return kernel("convolve", instruction_set, floats(*inputs.shape))(_wide(taps), history, inputs)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def delta_rule(
    instruction_set: str,
    memory: Float[Array, "heads key value"],
    query: Float[Array, "tokens heads key"],
    key: Float[Array, "tokens heads key"],
    value: Float[Array, "tokens heads value"],
    log_decay: Float[Array, "tokens heads key"],
    strength: Float[Array, "tokens heads 1"],
) -> tuple[Float[Array, "heads key value"], Float[Array, "tokens heads value"]]:
    """The new memory and what each token reads, from one walk over the memory."""
    call = kernel("delta_rule", instruction_set, (floats(*memory.shape), floats(*value.shape)), in_place=1)
    return call(memory, query, key, value, log_decay, strength)


def _delta_rule_gradient(
    instruction_set: str, given: tuple[Array, ...], gradients: tuple[Array, Array]
) -> tuple[Array, ...]:
    return kernel("delta_rule_gradient", instruction_set, tuple(floats(*array.shape) for array in given))(
        *given, *gradients
    )


delta_rule.defvjp(lambda instruction_set, *given: (delta_rule(instruction_set, *given), given), _delta_rule_gradient)


def attend(
    instruction_set: str,
    query: Float[Array, "tokens heads entry"],
    cache: Float[Array, "capacity entry"],
    position: Int[Array, ""],
    length: Int[Array, ""],
    value_size: int,
) -> Float[Array, "tokens heads value"]:
    """Causal attention for tokens from `position` on. The values are the start of the cache's `length` entries."""
    return kernel("attend", instruction_set, floats(*query.shape[:2], value_size))(query, cache, position, length)


def _wide(values: Array) -> Array:
    return values.astype(jnp.float32)
