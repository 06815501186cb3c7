"""Gradients of the arrays that a user's edits and policy are made of: `Model.value_and_grad`.

The user's function from parameters to edits is traced twice. With the numbers as they are, its edits are checked as any
others. Under `jax.vjp`, it shows which of their arrays depend on the parameters, and how.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kimi_k3.changes import Simulate
from kimi_k3.edit_lists import AnyEdit, by_kind, listed
from kimi_k3.edits import site_edits, trace_site_edits
from kimi_k3.errors import K3Error, NotFinite, in_brief
from kimi_k3.offload.api.reversal import Item, Reversal, require_differentiable
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy, trace_policy
from kimi_k3.offload.runner.learned import Learned
from kimi_k3.offload.runner.policy_checks import Form
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.router import Policy
from kimi_k3.stateful import StatefulPolicy
from kimi_k3.weight_edits import WeightEdits

MakeVariant = Callable[[Any], Any]  # from a pytree of arrays to edits, perhaps with a policy among them


class Made(NamedTuple):
    """What a variant returned."""

    edits: list[Any]
    policy: Policy | None


class Linked(NamedTuple):
    """A spec, some of whose arrays are made of parameters."""

    spec: RunSpec
    checked: RunSpec  # the same, as the user's function gave it for the numbers themselves
    arrays: list[Array]
    pull: Callable[[list[Array]], tuple[Any]]  # from their gradients to the parameters'

    def first_layer(self, runtime: Runtime) -> int:
        """The lowest in which any of them is used. The head is the layer after the last."""
        config, spec, learned = runtime.config, self.spec, Learned(self.arrays)
        by_layer = spec.edits.by_rows.get(runtime.settings.chunk_rows, {})
        layers = [layer for layer, edits in by_layer.items() if learned.has_any(edits)]
        steps = (step for of_matrix in spec.weights.steps.values() for step in of_matrix)
        layers += (step.matrix.layer for step in steps if learned.has_any(step.change))
        if isinstance(spec.policy, FrozenPolicy) and learned.has_any(
            [list(spec.policy.traces.values()), spec.first_state]
        ):
            layers += config.moe_layers[:1]
        return min(layers, default=config.layers)


def make(variant: MakeVariant, params: Any) -> Made:
    returned = listed(variant(params))
    policies = [item for item in returned if callable(item) and not isinstance(item, AnyEdit)]
    if policies[1:]:
        raise K3Error("The variant returned two policies, or a bare function in the place of an Edit.")
    return Made(
        [item for item in returned if not any(item is policy for policy in policies)], next(iter(policies), None)
    )


def link(runtime: Runtime, spec_for: Callable[[Made], RunSpec], variant: MakeVariant, params: Any) -> Linked:
    """`spec_for` must put the variant's edits last."""
    try:
        params = jax.tree.map(jnp.asarray, params)
    except (TypeError, ValueError) as error:
        raise K3Error(f"params must be a pytree of arrays and numbers: {in_brief(error)}.") from error
    if wrong := [leaf.dtype for leaf in jax.tree.leaves(params) if not jnp.issubdtype(leaf.dtype, jnp.floating)]:
        raise K3Error(f"params has an array of {wrong[0]}, and only floats have a gradient.")
    checked = spec_for(make(variant, params))
    found: dict[str, Any] = {}

    def dependent_arrays(params: Any) -> tuple[list[Any], list[Any]]:
        found["parts"] = parts = _trace(runtime, checked, make(variant, params))
        tracers = {id(leaf): leaf for leaf in jax.tree.leaves(parts.tree) if isinstance(leaf, jax.core.Tracer)}.values()
        floats = [tracer for tracer in tracers if jnp.issubdtype(tracer.dtype, jnp.floating)]
        others = [tracer for tracer in tracers if not jnp.issubdtype(tracer.dtype, jnp.floating)]
        found["keys"] = list(map(id, floats + others))
        return floats, others

    try:
        arrays, pull, others = jax.vjp(dependent_arrays, params, has_aux=True)
    except (jax.errors.JAXTypeError, jax.errors.UnexpectedTracerError) as error:
        raise K3Error(f"The variant must be a JAX function of params, and it raised {in_brief(error)}.") from error
    if not arrays:
        raise K3Error("No edit and no policy that the variant returns reads params, so every gradient would be 0.")
    arrays = _distinct(arrays, jax.tree.leaves(found["parts"].tree))
    by_tracer = dict(zip(found["keys"], [*arrays, *others], strict=True))
    parts = found["parts"]
    spec = _with_parts(runtime, checked, parts, jax.tree.map(lambda leaf: by_tracer.get(id(leaf), leaf), parts.tree))
    _require_none_rounded(spec, Learned(arrays))
    return Linked(spec, checked, arrays, pull)


