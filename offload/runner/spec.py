"""`RunSpec`: every choice that changes a result. The same object goes from a flag or an arm down to the stages."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import ml_dtypes
import numpy as np
from absl import logging

from kimi_k3.compat import run_jaxpr
from kimi_k3.config import Config
from kimi_k3.edits import CURE, ByLayer, Edit, Edits, SiteEdit, listed, site_edits, trace_site_edits, users_functions
from kimi_k3.errors import K3Error
from kimi_k3.index_k import AS_RELEASED, IndexK, parse_terms
from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.offload.backends import are_alike
from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.paging.forms import TENSOR_CLASSES, Rounded, Simulated
from kimi_k3.offload.runner.policy_checks import (
    checked_for_decoding,
    layers_of_top_k,
    lower_policy,
    require_per_token_on,
)
from kimi_k3.policies import Ablation, MaskModel
from kimi_k3.router import Policy, Scores, TopK
from kimi_k3.sites import layer_ranges
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.symbolic.staged import Staged, stage
from kimi_k3.traced import calls_back, digest_of, digest_of_all, digest_of_program, distinct, held, programs_in

ARITHMETIC = 5  # raised by each release that changes the bits of some result
NUMERICS: dict[str, np.dtype[Any]] = {"exact": np.dtype(np.float32), "approx": np.dtype(ml_dtypes.bfloat16)}
BACKBONES: dict[str, Rounded] = {
    "original": frozenset(),
    **{name: frozenset((kind, name) for kind in TENSOR_CLASSES) for name in ROUNDINGS},
}


@dataclass(frozen=True)
class Variant:
    """How a result was computed, as users are shown it and as files store it."""

    numerics: str
    backbone: str
    top_k: int
    kernels: str
    device: str
    as_released: bool  # exact numerics, the original backbone, the config's routing and keys, and no edit
    policy: str = ""  # its terms or its function's name, unless it is top-k
    edits: str = ""  # the sites that are edited
    digest: str = ""  # of what those two do
    quantized: str = ""  # the classes of tensors whose quantisation is simulated, with their formats
    on_cpu: str = ""  # what the CPU multiplies of each decoded token, beside a GPU
    index_k: str = ""  # the positions that sparse attention keeps, in the layers where that is not the config's number

    def __str__(self) -> str:
        name = f"{self.numerics}, {self.backbone} backbone, top-{self.top_k}, {self.kernels} kernels on {self.device}"
        name += f", policy {self.policy}" * bool(self.policy) + f", edits of {self.edits}" * bool(self.edits)
        name += f", index_k {self.index_k}" * bool(self.index_k)
        name += f", {self.quantized} simulated" * bool(self.quantized)
        name += f", decoding with the CPU for {self.on_cpu}" * bool(self.on_cpu)
        return name if self.as_released else f"{name} (differs from the released model)"

    def continues(self, earlier: "Variant") -> bool:
        """Whether it may go on from what another saved. The CPU's instruction sets may stand for each other."""
        kernels = self.kernels if are_alike(self.kernels, earlier.kernels) else earlier.kernels
        return self == replace(earlier, kernels=kernels, policy=self.policy, edits=self.edits)


@dataclass(frozen=True)
class FrozenPolicy:
    """A policy that is compared by the program that it traces to, so by the values that it reads now.

    JAX finds a compiled function again by its identity, and would not notice that those values have changed.
    """

    k: int
    digest: str
    function: Policy = field(compare=False)
    name: str = field(compare=False)
    decoding: Staged | None = field(default=None, compare=False, repr=False)  # its program for one token
    terms: str = field(default="", compare=False, repr=False)  # of a built-in policy
    calls_back: bool = field(default=False, compare=False, repr=False)

    @property
    def stored_digest(self) -> str:
        """Unlike `digest`, which names compiled code, it is the same for all ways to write a built-in policy."""
        return digest_of(self.terms) if self.terms else self.digest

    def each_layer(self, config: Config) -> tuple["TopK | FrozenPolicy", ...]:
        """The plainest policy that does in each layer what this one does. Empty if that is always this one."""
        if type(self.function) is Ablation:
            each = self.function.each_layer(config)
            return tuple(p if isinstance(p, TopK) else FrozenPolicy(p.k or 0, digest_of(repr(p)), p, "") for p in each)
        plain = layers_of_top_k(config, self.decoding, self.k) if self.decoding and not self.calls_back else []
        return tuple(TopK(self.k) if layer in plain else self for layer in range(config.layers)) if plain else ()

    def __call__(self, config: Config, scores: Scores) -> Any:
        """Decoding is compiled late in a call, when a callback may have changed what the function reads."""
        if self.decoding is None:  # one of ours
            return self.function(config, scores)
        arguments = scores.affinity, scores.selection, scores.layer, scores.positions, scores.tokens
        if len(scores.affinity) == 1 and scores.affinity.dtype == np.float32:
            return tuple(run_jaxpr(*self.decoding, *arguments))
        # Traced apart, or the compiled stage would keep JAX from seeing a change in the user's arrays; see `stage`.
        arrays, structure = jax.tree.flatten(scores)
        staged = stage(lambda *given: self.function(config, jax.tree.unflatten(structure, given)), *arrays)
        return tuple(run_jaxpr(*staged, *arrays))


