"""What shows a user's function to be the same when its program is not.

A program changes with the version of JAX, and with our `TopK` and `weigh`, which a function may call. While those are
the same, only the very same program counts. After they have changed, its constants and its results do.
"""

import json
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

from kimi_k3.config import Config
from kimi_k3.offload.identity.constants import constants_of
from kimi_k3.offload.identity.probes import Sketch, are_close, probe_policy, probe_site_function, probe_weight_function
from kimi_k3.offload.runner.policy_checks import lower_policy
from kimi_k3.router import Scores, TopK, weigh
from kimi_k3.symbolic.staged import Staged
from kimi_k3.traced import SiteFunction, Traced, digest_of, digest_of_program


class Evidence(NamedTuple):
    jax: str
    router: str  # a digest of the program of `TopK` and `weigh`
    constants: str  # a digest of all that must be exactly the same
    results: list[Sketch]

    def continues(self, stored: "Evidence") -> bool:
        """For a function whose digest is not the stored one."""
        if (self.jax, self.router) == (stored.jax, stored.router):
            return False
        return self.constants == stored.constants and are_close(self.results, stored.results)


def jax_version() -> str:
    return metadata.version("jax")


def gather(
    config: Config, policy: Staged | None, functions: Sequence[SiteFunction], terms: Any, maps: Sequence[Traced] = ()
) -> Evidence:
    """Of a user's policy, of edits or reductions, and of the `maps` of weights.

    `terms` is the rest of what they are known by, as JSON.
    """
    exact, results = [terms], []
    if policy:
        constants = constants_of([policy])
        exact.append(constants)
        results += probe_policy(config, policy, constants.numbers)
    for function in functions:
        constants = constants_of([Staged(traced.program.jaxpr, traced.arrays) for traced in function.traced(1)])
        exact.append(constants)
        results += probe_site_function(config, function, constants.numbers)
    exact += [constants_of([Staged(function.program.jaxpr, function.arrays)]) for function in maps]
    results += map(probe_weight_function, {function.program: function for function in maps}.values())
    _, router = lower_policy(config, _use_the_router)
    return Evidence(jax_version(), digest_of_program(router), digest_of(json.dumps(exact)), results)


def _use_the_router(config: Config, scores: Scores) -> Any:
    ids, weights = TopK()(config, scores)
    return ids, weigh(config, scores, ids, weights > 0)
