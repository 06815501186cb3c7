"""The digests that commits 3db6198 and 20bc4ac would store for a function, under the JAX that is installed.

They are of StableHLO text with its names. None stands for a function that no stored digest can be of.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kimi_k3.compat import as_numpy
from kimi_k3.config import Config
from kimi_k3.edits import ByLayer
from kimi_k3.offload.runner.frozen_edits import FrozenEdits
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy
from kimi_k3.offload.runner.policy_checks import lower_policy
from kimi_k3.offload.runner.selection import Selection
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.upgrades import router
from kimi_k3.policies import Ablation
from kimi_k3.router import Policy, Scores, TopK, weigh
from kimi_k3.sites import At
from kimi_k3.traced import (
    Program,
    SiteFunction,
    Traced,
    digest_of,
    digest_of_all,
    digest_of_program,
    distinct,
    text_of,
    trace,
)

ABLATION_FIELDS = ("k", "k_by_layers", "share", "renormalize", "masked", "random_seed", "kept", "by_layers")
NO_REDUCTIONS = digest_of(repr([{}, []]))


def of_policy(config: Config, policy: TopK | FrozenPolicy) -> str | None:
    """As a study stored it."""
    function = policy.function if isinstance(policy, FrozenPolicy) else policy
    if type(function) is TopK or type(function) is Ablation:
        return digest_of(lower_policy(config, router.AsReleased(function))[1])
    assert isinstance(policy, FrozenPolicy)
    _, text = lower_policy(config, function)
    is_as_frozen = digest_of_program(text) == policy.digest  # never so if it calls back
    return digest_of(text) if is_as_frozen else None


def of_edits(edits: FrozenEdits) -> str | None:
    if not all(_runs_as_released(edit.function) for edit in edits.placed):
        return None
    by_rows: dict[int, ByLayer] = {rows: {} for rows in edits.by_rows}
    for (rows, by_layer), edit in product(by_rows.items(), edits.placed):
        for layer, traced in zip(edit.layers, _trace_layers(edit.function, rows, _trace_with_names), strict=True):
            by_site = by_layer.setdefault(layer, {})
            by_site[edit.name] = (*by_site.get(edit.name, ()), traced)
    return _of_tree(by_rows)


def of_reductions(selection: Selection) -> str | None:
    if not all(map(_runs_as_released, selection.functions)):
        return None
    trace_layers = cache(partial(_trace_layers, tracer=_trace_with_names))
    by_key_and_rows = {}
    for key, rows in selection.reductions:
        function, place = selection.by_key[key]
        by_key_and_rows[key, rows] = trace_layers(function, rows)[place]
    return _of_tree(by_key_and_rows)


def of_variant(config: Config, spec: RunSpec) -> str | None:
    """As saved state stored it. There a built-in policy went by its `repr`."""
    if spec.weights:
        return None
    policy: str | None = ""
    if isinstance(spec.policy, FrozenPolicy) and spec.policy.terms:
        fields = ", ".join(f"{name}={getattr(spec.policy.function, name)!r}" for name in ABLATION_FIELDS)
        policy = digest_of(f"Ablation({fields})")
    elif isinstance(spec.policy, FrozenPolicy):
        policy = of_policy(config, spec.policy)
    edits = of_edits(spec.edits) if spec.edits else ""
    return None if policy is None or edits is None else digest_of(policy + edits)


def router_is_as_released(config: Config) -> bool:
    """If not, a user's policy that calls `TopK` or `weigh` no longer has the program that it had."""

    def program(top_k: Policy, weighing: Callable[..., Array]) -> str:
        def policy(config: Config, scores: Scores) -> Any:
            ids, weights = top_k(config, scores)
            return ids, weighing(config, scores, ids, weights > 0)

        return digest_of_program(lower_policy(config, policy)[1])

    return program(TopK(), weigh) == program(router.AsReleased(TopK()), router.weigh)


def _runs_as_released(function: SiteFunction) -> bool:
    """Those releases gave a function its layer as an array, which some mistook. One that calls back equals no other."""
    return digest_of_all(_trace_layers(function, 1, trace)) == digest_of_all(function.traced(1))


def _trace_layers(function: SiteFunction, rows: int, tracer: Callable[..., Traced]) -> list[Traced]:
    """One for each layer, or none if it fails without what we now give it."""

    def trace_in(layer: int | None) -> Traced:
        def call(value: Array, traced_layer: Array, positions: Array, tokens: Array) -> Array:
            given: Any = traced_layer if layer is None else np.int32(layer)
            return jnp.asarray(function.function(value, At(given, positions, tokens)))

        value = jax.ShapeDtypeStruct((rows, *function.token.shape), function.token.dtype)
        vector = jax.ShapeDtypeStruct((rows,), np.int32)
        return tracer(call, value, jax.ShapeDtypeStruct((), np.int32), vector, vector)

    if len(function.layers) > 1:
        with contextlib.suppress(Exception):
            return [trace_in(None)] * len(function.layers)
    with contextlib.suppress(Exception):
        return [trace_in(layer) for layer in function.layers]
    return []


def _trace_with_names(call: Callable[..., Array], *outlines: jax.ShapeDtypeStruct) -> Traced:
    """Its arrays are in the order in which the function first touched them."""
    closed, result = jax.make_jaxpr(call, return_shape=True)(*outlines)
    arrays = tuple(array if isinstance(array, jax.Array) else jnp.array(array) for array in closed.consts)
    return Traced(arrays, Program(digest_of(text_of(closed.jaxpr, arrays)), None, result, calls_back=False))


def _of_tree(tree: Any) -> str:
    programs = jax.tree.map(lambda traced: traced.program.digest, tree, is_leaf=lambda node: isinstance(node, Traced))
    contents = {key: hashlib.sha256(as_numpy(array).tobytes()).hexdigest() for key, array in distinct(tree).items()}
    return digest_of(repr([programs, [contents[id(array)] for array in jax.tree.leaves(tree)]]))
