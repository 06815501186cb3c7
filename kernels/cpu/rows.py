"""The kernels of `native/` that have no weight matrix. Each has its definition in plain JAX, where it is called.

XLA's own sums and square roots round differently in arrays of different shapes, so rows could not be stacked for them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kimi_k3.kernels.library import floats, kernel

Segments = Int[Array, "segments 2"]  # each one's first row, and its number of tokens. Other rows give zeros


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
    histories: Float[Array, "segments taps-1 channels"] | None,
    inputs: Float[Array, "tokens channels"],
    segments: Segments,
) -> Float[Array, "tokens channels"]:
    """The SiLU of a causal convolution of each channel. Without `histories`, zeros come before each segment."""
    call = kernel("convolve", instruction_set, floats(*inputs.shape))
    return call(_wide(taps), inputs, segments, *[] if histories is None else [histories])


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def delta_rule(
    instruction_set: str,
    memories: list[Float[Array, "heads key value"]] | None,
    segments: Segments,
    query: Float[Array, "tokens heads key"],
    key: Float[Array, "tokens heads key"],
    value: Float[Array, "tokens heads value"],
    log_decay: Float[Array, "tokens heads key"],
    strength: Float[Array, "tokens heads 1"],
) -> tuple[list[Float[Array, "heads key value"]] | None, Float[Array, "tokens heads value"]]:
    """Each segment's new memory and what each token reads, from one walk over the memory."""
    given = memories or []
    results = [floats(*array.shape) for array in (*given, value)]
    call = kernel("delta_rule", instruction_set, results, in_place=len(given))
    *after, read = call(*given, query, key, value, log_decay, strength, segments)
    return after or None, read


def _delta_rule_gradient(instruction_set: str, given: tuple[Any, ...], gradients: tuple[Any, Array]) -> tuple[Any, ...]:
    memories, segments, *terms = given
    of_after, of_read = gradients
    arrays = *(memories or []), *terms
    call = kernel("delta_rule_gradient", instruction_set, [floats(*array.shape) for array in arrays])
    found = call(*arrays, segments, *(of_after or []), of_read)
    return list(found[: -len(terms)]) or None, None, *found[-len(terms) :]


delta_rule.defvjp(lambda instruction_set, *given: (delta_rule(instruction_set, *given), given), _delta_rule_gradient)


def attend(
    instruction_set: str,
    query: Float[Array, "tokens heads entry"],
    keys: Float[Array, "caches capacity entry"],
    spans: Int[Array, "tokens 2"],
    value_size: int,
    kept: Int[Array, "tokens k"] | None = None,
) -> Float[Array, "tokens heads value"]:
    """A token's span is its first key, with the caches laid end to end, and its number of keys.

    They follow one another, or else `kept` lists them, in ascending order and counted from the first. The values are
    the start of the keys. A token without keys gives zeros.
    """
    call = kernel("attend", instruction_set, floats(*query.shape[:2], value_size))
    return call(query, keys, spans, *[] if kept is None else [kept])


def choose_keys(
    instruction_set: str,
    queries: Float[Array, "tokens heads size"],
    weights: Float[Array, "tokens heads"],
    keys: Float[Array, "caches capacity size"],
    spans: Int[Array, "tokens 2"],
    k: int,
) -> Int[Array, "tokens k"]:
    """The places in each token's span of the k keys that an indexer scores highest, in ascending order."""
    call = kernel("choose_keys", instruction_set, jax.ShapeDtypeStruct((len(queries), k), np.int32))
    return call(_wide(queries), _wide(weights), keys, spans)


def unstack(instruction_set: str, stack: Array) -> tuple[Array, ...]:
    """XLA would compile a loop for each part, which takes longer than all the rest of a batch's attention."""
    parts = [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype)] * len(stack)
    return tuple(kernel("unstack", instruction_set, parts)(stack))


def put_rows(
    instruction_set: str,
    array: Float[Array, "length width"],
    places: Int[Array, "rows"],
    rows: Float[Array, "rows width"],
) -> Float[Array, "length width"]:
    """A place past the end is dropped. XLA would convert a whole array of bf16 to float32 and back."""
    result = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return kernel("put_rows", instruction_set, result, in_place=1)(array, places, rows.astype(array.dtype))


def _wide(values: Array) -> Array:
    return values.astype(jnp.float32)
