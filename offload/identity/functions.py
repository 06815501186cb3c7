"""What stored work knows a spec's policy and edits by, and a capture's reductions.

What is built in is known by its terms. A user's function is known by its program without its names, and has `Evidence`.
One that calls back into Python is known by its code, since its program does not show what happens there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from kimi_k3.config import Config
from kimi_k3.fingerprint import fingerprint
from kimi_k3.offload.identity.evidence import Evidence, gather
from kimi_k3.offload.runner.frozen_edits import FrozenEdits
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy
from kimi_k3.offload.runner.selection import Selection
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.router import TopK
from kimi_k3.traced import SiteFunction, digest_of, digest_of_all, programs_in


class Identity(NamedTuple):
    digest: str
    evidence: Callable[[], Evidence] | None = None  # a call, since it compiles


def policy_identity(config: Config, policy: TopK | FrozenPolicy) -> Identity:
    if isinstance(policy, TopK):
        return Identity(digest_of_top_k(policy.count(config)))
    if policy.terms:
        return Identity(policy.stored_digest)
    if policy.calls_back:
        return Identity(fingerprint(policy.function))
    return Identity(policy.stored_digest, partial(gather, config, policy.decoding, [], None))


def digest_of_top_k(k: int) -> str:
    return digest_of(f"k={k}")


def edits_identity(config: Config, spec: RunSpec) -> Identity:
    """Of its edits of sites and of weights."""
    if _edits_call_back(spec):
        return Identity(fingerprint((*spec.edits.given, *spec.weights.given)))
    functions, maps = _users_functions(spec.edits), spec.weights.functions
    if not (functions or maps):
        return Identity(spec.edits_digest)
    return Identity(spec.edits_digest, partial(gather, config, None, functions, _terms(spec), maps))


def reductions_identity(config: Config, selection: Selection) -> Identity:
    if _any_calls_back(selection.reductions):
        return Identity(fingerprint([(wanted.key, wanted.capture.reduce) for wanted in selection.wanted]))
    digest = digest_of_all(selection.reductions)
    if not selection.functions:
        return Identity(digest)
    keys = sorted({key for key, _ in selection.reductions})
    return Identity(digest, partial(gather, config, None, selection.functions, keys))


def spec_evidence(config: Config, spec: RunSpec) -> Evidence | None:
    """For the digest in a `Variant`, which is of the policy and the edits together.

    None if they are all built in, or if one calls back: then no other digest can stand for the same.
    """
    policy = spec.policy if isinstance(spec.policy, FrozenPolicy) else None
    program = policy.decoding if policy else None
    functions = _users_functions(spec.edits)
    if _edits_call_back(spec) or (policy and policy.calls_back) or not (program or functions or spec.weights.functions):
        return None
    return gather(config, program, functions, [policy and policy.terms, _terms(spec)], spec.weights.functions)


def _edits_call_back(spec: RunSpec) -> bool:
    return _any_calls_back([dict(spec.edits.by_rows), spec.weights.functions])


def _any_calls_back(traced: Any) -> bool:
    return any(program.calls_back for program in programs_in(traced))


def _users_functions(edits: FrozenEdits) -> list[SiteFunction]:
    return [edit.function for edit, terms in zip(edits.placed, edits.terms, strict=True) if terms is None]


def _terms(spec: RunSpec) -> list[Any]:
    """All that is known of the edits without their programs."""
    edits = spec.edits
    of_sites = [
        [edit.name, edit.layers, terms, *edit.function.reads]
        for edit, terms in zip(edits.placed, edits.terms, strict=True)
    ]
    return of_sites + ([spec.weights.terms, [rounding.after for rounding in spec.simulated]] if spec.weights else [])