@dataclass(frozen=True)
class FrozenEdits:
    """Likewise for edits, which are traced for a prompt's chunk and for a decoded token."""

    digest: str = ""
    given: tuple[Edit, ...] = field(default=(), compare=False)
    by_rows: Mapping[int, ByLayer] = field(default_factory=dict, compare=False, repr=False)
    nbytes: int = field(default=0, compare=False)  # of their arrays
    placed: tuple[SiteEdit, ...] = field(default=(), compare=False, repr=False)
    terms: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # of each of those, as they were then

    @classmethod
    def of(cls, given: tuple[Edit, ...], placed: list[SiteEdit], row_counts: tuple[int, ...]) -> "FrozenEdits":
        """In its digest a ready edit counts by its terms, and a user's by its programs and their arrays."""
        by_rows = trace_site_edits(placed, row_counts, per_token=True)
        nbytes = sum(array.nbytes for array in distinct(by_rows).values())
        terms = tuple(edit.terms() for edit in placed)
        described = []
        for edit, ready in zip(placed, terms, strict=True):
            contents = ready or digest_of_all([edit.function.traced(rows) for rows in row_counts])
            described.append([edit.name, edit.layers, contents])
        return cls(digest_of(json.dumps(described)), given, by_rows, nbytes, tuple(placed), terms)

    def __bool__(self) -> bool:
        return bool(self.given)

    @property
    def sites(self) -> list[str]:
        """A site is listed once for each layer in which it is edited."""
        return [site for own in self.by_rows.get(1, {}).values() for site in own]

    @cached_property
    def calls_back(self) -> bool:
        return any(program.calls_back for program in programs_in(dict(self.by_rows)))

    @cached_property
    def programs(self) -> set[Hashable]:
        """A key for each stage that they have compiled."""
        by_site = (by_site for by_layer in self.by_rows.values() for by_site in by_layer.values())
        return {(site, *(one.program for one in traced)) for edits in by_site for site, traced in edits.items()}


