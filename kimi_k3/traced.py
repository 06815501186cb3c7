"""A user's function of a site's value, traced into a program and the arrays that it read.

JAX knows a function by its identity. It would compile a stage for each new lambda, and miss a change in the arrays that
an old one reads. Here the arrays are arguments, and functions that do the same to different arrays share one stage.
"""

import contextlib
import hashlib
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array

from kimi_k3.compat import as_numpy, embedding_constants, run_jaxpr
from kimi_k3.errors import K3Error, in_brief
from kimi_k3.kernels.formats import STATIC
from kimi_k3.sites import At, Lengths
from kimi_k3.symbolic.inputs import Inputs, treats_each_token
from kimi_k3.symbolic.layers import are_one_expression, at_of, staged_without_layer
from kimi_k3.symbolic.per_token import is_too_wide, refusal, require_per_token
from kimi_k3.symbolic.staged import Staged, stage

Function = Callable[[Any, At], Any]

TRACED = object()  # in place of a layer: the program takes it as an argument

# In StableHLO's text.
SYMBOL = r'@(?:"(?:[^"\\]|\\.)*"|[\w$.]+)'
DEFINITION = re.compile(rf"(?:module|func\.func \w+) ({SYMBOL})")
MENTION = re.compile(rf"(module |func\.func \w+ |\bcall |decomposition = )({SYMBOL})")
LABEL = re.compile(r'jax\.(?:arg|result)_info = "(?:[^"\\]|\\.)*"')


@dataclass(frozen=True)
class Program:
    digest: str
    jaxpr: Any = field(compare=False, repr=False)
    result: jax.ShapeDtypeStruct = field(compare=False)
    calls_back: bool = field(compare=False)
    reads: tuple[str, ...] = ()  # the sites whose values it takes after its own


@register_dataclass
@dataclass(frozen=True)
class Traced:
    arrays: tuple[Array, ...]
    program: Program = field(metadata=STATIC)

    @property
    def arguments(self) -> list[Any]:
        """Their shapes and types."""
        return [variable.aval for variable in self.program.jaxpr.invars]

    @property
    def reads(self) -> tuple[str, ...]:
        return self.program.reads

    def run(self, *arguments: Any) -> list[Array]:
        return run_jaxpr(self.program.jaxpr, self.arrays, *arguments)

    def __call__(
        self, value: Array, at: At, lengths: Lengths | None = None, values: Mapping[str, Array] | None = None
    ) -> Array:
        """As a site's function."""
        integers = [*at, *lengths] if lengths and takes_lengths([self]) else at
        read = [values[site] for site in self.reads] if values else []
        return self.run(value, *read, *(jnp.asarray(part, jnp.int32) for part in integers))[0]


