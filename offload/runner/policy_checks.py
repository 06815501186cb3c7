"""Tracing a routing policy, and refusing one whose result on the paged model would not be what its author meant."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.compat import embedding_constants
from kimi_k3.config import Config
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.router import Policy, Scores, TopK
from kimi_k3.stateful import StatefulPolicy
from kimi_k3.symbolic.inputs import Inputs, treats_each_token
from kimi_k3.symbolic.interpreter import Interpreter, TooMuchWork
from kimi_k3.symbolic.layers import are_one_expression, differ_on_numbers, staged_without_layer
from kimi_k3.symbolic.per_token import refusal, require_per_token
from kimi_k3.symbolic.staged import MOST_POSITIONS, Staged, are_equal, differ, stage
from kimi_k3.traced import TRACED, kept_value

CURE = (
    "Choose a token's experts from its own row of `scores`, which has `tokens` and `positions` too. A limit on an "
    "expert's load needs the earlier tokens: count them in the state of a `StatefulPolicy`."
)


class Form(NamedTuple):
    """Of the scores that a policy is traced for."""

    rows: int
    dtype: Any = np.dtype(np.float32)
    with_input: bool = True  # whether `scores.input` is an argument. If not, it has only a shape


def lower_policy(config: Config, policy: Policy, name: str = "The policy") -> tuple[int, str]:
    """How many experts a policy gives each token, and its program as text, with all its constants."""
    if isinstance(policy, type):
        raise K3Error(f"{name} is a class. Give an instance, such as {policy.__name__}().")
    try:
        with embedding_constants():
            lowered = jax.jit(partial(policy, config)).lower(_outline(config, Form(CHUNK_ROWS)))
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


def uses_input(config: Config, policy: Policy) -> bool:
    """Whether it computes with `scores.input`. If not, that wide array is left out of its programs and its checks."""
    form = Form(CHUNK_ROWS)
    staged = (
        stage_step(config, policy, Form(1))
        if isinstance(policy, StatefulPolicy)
        else stage_policy(config, policy, form)
    )
    used = [*staged.jaxpr.outvars, *(variable for equation in staged.jaxpr.eqns for variable in equation.invars)]
    return any(variable is staged.jaxpr.invars[-4] for variable in used)


def checked_for_decoding(config: Config, policy: Policy, digest: str, name: str, with_input: bool) -> Staged:
    """Its program for one token, once it is known to do the same for each of many, in any layer."""
    stage_rows = partial(_stage_rows, config, policy, with_input)
    try:
        decoding = stage_rows(1)
    except (TypeError, IndexError, ValueError) as error:
        raise _failure(name, 1, error) from error

    def for_rows(rows: int) -> Staged:
        return decoding if rows == 1 else stage_rows(rows)

    if isinstance(policy, StatefulPolicy):  # whose step is only ever given one token, and its layer as an array
        return decoding
    require_per_token(for_rows, CHUNK_ROWS, digest, _ids(config), config.moe_layers or [0], name, CURE)
    if not staged_without_layer(partial(stage_rows, 1)):
        for layer in config.moe_layers:
            if _mistakes_its_layer(config, stage_rows, decoding, layer):
                raise K3Error(
                    f"{name} does something else when its layer is the Python number {layer}. `scores.layer` is "
                    "traced, so no text or key can be made of it. Put each layer's data in an array, and take "
                    "`jnp.asarray(data)[scores.layer]`."
                )
    return decoding


def require_per_token_on(config: Config, policy: Policy, inputs: Inputs, with_input: bool) -> None:
    """For one that `checked_for_decoding` has passed."""
    for_rows = partial(_stage_rows, config, policy, with_input)
    if not treats_each_token(policy, for_rows, CHUNK_ROWS, _ids(config), config.moe_layers or [0], inputs):
        raise refusal("The policy", CURE)


def layers_of_top_k(config: Config, decoding: Staged, k: int, with_input: bool) -> list[int]:
    """The layers in which a policy's program for one token is that of `TopK(k)`, once the layer is known.

    Symbols decide. They take an index past an array's end for that end, so numbers must agree too.
    """
    experts = config.moe.experts
    plain = _stage_rows(config, TopK(k), with_input, 1)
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
        given = [rng.standard_normal((1, config.width), np.float32)] * with_input
        arguments = affinity, selection, *given, np.int32(layer), *np.full((2, 1), index, np.int32)
        result = theirs(arguments)
        return result is not None and not differ(result, ours(arguments))

    return [layer for layer in layers if agree(layer, 0) and agree(layer, MOST_POSITIONS)]


def _ids(config: Config) -> range:
    return range(config.moe.experts)


def _mistakes_its_layer(config: Config, stage_rows: Callable[..., Staged], decoding: Staged, layer: int) -> bool:
    with contextlib.suppress(AttributeError, TypeError, IndexError):  # it takes the layer for the array that it is
        if not are_one_expression(decoding, stage_rows(1, layer), _ids(config), layer):
            return differ_on_numbers(stage_rows(CHUNK_ROWS), stage_rows(CHUNK_ROWS, layer), _ids(config), layer)
    return False


def _stage_rows(config: Config, policy: Policy, with_input: bool, rows: int, layer: Any = TRACED) -> Staged:
    return stage_policy(config, policy, Form(rows, with_input=with_input), layer)


def stage_policy(config: Config, policy: Policy, form: Form, layer: Any = TRACED) -> Staged:
    def call(*arguments: Any) -> Any:
        scores = _scores(config, form, arguments)
        if isinstance(policy, StatefulPolicy) and not form.with_input:  # whose loop over the tokens needs arrays
            scores = replace(scores, input=jnp.zeros((form.rows, config.width), form.dtype))
        return policy(config, scores if layer is TRACED else replace(scores, layer=layer))

    return stage(call, *_arguments(config, form))


def stage_step(config: Config, policy: StatefulPolicy, form: Form) -> Staged:
    """The state's arrays are its first arguments."""
    state, structure = jax.tree.flatten(policy.first_state().values)

    def call(*arguments: Any) -> Any:
        before = jax.tree.unflatten(structure, arguments[: len(state)])
        return policy.checked_step(config, _scores(config, form, arguments[len(state) :]), before)

    return stage(call, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in state), *_arguments(config, form))


def _outline(config: Config, form: Form) -> Scores:
    scores, x = (jax.ShapeDtypeStruct((form.rows, size), form.dtype) for size in (config.moe.experts, config.width))
    integers = jax.ShapeDtypeStruct((form.rows,), np.int32)
    fields: list[Any] = [scores, scores, jax.ShapeDtypeStruct((), np.int32), integers, integers, x]
    return Scores(*fields)


def _arguments(config: Config, form: Form) -> list[Any]:
    """In the order that `symbolic` expects."""
    scores = _outline(config, form)
    return [
        scores.affinity,
        scores.selection,
        *[scores.input] * form.with_input,
        scores.layer,
        scores.positions,
        scores.tokens,
    ]


def _scores(config: Config, form: Form, arguments: Sequence[Any]) -> Scores:
    affinity, selection, *given, layer, positions, tokens = arguments
    return Scores(affinity, selection, layer, tokens, positions, given[0] if given else _outline(config, form).input)


def _failure(name: str, rows: int, error: Exception) -> K3Error:
    return K3Error(
        f"{name} failed on scores of {rows} rows: {in_brief(error)}. The rows are any run of tokens, so it must treat "
        f"each token by itself. {CURE}"
    )
