"""The grammar of arms: from terms such as `k=4,numerics=approx,quantize=experts:int3g32@10-20` to a `RunSpec`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from absl import logging

from kimi_k3 import terms as routing
from kimi_k3.config import Config
from kimi_k3.edit_lists import AnyEdit
from kimi_k3.edits import Edit
from kimi_k3.errors import K3Error
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.index_k import sparse_layers
from kimi_k3.kernels import simulated
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.api.settings import KERNELS
from kimi_k3.offload.backends import PLAIN_JAX, choose_backend
from kimi_k3.offload.checkpoint.adapters import read_adapter
from kimi_k3.offload.checkpoint.identity import require_made_for
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.runner.spec import BACKBONES, RunSpec, require_choice
from kimi_k3.roundings import Asked, Simulated, of_classes
from kimi_k3.router import Policy
from kimi_k3.site_table import parse_site
from kimi_k3.sites import UNLAYERED
from kimi_k3.terms import ADAPTER, INDEX_K, Term, policy_of, split_terms
from kimi_k3.weight_edits import LowRank

GRAMMAR = (
    f"{routing.GRAMMAR}; numerics=approx, backbone=int8, kernels=jax, quantize=CLASS:FORMAT, zero=SITE or adapter=DIR"
)
FORMATS = "int2 to int8, those with a group as in int3g32, mxfp4 or fp8"
WHOLE, BY_LAYER = ("numerics", "backbone", "kernels"), ("quantize", "zero")
NOT_ROUTING = (*WHOLE, *BY_LAYER, INDEX_K, ADAPTER)
MAX_ARMS = 1024


Part = str | Policy | AnyEdit
Arms = Sequence[str] | Mapping[str, Part | Sequence[Part]]
Named = dict[str, list[Part]]


def name_arms(top_k: Iterable[int], arms: Arms, first: Named) -> Named:
    """Each arm's parts by its name, after the `first`."""
    if not all(type(k) is int for k in top_k):
        raise K3Error(f"top_k must be an integer or a list of them, not {top_k!r:.60}.")
    named, arms = dict(first), [arms] if isinstance(arms, str) else arms
    given: list[Any] = [(f"k={k}", f"k={k}") for k in sorted(top_k, reverse=True)]
    for name, arm in [*given, *(arms.items() if isinstance(arms, Mapping) else ((text, text) for text in arms))]:
        parts = list(arm) if isinstance(arm, list | tuple) else [arm]
        if not isinstance(name, str) or not all(isinstance(p, str | AnyEdit) or callable(p) for p in parts):
            raise K3Error("Give policies by name, as in arms={'mine': my_policy, 'both': ['k=4', edit]}.")
        if named.setdefault(name, parts) != parts:
            raise K3Error(f"Two different arms are named {name!r}.")
    if len(named) > MAX_ARMS:
        raise K3Error(f"There are {len(named):,} arms; the limit is {MAX_ARMS:,}.")
    return named


def baseline_named(config: Config, policy: Policy | str | None) -> Named:
    given = f"k={config.moe.top_k}" if policy is None else policy
    return {given if isinstance(given, str) else "baseline": [given]}


def make_arms(named: Named, released: RunSpec, runtime: Runtime) -> list[Arm]:
    """The first is the baseline. Each layer runs the plainest policy that it can, so that the arms share the most."""
    config, arms = runtime.config, list[Arm]()
    for name, parts in named.items():
        arms.append(make_arm(name, parts, arms[0].spec if arms else released, runtime))
    return [replace(arm, spec=arm.spec.layered(config)) for arm in arms]