class SiteFunction:
    """A function in some layers whose values have one shape. With `takes_lengths` it has `Lengths` after `at`.

    `reads` has a token's value at each site that it finds in `at.values`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        token: jax.ShapeDtypeStruct,
        layers: Sequence[int],
        ids: range,
        name: str,
        takes_lengths: bool = False,
        reads: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    ) -> None:
        self.function = function
        self.reads = dict(reads or {})
        self.token = token
        self.layers = layers
        self._ids = ids
        self._name = name
        self._takes_lengths = takes_lengths
        self._staged: dict[tuple[int, Any], Staged] = {}
        self._traced: dict[int, list[Traced]] = {}
        self._given_layers: list[Any] = []

    def traced(self, rows: int) -> list[Traced]:
        """One for each layer. They are all one program, if that does what the layer's Python number would."""
        if rows not in self._traced:
            self._given_layers = self._given_layers or self._choose_layers(rows)
            each = [lowered(self._stage(rows, layer), tuple(self.reads)) for layer in self._given_layers]
            self._traced[rows] = each * len(self.layers) if len(each) == 1 else each
        return self._traced[rows]

    def require_per_token(self, rows: int, cure: str) -> None:
        for traced, given, layer in zip(self.traced(rows), self._given_layers, self.layers, strict=False):
            layers = self.layers if given is TRACED else [layer]
            for_rows = partial(self._stage, layer=given)
            require_per_token(for_rows, rows, digest_of_all(traced), self._ids, layers, self._name, cure)

    def require_per_token_on(self, inputs: Inputs, rows: int, cure: str) -> None:
        """Once it has passed for `rows`. These traces are not kept, since each call has other lengths."""
        for given, layer in zip(self._given_layers, self.layers, strict=False):
            layers = self.layers if given is TRACED else [layer]
            for_rows = partial(self._trace, layer=given)
            programs = len(self._given_layers)
            if not treats_each_token(self.function, for_rows, rows, self._ids, layers, inputs, programs):
                raise refusal(self._name, cure)

    def _choose_layers(self, rows: int) -> list[Any]:
        """What the function is to get as `at.layer`: one for all layers, or one for each.

        The order of these choices decides the function's program, by which stored studies know it.
        """
        if staged := staged_without_layer(partial(self._trace, rows)):
            self._staged[rows, TRACED] = staged
            return [TRACED]
        as_arrays = list(map(np.int32, self.layers))
        uses_methods = self._needs_an_array(rows) and self._can_trace(rows, as_arrays[0])
        truths: Sequence[Any] = as_arrays if uses_methods else self.layers
        if self.layers[1:] and self._agree([TRACED] * len(truths), truths):
            return [TRACED]
        return as_arrays if self._agree(as_arrays, truths) else list(truths)

    def _needs_an_array(self, rows: int) -> bool:
        """Whether it fails on a Python number. An overflow does not count, since an array would only hide it."""
        try:
            self._stage(rows, self.layers[0])
        except K3Error as error:
            return not isinstance(error.__cause__, ArithmeticError)
        return False

    def _agree(self, given: Sequence[Any], truths: Sequence[Any]) -> bool:
        return all(
            self._can_trace(1, one)
            and self._can_trace(1, truth)
            and not is_too_wide(self._stage(1, one))  # its symbols would not fit in memory
            and are_one_expression(self._stage(1, one), self._stage(1, truth), self._ids, int(truth))
            for one, truth in zip(given, truths, strict=True)
        )

    def _can_trace(self, rows: int, layer: Any) -> bool:
        with contextlib.suppress(K3Error):
            return bool(self._stage(rows, layer))
        return False

    def _stage(self, rows: int, layer: Any) -> Staged:
        key = rows, layer if layer is TRACED else (type(layer), layer)
        try:
            if key not in self._staged:
                self._staged[key] = self._trace(rows, layer)
        except K3Error:
            raise
        except jax.errors.UnexpectedTracerError as error:
            raise kept_value(self._name) from error
        except Exception as error:
            raise K3Error(
                f"{self._name} failed on a value of shape {[rows, *self.token.shape]}: {in_brief(error)}. It must be "
                "a JAX function of `value` and `at`. The rows are any run of tokens, so find a token's own data with "
                "`jnp.asarray(data)[at.positions]`. It cannot read a value that another function kept in Python."
            ) from error
        return self._staged[key]

    def _trace(self, rows: int, layer: Any) -> Staged:
        def call(
            value: Array, read: list[Array], traced_layer: Array, positions: Array, tokens: Array, *lengths: Array
        ) -> Array:
            values = dict(zip(self.reads, read, strict=True))
            at = at_of(traced_layer if layer is TRACED else layer, positions, tokens, values)
            result = self.function(value, at, Lengths(*lengths)) if lengths else self.function(value, at)
            if not isinstance(result, jax.Array | np.ndarray):
                raise K3Error(f"{self._name} must return an array, not {result!r:.60}.")
            return jnp.asarray(result)

        value, *read = (
            jax.ShapeDtypeStruct((rows, *one.shape), one.dtype) for one in (self.token, *self.reads.values())
        )
        scalar = jax.ShapeDtypeStruct((), np.int32)
        vector = jax.ShapeDtypeStruct((rows,), np.int32)
        with np.errstate(all="ignore") if isinstance(layer, np.integer) else contextlib.nullcontext():  # only a trial
            staged = stage(call, value, read, scalar, vector, vector, *[vector, vector] * self._takes_lengths)
        if staged.reads_kept_value:
            raise kept_value(self._name)
        return staged