def value_and_grad(
    runtime: Runtime, linked: Linked, items: list[Item], plan: Callable[..., Reversal] = Reversal
) -> tuple[list[float], Any]:
    """Each item's value, and the gradient of their sum. The items have the linked spec."""
    require_differentiable(runtime, [item._replace(spec=linked.checked) for item in items])
    learned, values = Learned(linked.arrays), list[float]()
    with runtime.turn():
        runtime.agree([linked.checked], [item.prompt for item in items])
        reversal = plan(runtime, items, learned_demand(sum(array.nbytes for array in linked.arrays)))
        reversal.get_ready()
        runtime.runner.traffic.reset()
        for wave in reversal.waves:
            reversal.arrange(wave)
            of_wave, layers = reversal.run(wave.items, linked.first_layer(runtime), learned)
            values += of_wave
            deque(layers, maxlen=0)
        with runtime.runner.working():
            [grads] = linked.pull(learned.totals(linked.arrays, runtime.settings.hosts))
            if not _are_finite(grads):
                raise NotFinite("The gradient of params is NaN or infinite.")
    return values, grads


def learned_demand(size: int) -> Demand:
    """Beside arrays of that size: the copies that were checked, their gradients, the parameters and theirs."""
    return Demand(state_bytes=4 * size)


class _Parts(NamedTuple):
    """All that may have a spec's learned arrays."""

    weights: WeightEdits
    tree: Any  # the edits of sites by layer, the changes of weights, a policy, and its first state


def _trace(runtime: Runtime, checked: RunSpec, made: Made) -> _Parts:
    config, rows = runtime.config, runtime.settings.chunk_rows
    new = by_kind(config, made.edits)

    def after_the_others(given: Sequence[Any], own: list[Any]) -> list[Any]:
        return [*given[: len(given) - len(own)], *own]

    placed = site_edits(
        config, after_the_others(checked.edits.given, new.of_sites), checked.top_k, checked.dtype, checked.index_k
    )
    weights = WeightEdits.of(config, after_the_others(checked.weights.given, new.of_weights))
    policy = state = None
    if made.policy and isinstance(frozen := checked.policy, FrozenPolicy) and not frozen.is_built_in:
        state = made.policy.first_state() if isinstance(made.policy, StatefulPolicy) else None
        policy = trace_policy(config, made.policy, Form(1 if state else rows, with_input=frozen.reads_input))
    return _Parts(weights, (trace_site_edits(placed, [rows], per_token=False)[rows], weights.changes, policy, state))


def _with_parts(runtime: Runtime, spec: RunSpec, parts: _Parts, tree: Any) -> RunSpec:
    by_layer, changes, policy, state = tree
    rows = runtime.settings.chunk_rows
    if spec.edits:
        spec = replace(spec, edits=replace(spec.edits, by_rows={**spec.edits.by_rows, rows: by_layer}))
    if policy and isinstance(spec.policy, FrozenPolicy):
        traces = {(1 if state else rows, np.dtype(np.float32)): policy}
        spec = replace(spec, policy=replace(spec.policy, traces=traces, first_state=state))
    return replace(spec, weights=parts.weights.with_changes(changes, spec.weights.given), by_layer=())


def _distinct(arrays: list[Array], constants: list[Any]) -> list[Array]:
    """Learned arrays are known by identity. One array may stand in two places of params, or be a constant as well."""
    seen = set(map(id, constants))
    distinct = []
    for array in arrays:
        distinct.append(jnp.copy(array) if id(array) in seen else array)
        seen.add(id(array))
    return distinct


def _require_none_rounded(spec: RunSpec, learned: Learned) -> None:
    for first, *_ in spec.weights.steps.values() if spec.simulated else ():
        changes = spec.changes.of(first.matrix)
        if any(
            isinstance(change, Simulate) and learned.has_any(changes[:place]) for place, change in enumerate(changes)
        ):
            raise K3Error(
                f"{first.matrix.name} is rounded after an edit that reads params, and rounding has no gradient."
            )


def _are_finite(tree: Any) -> bool:
    return all(jax.device_get([_is_finite(leaf) for leaf in jax.tree.leaves(tree)]))


@jax.jit
def _is_finite(array: Array) -> Array:
    return jnp.isfinite(array).all()