@dataclass(frozen=True)
class RunSpec:
    numerics: str  # one of NUMERICS, or "float64"
    rounded: Rounded
    backend: Backend
    policy: TopK | FrozenPolicy
    edits: FrozenEdits = FrozenEdits()
    simulated: tuple[Simulated, ...] = ()
    by_layer: tuple[TopK | FrozenPolicy, ...] = ()  # see `layered`
    cpu: CPUShare = NO_SHARE
    index_k: IndexK = AS_RELEASED

    def policy_in(self, layer: int) -> TopK | FrozenPolicy:
        return self.by_layer[layer] if self.by_layer else self.policy

    def layered(self, config: Config) -> "RunSpec":
        """With the plainest policy in each layer, so that two specs that are alike there run the very same program.

        A layer's routes then have its own k. So a spec with an edit whose shape follows k stays as it is.
        """
        if isinstance(self.policy, TopK) or any(site.startswith("expert_") for site in self.edits.sites):
            return replace(self, by_layer=())
        return replace(self, by_layer=self.policy.each_layer(config))

    @cached_property
    def has_users_policy(self) -> bool:
        return isinstance(self.policy, FrozenPolicy) and type(self.policy.function) is not Ablation

    @property
    def masks(self) -> tuple[MaskModel, ...]:
        """The models that its policy's mask files were made for."""
        function = self.policy.function if isinstance(self.policy, FrozenPolicy) else None
        return function.made_for if isinstance(function, Ablation) else ()

    @cached_property
    def programs(self) -> set[Hashable]:
        """A key for each stage that its policies and edits have compiled."""
        policies = self.by_layer or [self.policy]
        return self.edits.programs | {policy.digest for policy in policies if isinstance(policy, FrozenPolicy)}

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the activations."""
        return np.dtype(np.float64) if self.numerics == "float64" else NUMERICS[self.numerics]

    @property
    def cpu_in_decoding(self) -> CPUShare:
        """Plain JAX and simulated formats stay on the GPU."""
        return self.cpu if self.backend.is_tuned and not self.simulated else NO_SHARE

    @property
    def formats(self) -> list[str]:
        return sorted({name for _, name in self.rounded})

    @property
    def backbone(self) -> str:
        """One of BACKBONES, or each format with its classes, as in `int8:kda+mla`."""
        names = {rounded: name for name, rounded in BACKBONES.items()}
        classes = {name: sorted(kind for kind, own in self.rounded if own == name) for name in self.formats}
        return names.get(self.rounded, ",".join(f"{name}:{'+'.join(kinds)}" for name, kinds in classes.items()))

    @property
    def top_k(self) -> int:
        assert self.policy.k
        return self.policy.k

    def changed(
        self, config: Config, numerics: str | None = None, backbone: str | None = None, top_k: int | None = None
    ) -> "RunSpec":
        """With those of a user's choices that are given, once they are checked."""
        return RunSpec(
            self.numerics if numerics is None else require_choice("numerics", numerics, NUMERICS),
            self.rounded if backbone is None else BACKBONES[require_choice("backbone", backbone, BACKBONES)],
            self.backend,
            self.policy if top_k is None else TopK(TopK(top_k).count(config)),
            self.edits,
            self.simulated,
            cpu=self.cpu,
            index_k=self.index_k,
        )

    def with_routing(
        self, config: Config, top_k: int | None, policy: Policy | str | None, files: bool = True
    ) -> "RunSpec":
        """A call's own routing, or this spec's as it is now. Terms without a k take `top_k`, or this spec's k.

        The terms may also set `index_k`. By itself that leaves the routing as it is.
        """
        if not isinstance(policy, str):
            return self._with_routing(config, top_k, policy, "")
        chosen, index_k = parse_terms(config, policy, files, self.index_k)
        return replace(self, index_k=index_k)._with_routing(config, top_k, chosen, policy)

    def _with_routing(self, config: Config, top_k: int | None, chosen: Policy | None, terms: str) -> "RunSpec":
        if chosen is None:
            return self.with_policy(config, self.policy) if top_k is None else self.changed(config, top_k=top_k)
        if isinstance(chosen, TopK | Ablation) and chosen.k is None:
            chosen = replace(chosen, k=self.top_k if top_k is None else top_k)
        elif top_k is not None:
            raise K3Error("The number of experts is given twice: by the policy, and beside it. Leave one out.")
        return self.with_policy(config, chosen, terms=terms)

    def with_policy(
        self, config: Config, policy: Policy, name: str = "The policy", terms: str = "", is_ours: bool = False
    ) -> "RunSpec":
        """Call this for each run, since what a policy reads may have changed since the last.

        One that `is_ours` is known to treat each token by itself.
        """
        if type(policy) is TopK:
            return self.changed(config, top_k=policy.count(config))
        if isinstance(policy, FrozenPolicy):
            if type(policy.function) is Ablation:  # which never changes
                return replace(self, policy=policy)
            policy = policy.function
        k, program = lower_policy(config, policy, name)
        for first, last in policy.idle_ranges(config) if type(policy) is Ablation else ():
            layers = f"layer {first}" if first == last else f"layers {first}-{last}"
            logging.warning("%s has a term that touches no layer: there are no routed experts in %s.", name, layers)
        shown = terms or getattr(policy, "__name__", type(policy).__name__)
        if type(policy) is Ablation:
            frozen = FrozenPolicy(k, digest_of(repr(policy)), policy, shown, terms=policy.terms(config))
            return replace(self, policy=frozen)
        digest = digest_of_program(program)
        decoding = None if is_ours else held(checked_for_decoding(config, policy, digest, name))
        return replace(self, policy=FrozenPolicy(k, digest, policy, shown, decoding, calls_back=calls_back(program)))

    def with_edits(self, config: Config, edits: Edits, chunk_rows: int) -> "RunSpec":
        """With these after its own. Call this for each run too, and last, since shapes follow the policy."""
        if not (given := (*self.edits.given, *listed(edits))):
            return self
        placed = site_edits(config, given, self.top_k, self.dtype, self.index_k)
        return replace(self, edits=FrozenEdits.of(given, placed, (chunk_rows, 1)))

    def require_per_token(self, config: Config, inputs: Inputs) -> None:
        """Refuse a user's policy or edit that mixes rows only at these sequences' lengths, positions or tokens."""
        if isinstance(self.policy, FrozenPolicy) and self.policy.decoding:
            require_per_token_on(config, self.policy.function, inputs)
        for function in users_functions(self.edits.placed):
            function.require_per_token_on(inputs, max(self.edits.by_rows), CURE)

    def variant(self, config: Config, platform: str) -> Variant:
        plain = self.policy == TopK(config.moe.top_k) and not (self.edits or self.index_k)
        released = plain and self.numerics != "approx" and not (self.rounded or self.simulated)
        name, digest = (
            (self.policy.name, self.policy.stored_digest) if isinstance(self.policy, FrozenPolicy) else ("", "")
        )
        sites = ", ".join(dict.fromkeys(edit.site for edit in self.edits.given))
        both = digest_of(digest + self.edits.digest) if name or sites else ""
        form = self.numerics, self.backbone, self.top_k, self.backend.name, platform, released
        quantized = (f"{own.kind}:{own.format}@{layer_ranges(sorted(own.layers), '+')}" for own in self.simulated)
        return Variant(*form, name, sites, both, ", ".join(quantized), str(self.cpu_in_decoding), str(self.index_k))


def released_spec(config: Config, backend: Backend) -> RunSpec:
    return RunSpec("exact", BACKBONES["original"], backend, TopK(config.moe.top_k))


def require_choice(name: str, value: str, choices: Any) -> str:
    if value not in list(choices):
        raise K3Error(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    return value
