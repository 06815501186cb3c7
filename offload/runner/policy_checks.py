"""Tracing a routing policy, and refusing one whose result on the paged model would not be what its author meant."""

import contextlib
from functools import partial
from typing import Any

import jax
import numpy as np

from kimi_k3.compat import embedding_constants
from kimi_k3.config import Config
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.router import Policy, Scores, TopK
from kimi_k3.symbolic.inputs import Inputs, treats_each_token
from kimi_k3.symbolic.interpreter import Interpreter, TooMuchWork
from kimi_k3.symbolic.layers import are_one_expression, differ_on_numbers, staged_without_layer
from kimi_k3.symbolic.per_token import refusal, require_per_token
from kimi_k3.symbolic.staged import MOST_POSITIONS, Staged, are_equal, differ, stage
from kimi_k3.traced import TRACED, kept_value

CURE = (
    "Choose a token's experts from its own row of `scores`, which has `tokens` and `positions` too. A limit on an "
    "expert's load needs the whole sequence: compute the routes from a capture, and put them in with `Edit.replace`."
)


def lower_policy(config: Config, policy: Policy, name: str = "The policy") -> tuple[int, str]:
    """How many experts a policy gives each token, and its program as text, with all its constants."""
    if isinstance(policy, type):
        raise K3Error(f"{name} is a class. Give an instance, such as {policy.__name__}().")
    try:
        with embedding_constants():
            lowered = jax.jit(partial(policy, config)).lower(Scores(*_outlines(config, CHUNK_ROWS)))
    except jax.errors.UnexpectedTracerError as error:
        raise kept_value(name) from error
    except (TypeError, IndexError, KeyError) as error:  # of tracing, or of a key that was made of the layer
        raise K3Error(
            f"{name} raised {in_brief(error)}. It must be a JAX function of `config` and `scores`. All of `scores` "
            "is traced, the layer too, so use `jnp.where` for `if`, and `jnp` for NumPy."
        ) from error
    except ValueError as error:
        raise _failure(name, CHUNK_ROWS, error) from error
    arrays = jax.tree.leaves(lowered.out_info)
    kinds = [(len(array.shape), array.shape[:1], np.dtype(array.dtype).kind) for array in arrays]
    if kinds != [(2, (CHUNK_ROWS,), "i"), (2, (CHUNK_ROWS,), "f")] or arrays[0].shape != arrays[1].shape:
        raise K3Error(f"{name} must return integer ids and float weights, both [tokens, k].")
    return arrays[0].shape[1], lowered.as_text()


def checked_for_decoding(config: Config, policy: Policy, digest: str, name: str) -> Staged:
    """Its program for one token, once it is known to do the same for each of many, in any layer."""
    try:
        decoding = _stage(config, policy, 1)
    except (TypeError, IndexError, ValueError) as error:
        raise _failure(name, 1, error) from error

    def for_rows(rows: int) -> Staged:
        return decoding if rows == 1 else _stage(config, policy, rows)

    require_per_token(for_rows, CHUNK_ROWS, digest, _ids(config), config.moe_layers or [0], name, CURE)
    if not staged_without_layer(partial(_stage, config, policy, 1)):
        for layer in config.moe_layers:
            if _mistakes_its_layer(config, policy, decoding, layer):
                raise K3Error(
                    f"{name} does something else when its layer is the Python number {layer}. `scores.layer` is "
                    "traced, so no text or key can be made of it. Put each layer's data in an array, and take "
                    "`jnp.asarray(data)[scores.layer]`."
                )
    return decoding


def require_per_token_on(config: Config, policy: Policy, inputs: Inputs) -> None:
    """For one that `checked_for_decoding` has passed."""
    for_rows = partial(_stage, config, policy)
    if not treats_each_token(policy, for_rows, CHUNK_ROWS, _ids(config), config.moe_layers or [0], inputs):
        raise refusal("The policy", CURE)


def layers_of_top_k(config: Config, decoding: Staged, k: int) -> list[int]:
    """The layers in which a policy's program for one token is that of `TopK(k)`, once the layer is known.

    Symbols decide. They take an index past an array's end for that end, so numbers must agree too.
    """
    experts = config.moe.experts
    plain = _stage(config, TopK(k), 1)
    expected = plain.hashes(Interpreter(), plain.symbols(_ids(config)))
    try:
        layers = [
            layer
            for layer in config.moe_layers
            if are_equal(decoding.hashes(Interpreter(), decoding.symbols(_ids(config), layer)), expected)
        ]
    except TooMuchWork:
        return []
    theirs, ours = decoding.compiled(), plain.compiled()
    rng = np.random.default_rng(0)

    def agree(layer: int, index: int) -> bool:
        affinity, selection = rng.random((2, 1, experts), np.float32)
        arguments = affinity, selection, np.int32(layer), *np.full((2, 1), index, np.int32)
        result = theirs(arguments)
        return result is not None and not differ(result, ours(arguments))

    return [layer for layer in layers if agree(layer, 0) and agree(layer, MOST_POSITIONS)]


def _ids(config: Config) -> range:
    return range(config.moe.experts)


def _mistakes_its_layer(config: Config, policy: Policy, decoding: Staged, layer: int) -> bool:
    with contextlib.suppress(AttributeError, TypeError, IndexError):  # it takes the layer for the array that it is
        if not are_one_expression(decoding, _stage(config, policy, 1, layer), _ids(config), layer):
            traced = _stage(config, policy, CHUNK_ROWS)
            return differ_on_numbers(traced, _stage(config, policy, CHUNK_ROWS, layer), _ids(config), layer)
    return False


def _stage(config: Config, policy: Policy, rows: int, layer: Any = TRACED) -> Staged:
    def call(affinity: Any, selection: Any, traced_layer: Any, positions: Any, tokens: Any) -> Any:
        return policy(
            config, Scores(affinity, selection, traced_layer if layer is TRACED else layer, tokens, positions)
        )

    return stage(call, *_outlines(config, rows))


def _outlines(config: Config, rows: int) -> list[Any]:
    """Of the fields of `Scores`."""
    scores = jax.ShapeDtypeStruct((rows, config.moe.experts), np.float32)
    integers = jax.ShapeDtypeStruct((rows,), np.int32)
    return [scores, scores, jax.ShapeDtypeStruct((), np.int32), integers, integers]


def _failure(name: str, rows: int, error: Exception) -> K3Error:
    return K3Error(
        f"{name} failed on scores of {rows} rows: {in_brief(error)}. The rows are any run of tokens, so it must treat "
        f"each token by itself. {CURE}"
    )