def kept_value(name: str) -> K3Error:
    return K3Error(
        f"{name} reads a value that was kept in Python by another function, or by an earlier call of its own. Each is "
        "traced by itself, so what was kept is a placeholder without numbers. An edit gets an earlier site of its "
        "layer with `reads`. Capture any other site in a first run, and take a token's row with "
        "`jnp.asarray(captured)[at.positions]`."
    )


def trace(function: Callable[..., Any], *outlines: jax.ShapeDtypeStruct) -> Traced:
    """Any function of arrays, as it is now. `run_jaxpr` runs its program on its arrays."""
    return lowered(stage(function, *outlines))


def is_concrete_array(value: Any) -> bool:
    """Whether it is an array whose numbers are known, as they are not under `jit`."""
    return isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer)


def takes_lengths(functions: Any) -> bool:
    """Whether any in a tree of `Traced` does."""
    return any(len(one.jaxpr.invars) > 1 + len(one.reads) + len(At._fields) for one in programs_in(functions))


def calls_back(text: str) -> bool:
    """Whether a program calls into Python. Its text does not show what happens there."""
    return bool(re.search(r"custom_call @\w*callback", text))


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def digest_of_program(text: str) -> str:
    """Of what it does, whatever its parts are called. One that calls back equals no other."""
    return uuid.uuid4().hex if calls_back(text) else digest_of(_without_names(text))


def digest_of_array(array: Any) -> str:
    """Of the values that JAX would compute with, so a float64 has the digest of its float32."""
    values = as_numpy(array)
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    digest = hashlib.sha256(f"{values.dtype} {values.shape}".encode())
    digest.update(values.tobytes())
    return digest.hexdigest()


def _without_names(text: str) -> str:
    """Its functions are numbered. The target of a `custom_call` is an operation, and keeps its name."""
    numbers = {name: f"@{number}" for number, name in enumerate(DEFINITION.findall(text))}
    numbered = MENTION.sub(lambda found: found[1] + numbers.get(found[2], found[2]), text)
    return LABEL.sub("", numbered)


def digest_of_all(tree: Any) -> str:
    """Of a tree of `Traced`: their places in it, their programs and their arrays."""
    contents = {key: digest_of_array(array) for key, array in distinct(tree).items()}
    programs = jax.tree.map(lambda traced: traced.program.digest, tree, is_leaf=_is_traced)
    return digest_of(repr([programs, [contents[id(array)] for array in jax.tree.leaves(tree)]]))


def programs_in(tree: Any) -> set[Program]:
    return {traced.program for traced in jax.tree.leaves(tree, _is_traced) if _is_traced(traced)}


def distinct(tree: Any) -> dict[int, Array]:
    return {id(array): array for array in jax.tree.leaves(tree)}


def held(staged: Staged) -> Staged:
    """With copies of NumPy's arrays, which a user may change."""
    arrays = tuple(array if isinstance(array, jax.Array) else jnp.array(array) for array in staged.constants)
    return Staged(staged.jaxpr, arrays)


def text_of(jaxpr: Any, arrays: Sequence[Array]) -> str:
    """A program in StableHLO. The arrays are its first arguments, so their values are not in it."""
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    outlines = [jax.ShapeDtypeStruct(argument.aval.shape, argument.aval.dtype) for argument in jaxpr.invars]
    with embedding_constants():
        return jax.jit(lambda *given: run_jaxpr(jaxpr, *given), keep_unused=True).lower(shapes, *outlines).as_text()


def _is_traced(node: Any) -> bool:
    return isinstance(node, Traced)


def lowered(staged: Staged, reads: tuple[str, ...] = ()) -> Traced:
    jaxpr, arrays = held(staged)
    text = text_of(jaxpr, arrays)
    result = jax.ShapeDtypeStruct(jaxpr.outvars[0].aval.shape, jaxpr.outvars[0].aval.dtype)
    digest = digest_of_program(" ".join([text, *reads]))
    return Traced(tuple(arrays), Program(digest, jaxpr, result, calls_back(text), reads))
