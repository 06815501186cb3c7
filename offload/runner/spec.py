"""`RunSpec`: every choice that changes a result. The same object goes from a flag or an arm down to the stages."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from kimi_k3.config import Config
from kimi_k3.edit_lists import Edits, by_kind
from kimi_k3.edits import CURE, require_suited, site_edits, users_functions
from kimi_k3.errors import K3Error
from kimi_k3.index_k import AS_RELEASED, IndexK, parse_terms
from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.offload.backends import are_alike
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.machine.backend import Backend
from kimi_k3.offload.machine.cpu_share import NO_SHARE, CPUShare
from kimi_k3.offload.runner.frozen_edits import NO_EDITS, FrozenEdits
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy
from kimi_k3.policies import Ablation, MaskModel
from kimi_k3.replay import Replay
from kimi_k3.roundings import Asked, Rounded, Simulated, settled
from kimi_k3.router import Policy, TopK
from kimi_k3.sites import Lengths, layer_ranges
from kimi_k3.stateful import PolicyState
from kimi_k3.symbolic.inputs import Inputs
from kimi_k3.traced import digest_of
from kimi_k3.weight_changes import WeightChanges
from kimi_k3.weight_edits import NO_WEIGHT_EDITS, WeightEdits
from kimi_k3.weight_names import TENSOR_CLASSES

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
    edits: str = ""  # the sites and the weights that are edited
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
class RunSpec:
    numerics: str  # one of NUMERICS, or "float64"
    rounded: Rounded
    backend: Backend
    policy: TopK | FrozenPolicy
    edits: FrozenEdits = NO_EDITS
    simulated: tuple[Simulated, ...] = ()
    by_layer: tuple[TopK | FrozenPolicy, ...] = ()  # see `layered`
    cpu: CPUShare = NO_SHARE
    index_k: IndexK = AS_RELEASED
    weights: WeightEdits = NO_WEIGHT_EDITS
    edits_vary: bool = field(default=False, compare=False)  # whether each prompt of its call has edits of its own

    @cached_property
    def changes(self) -> WeightChanges:
        return WeightChanges(self.rounded, self.simulated, self.weights)

    def policy_in(self, layer: int) -> TopK | FrozenPolicy:
        return self.by_layer[layer] if self.by_layer else self.policy

    def layered(self, config: Config) -> "RunSpec":
        """With the plainest policy in each layer, so that two specs that are alike there run the very same program.

        A layer's routes then have its own k. So a spec with an edit whose shape follows k stays as it is.
        """
        sites = *self.edits.sites, *self.edits.reads
        if isinstance(self.policy, TopK) or any(site.startswith("expert_") for site in sites):
            return replace(self, by_layer=())
        return replace(self, by_layer=self.policy.each_layer(config))

    @cached_property
    def has_users_policy(self) -> bool:
        return isinstance(self.policy, FrozenPolicy) and not self.policy.is_built_in

    @property
    def first_state(self) -> PolicyState | None:
        """Of its policy, if that has one."""
        return self.policy.first_state if isinstance(self.policy, FrozenPolicy) else None

    @property
    def masks(self) -> tuple[MaskModel, ...]:
        """The models that its policy's mask files were made for."""
        function = self.policy.function if isinstance(self.policy, FrozenPolicy) else None
        return function.made_for if isinstance(function, Ablation) else ()

    @cached_property
    def programs(self) -> set[Hashable]:
        """A key for each stage that its policies and edits have compiled."""
        policies = self.by_layer or [self.policy]
        of_policies = {policy.program for policy in policies if isinstance(policy, FrozenPolicy)}
        return self.edits.programs | self.weights.programs | of_policies

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the activations."""
        return np.dtype(np.float64) if self.numerics == "float64" else NUMERICS[self.numerics]

    @cached_property
    def cpu_in_decoding(self) -> CPUShare:
        """Plain JAX, simulated formats and edited weights stay on the GPU. So do shared experts that an edit reads."""
        if not self.backend.is_tuned or self.simulated or "experts" in self.weights.kinds:
            return NO_SHARE
        if "shared" in self.weights.kinds or "shared_out" in self.edits.reads:
            return replace(self.cpu, shared=False)
        return self.cpu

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
        return replace(
            self,
            numerics=self.numerics if numerics is None else require_choice("numerics", numerics, NUMERICS),
            rounded=self.rounded if backbone is None else BACKBONES[require_choice("backbone", backbone, BACKBONES)],
            policy=self.policy if top_k is None else TopK(TopK(top_k).count(config)),
            by_layer=(),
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
            if policy.is_built_in:  # which never changes
                return replace(self, policy=policy)
            policy = policy.function
        return replace(self, policy=FrozenPolicy.of(config, policy, name, terms, is_ours))

    def with_edits(
        self, config: Config, edits: Edits, chunk_rows: int, by_terms: Sequence[Asked] = (), owner: str = "This call"
    ) -> "RunSpec":
        """With these after its own. Call this for each run too, and last, since shapes follow the policy.

        The roundings that were asked for `by_terms` come before them.
        """
        earlier = len(self.weights.given)
        new, spec = by_kind(config, edits, earlier, HEAD_ROWS), self
        if roundings := [*by_terms, *new.roundings]:
            spec = replace(spec, simulated=self.simulated + settled(roundings, owner))
        if of_weights := (*self.weights.given, *new.of_weights):
            spec = replace(spec, weights=self.weights.renewed(config, of_weights))
        if of_sites := (*self.edits.given, *new.of_sites):
            placed = site_edits(config, of_sites, self.top_k, self.dtype, self.index_k)
            spec = replace(spec, edits=FrozenEdits.of(of_sites, placed, (chunk_rows, 1)))
        return spec

    def require_suited(self, moe_layers: int, lengths: Sequence[Lengths], inherited: int = 0) -> None:
        """Refuse an edit or a replay that does not fit these sequences. The first `inherited` edits need not."""
        require_suited(self.edits.given, lengths, inherited)
        if isinstance(self.policy, FrozenPolicy) and isinstance(self.policy.function, Replay):
            self.policy.function.require_suited(moe_layers, lengths)

    def require_per_token(self, config: Config, inputs: Inputs) -> None:
        """Refuse a user's policy or edit that mixes rows only at these sequences' lengths, positions or tokens."""
        if isinstance(self.policy, FrozenPolicy):
            self.policy.require_per_token(config, inputs)
        for function in users_functions(self.edits.placed):
            function.require_per_token_on(inputs, max(self.edits.by_rows), CURE)

    @property
    def edits_digest(self) -> str:
        """Of the edits of sites and of weights together."""
        if not self.weights:
            return self.edits.digest
        return digest_of(repr([self.edits.digest, self.weights.digest, [one.after for one in self.simulated]]))

    def variant(self, config: Config, platform: str) -> Variant:
        plain = self.policy == TopK(config.moe.top_k) and not (self.edits or self.weights or self.index_k)
        released = plain and self.numerics != "approx" and not (self.rounded or self.simulated)
        name, digest = (
            (self.policy.name, self.policy.stored_digest) if isinstance(self.policy, FrozenPolicy) else ("", "")
        )
        sites = ", ".join(
            [*dict.fromkeys(edit.site for edit in self.edits.given), *[str(self.weights)] * bool(self.weights)]
        )
        both = digest_of(digest + self.edits_digest) if name or sites else ""
        form = self.numerics, self.backbone, self.top_k, self.backend.name, platform, released
        quantized = (f"{own.kind}:{own.format}@{layer_ranges(sorted(own.layers), '+')}" for own in self.simulated)
        return Variant(*form, name, sites, both, ", ".join(quantized), str(self.cpu_in_decoding), str(self.index_k))


def released_spec(config: Config, backend: Backend) -> RunSpec:
    return RunSpec("exact", BACKBONES["original"], backend, TopK(config.moe.top_k))


def require_choice(name: str, value: str, choices: Any) -> str:
    if value not in list(choices):
        raise K3Error(f"{name} must be {' or '.join(choices)}, not {value!r}.")
    return value
