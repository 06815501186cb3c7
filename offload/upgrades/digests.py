"""The digests that commits 3db6198 and 20bc4ac would store for a function, under the JAX that is installed.

They are of StableHLO text with its names. None stands for a function that no stored digest can be of.
"""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kimi_k3.compat import as_numpy
from kimi_k3.config import Config
from kimi_k3.offload.runner.policy_checks import lower_policy
from kimi_k3.offload.runner.spec import FrozenPolicy, RunSpec
from kimi_k3.offload.upgrades import router
from kimi_k3.policies import Ablation
from kimi_k3.router import Policy, Scores, TopK, weigh
from kimi_k3.sites import At
from kimi_k3.traced import (
    SiteFunction,
    Traced,
    digest_of,
    digest_of_all,
    digest_of_program,
    distinct,
    takes_lengths,
    text_of,
    trace,
)

ABLATION_FIELDS = ("k", "k_by_layers", "share", "renormalize", "masked", "random_seed", "kept", "by_layers")


def of_policy(config: Config, policy: TopK | FrozenPolicy) -> str | None:
    """As a study stored it."""
    function = policy.function if isinstance(policy, FrozenPolicy) else policy
    if type(function) is TopK or type(function) is Ablation:
        return digest_of(lower_policy(config, router.AsReleased(function))[1])
    assert isinstance(policy, FrozenPolicy)
    _, text = lower_policy(config, function)
    is_as_frozen = digest_of_program(text) == policy.digest  # never so if it calls back
    return digest_of(text) if is_as_frozen else None


def of_traced(tree: Any) -> str | None:
    """Of edits by rows, layer and site, or of reductions by key and rows."""
    digests = {}  # by each program's id, since equal ones may have other names
    for traced in jax.tree.leaves(tree, _is_traced):
        if traced.program.calls_back or takes_lengths([traced]):
            return None
        if id(traced.program) not in digests:
            digests[id(traced.program)] = digest_of(text_of(traced.program.jaxpr, traced.arrays))
    programs = jax.tree.map(lambda traced: digests[id(traced.program)], tree, is_leaf=_is_traced)
    contents = {key: hashlib.sha256(as_numpy(array).tobytes()).hexdigest() for key, array in distinct(tree).items()}
    return digest_of(repr([programs, [contents[id(array)] for array in jax.tree.leaves(tree)]]))


def of_variant(config: Config, spec: RunSpec) -> str | None:
    """As saved state stored it. There a built-in policy went by its `repr`."""
    policy: str | None = ""
    if isinstance(spec.policy, FrozenPolicy) and spec.policy.terms:
        fields = ", ".join(f"{name}={getattr(spec.policy.function, name)!r}" for name in ABLATION_FIELDS)
        policy = digest_of(f"Ablation({fields})")
    elif isinstance(spec.policy, FrozenPolicy):
        policy = of_policy(config, spec.policy)
    edits = of_traced(spec.edits.by_rows) if spec.edits else ""
    return None if policy is None or edits is None else digest_of(policy + edits)


def router_is_as_released(config: Config) -> bool:
    """If not, a user's policy that calls `TopK` or `weigh` no longer has the program that it had."""

    def program(top_k: Policy, weighing: Callable[..., Array]) -> str:
        def policy(config: Config, scores: Scores) -> Any:
            ids, weights = top_k(config, scores)
            return ids, weighing(config, scores, ids, weights > 0)

        return digest_of_program(lower_policy(config, policy)[1])

    return program(TopK(), weigh) == program(router.AsReleased(TopK()), router.weigh)


def run_as_released(functions: Sequence[SiteFunction]) -> bool:
    """Whether those releases ran them as we do. They gave a function its layer as an array, which some mistook."""
    return all(
        digest_of_all(_trace_as_released(function)) == digest_of_all(function.traced(1)) for function in functions
    )


def _trace_as_released(function: SiteFunction) -> list[Traced]:
    def trace_in(layer: int | None) -> Traced:
        def call(value: Array, traced_layer: Array, *rows: Array) -> Array:
            given: Any = traced_layer if layer is None else np.int32(layer)
            return jnp.asarray(function.function(value, At(given, *rows)))

        value = jax.ShapeDtypeStruct((1, *function.token.shape), function.token.dtype)
        rows = jax.ShapeDtypeStruct((1,), np.int32)
        return trace(call, value, jax.ShapeDtypeStruct((), np.int32), rows, rows)

    if len(function.layers) > 1:
        with contextlib.suppress(Exception):
            return [trace_in(None)] * len(function.layers)
    with contextlib.suppress(Exception):
        return [trace_in(layer) for layer in function.layers]
    return []


def _is_traced(node: Any) -> bool:
    return isinstance(node, Traced)
