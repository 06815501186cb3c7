"""A user's function of a site's value, traced into a program and the arrays that it read.

JAX knows a function by its identity. It would compile a stage for each new lambda, and miss a change in the arrays that
an old one reads. Here the arrays are arguments, and functions that do the same to different arrays share one stage.
"""

import contextlib
import hashlib
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array

from kimi_k3.compat import embedding_constants, run_jaxpr
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.kernels.formats import STATIC
from kimi_k3.sites import At

Function = Callable[[Any, At], Any]


@dataclass(frozen=True)
class Program:
    digest: str
    jaxpr: Any = field(compare=False, repr=False)
    result: jax.ShapeDtypeStruct = field(compare=False)


@register_dataclass
@dataclass(frozen=True)
class Traced:
    arrays: tuple[Array, ...]
    program: Program = field(metadata=STATIC)

    def __call__(self, value: Array, at: At) -> Array:
        return run_jaxpr(self.program.jaxpr, self.arrays, value, *(jnp.asarray(part, jnp.int32) for part in at))[0]


def trace_layers(function: Function, value: jax.ShapeDtypeStruct, layers: Sequence[int], name: str) -> list[Traced]:
    """One for each layer. They are all one program, unless the function needs its layer as a Python number."""
    if layers[1:]:
        with contextlib.suppress(Exception):
            return [_trace(function, value, None, name)] * len(layers)
    try:
        return [_trace(function, value, layer, name) for layer in layers]
    except K3Error:
        raise
    except Exception as error:
        raise K3Error(
            f"{name} failed on a value of shape {list(value.shape)}: {in_brief(error)}. It must be a JAX function of "
            "`value` and `at`. The rows are any run of tokens, so find a token's own data with "
            "`jnp.asarray(data)[at.positions]`."
        ) from error


def digest_of(text: str) -> str:
    """A program does not show what a callback into Python does, so one that has any equals no other."""
    return uuid.uuid4().hex if "callback" in text else hashlib.sha256(text.encode()).hexdigest()


def digest_of_all(tree: Any) -> str:
    """Of a tree of `Traced`: their places in it, their programs and their arrays."""
    arrays = jax.tree.leaves(tree)
    contents = {key: hashlib.sha256(np.asarray(array).tobytes()).hexdigest() for key, array in distinct(tree).items()}
    programs = jax.tree.map(lambda traced: traced.program.digest, tree, is_leaf=lambda node: isinstance(node, Traced))
    return hashlib.sha256(repr([programs, [contents[id(array)] for array in arrays]]).encode()).hexdigest()


def distinct(tree: Any) -> dict[int, Array]:
    return {id(array): array for array in jax.tree.leaves(tree)}


def _trace(function: Function, value: jax.ShapeDtypeStruct, layer: int | None, name: str) -> Traced:
    def call(value: Array, traced_layer: Array, *rows: Array) -> Array:
        result = function(value, At(traced_layer if layer is None else np.int32(layer), *rows))
        if not isinstance(result, jax.Array | np.ndarray):
            raise K3Error(f"{name} must return an array, not {result!r:.60}.")
        return jnp.asarray(result)

    rows = jax.ShapeDtypeStruct(value.shape[:1], np.int32)
    outline = value, jax.ShapeDtypeStruct((), np.int32), rows, rows
    closed, result = jax.make_jaxpr(call, return_shape=True)(*outline)
    arrays = tuple(array if isinstance(array, jax.Array) else jnp.array(array) for array in closed.consts)
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    with embedding_constants():
        lowered = jax.jit(lambda *given: run_jaxpr(closed.jaxpr, *given), keep_unused=True).lower(shapes, *outline)
    return Traced(arrays, Program(digest_of(lowered.as_text()), closed.jaxpr, result))