def make_arm(name: str, parts: Sequence[Part], base: RunSpec, runtime: Runtime) -> Arm:
    """What its parts do not set is the baseline's. Any term of routing takes the place of the baseline's policy."""
    config, settings = runtime.config, runtime.settings
    text = ",".join(part for part in parts if isinstance(part, str))
    terms, spec = split_terms(text) if text or "" in parts else [], base
    edits = [part for part in parts if isinstance(part, AnyEdit)]
    roundings: list[Asked] = []
    for term in terms:
        if term.key in WHOLE and not (term.key == "backbone" and term.layers):
            spec = _with_whole(spec, term, config, settings)
        elif term.key in WHOLE + BY_LAYER:
            rounded, zeroed = _by_layer(term, config)
            roundings += [Asked(rounding, bool(term.layers), is_term=True) for rounding in rounded]
            edits += zeroed
        elif term.key == ADAPTER:
            edits += _adapter(term, runtime)
        if term.key in (*WHOLE, *BY_LAYER, *routing.MASKS) and not touches(term, config):
            logging.warning("In the arm %s, %s touches no layer.", name, term.text)
    policies: list[Any] = [part for part in parts if callable(part)]
    if routed := [term for term in terms if term.key not in NOT_ROUTING]:
        policies.append(policy_of(routed, grammar=GRAMMAR))
    if policies[1:]:
        raise K3Error(f"The arm {name!r} has two policies. Give one function, or terms.")
    if runtime.spec.rounded and spec.rounded != runtime.spec.rounded:
        raise K3Error(f"The arm {name!r} has another backbone than the model. Load it with the original one.")
    if routed and policies[0].k is None:
        policies[0] = replace(policies[0], k=runtime.spec.top_k)
    if policies:
        spec = spec.with_policy(config, policies[0], f"The policy of {name!r}", ",".join(t.text for t in routed))
        require_made_for(runtime.checkpoint, spec.masks)
    spec = replace(spec, index_k=spec.index_k.with_terms(config, terms))
    return Arm(name, spec.with_edits(config, edits, settings.chunk_rows, roundings, f"The arm {name!r}"), terms=text)


def touches(term: Term, config: Config) -> bool:
    """Whether some layer has what the term would change."""
    if term.key in WHOLE and not term.layers:
        return True
    if term.key in WHOLE + BY_LAYER:
        return any(_by_layer(term, config))
    if term.key == INDEX_K:
        return bool(sparse_layers(config, term))
    if term.key in routing.MASKS:
        return policy_of([term], grammar=GRAMMAR) != policy_of([])
    return any(map(term.covers, config.moe_layers))


def _with_whole(spec: RunSpec, term: Term, config: Config, settings: Settings) -> RunSpec:
    if term.layers:
        raise K3Error(f"{term.key} is for the whole model. In {term.text!r:.60}, leave out the layers.")
    if term.key != "kernels":
        choice: dict[str, Any] = {term.key: term.value.lower()}
        return spec.changed(config, **choice)
    is_plain = require_choice("kernels", term.value.lower(), KERNELS) == "jax"
    tuned = settings.backend if settings.backend.is_tuned else choose_backend(settings.platform)
    return replace(spec, backend=PLAIN_JAX if is_plain else tuned)


def _by_layer(term: Term, config: Config) -> tuple[tuple[Simulated, ...], list[Edit]]:
    term.require_within(config.layers)
    if term.key == "zero":
        if "@" in term.value:
            raise K3Error(f"{term.text!r:.60} gives its layers twice. Write zero=SITE@FIRST-LAST.")
        site, layers = parse_site(config, term.value)
        if term.layers and (site in UNLAYERED or not any(map(term.covers, layers))):
            return (), []
        return (), [Edit.zero(site + (f"@{term.layers[0]}-{term.layers[1]}" if term.layers else ""))]
    if term.key == "quantize":
        kinds, _, name = (part.strip() for part in term.value.lower().partition(":"))
    elif term.key == "backbone":
        kinds, name = "backbone", require_choice("backbone@LAYERS", term.value.lower(), list(BACKBONES)[1:])
    else:
        raise K3Error(f"{term.key} is for the whole model, and has no meaning by layer.")
    if not simulated.format_named(name):
        raise K3Error(f"{term.text!r:.60} needs CLASS:FORMAT, with a format of {FORMATS}.")
    return tuple(rounding for rounding in of_classes(config, kinds, term.covers, name) if rounding.layers), []


def _adapter(term: Term, runtime: Runtime) -> list[LowRank]:
    if term.layers or not term.value:
        raise K3Error(f"{term.text!r:.60} must be adapter=DIR, without layers.")
    if runtime.adapter:
        raise K3Error(
            f"Every arm has the model's adapter, so {term.text!r:.60} would come on top of it. Leave out --adapter, "
            "and give each arm its own: one term for each adapter that it is to have."
        )
    with jax.default_device(runtime.settings.device):
        return read_adapter(term.value, runtime.checkpoint)
