"""A routing policy as it is when a call begins. A user's is traced, so that its arrays are arguments of the stages."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from absl import logging
from jax.tree_util import register_dataclass
from jax.typing import DTypeLike

from kimi_k3.config import Config
from kimi_k3.kernels.formats import STATIC
from kimi_k3.offload.runner.policy_checks import (
    Form,
    checked_for_decoding,
    layers_of_top_k,
    lower_policy,
    require_per_token_on,
    stage_policy,
    stage_step,
    uses_input,
)
from kimi_k3.policies import Ablation
from kimi_k3.router import Policy, Scores, TopK
from kimi_k3.stateful import PolicyState, StatefulPolicy
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.symbolic.staged import Staged
from kimi_k3.traced import Traced, calls_back, digest_of, digest_of_program, held, lowered


@register_dataclass
@dataclass(frozen=True)
class TracedPolicy:
    """For one number of rows."""

    function: Traced
    reads_input: bool = field(metadata=STATIC)

    def __call__(self, config: Config, scores: Scores) -> Any:
        return tuple(self.function.run(*self._arguments(scores)))

    def step(self, config: Config, scores: Scores, state: Any) -> Any:
        """If it was traced from a `StatefulPolicy`."""
        arrays, structure = jax.tree.flatten(state)
        ids, weights, *after = self.function.run(*arrays, *self._arguments(scores))
        return ids, weights, jax.tree.unflatten(structure, after)

    def _arguments(self, scores: Scores) -> list[Any]:
        given = [scores.input] * self.reads_input
        return [scores.affinity, scores.selection, *given, scores.layer, scores.positions, scores.tokens]


@dataclass(frozen=True)
class FrozenPolicy:
    """It is compared by the program that it traces to, so by the values that it reads now.

    JAX finds a compiled function again by its identity, and would not notice that those values have changed.
    """

    k: int
    digest: str
    function: Policy = field(compare=False)
    name: str = field(compare=False)
    decoding: Staged | None = field(default=None, compare=False, repr=False)  # a user's program for one token
    terms: str = field(default="", compare=False, repr=False)  # of a built-in policy
    calls_back: bool = field(default=False, compare=False, repr=False)
    reads_input: bool = field(default=False, compare=False, repr=False)
    first_state: PolicyState | None = field(default=None, compare=False, repr=False)  # of a `StatefulPolicy`
    traces: dict[tuple[int, Any], TracedPolicy] = field(default_factory=dict, compare=False, repr=False)

    @staticmethod
    def of(config: Config, policy: Policy, name: str, terms: str, is_ours: bool) -> "FrozenPolicy":
        """`name` is for a refusal. One that `is_ours` is known to treat each token by itself."""
        k, program = lower_policy(config, policy, name)
        shown = terms or getattr(policy, "__name__", type(policy).__name__)
        if type(policy) is Ablation:
            for first, last in policy.idle_ranges(config):
                layers = f"layer {first}" if first == last else f"layers {first}-{last}"
                logging.warning("%s has a term that touches no layer: there are no routed experts in %s.", name, layers)
            return FrozenPolicy(k, digest_of(repr(policy)), policy, shown, terms=policy.terms(config))
        digest, reads_input = digest_of_program(program), uses_input(config, policy)
        state = policy.first_state() if isinstance(policy, StatefulPolicy) else None
        decoding = None if is_ours else held(checked_for_decoding(config, policy, digest, name, reads_input))
        frozen = FrozenPolicy(k, digest, policy, shown, decoding, "", calls_back(program), reads_input, state)
        frozen.traced(config, 1, np.float32)  # now, since a callback may change what the function reads
        return frozen

    @property
    def stored_digest(self) -> str:
        """Unlike `digest`, it is the same for all ways to write a built-in policy."""
        return digest_of(self.terms) if self.terms else self.digest

    @property
    def is_built_in(self) -> bool:
        return type(self.function) is Ablation

    @cached_property
    def program(self) -> Hashable:
        """Names its compiled code."""
        return next((traced.function.program for traced in self.traces.values()), self.digest)

    def each_layer(self, config: Config) -> tuple["TopK | FrozenPolicy", ...]:
        """The plainest policy that does in each layer what this one does. Empty if that is always this one."""
        if type(self.function) is Ablation:
            each = self.function.each_layer(config)
            return tuple(p if isinstance(p, TopK) else FrozenPolicy(p.k or 0, digest_of(repr(p)), p, "") for p in each)
        if not self.decoding or self.calls_back or self.first_state:
            return ()
        plain = layers_of_top_k(config, self.decoding, self.k, self.reads_input)
        return tuple(TopK(self.k) if layer in plain else self for layer in range(config.layers)) if plain else ()

    def traced(self, config: Config, rows: int, dtype: DTypeLike) -> TracedPolicy:
        """For scores of that type. A `StatefulPolicy` always has one row."""
        key = 1 if self.first_state else rows, np.dtype(dtype)
        if key not in self.traces:
            self.traces[key] = trace_policy(config, self.function, Form(*key, self.reads_input))
        return self.traces[key]

    def require_per_token(self, config: Config, inputs: Inputs) -> None:
        if self.decoding and not self.first_state:
            require_per_token_on(config, self.function, inputs, self.reads_input)

    def __call__(self, config: Config, scores: Scores) -> Any:
        return self.function(config, scores)


def trace_policy(config: Config, policy: Policy, form: Form) -> TracedPolicy:
    staged = (
        stage_step(config, policy, form) if isinstance(policy, StatefulPolicy) else stage_policy(config, policy, form)
    )
    return TracedPolicy(lowered(staged), form.with_input)
