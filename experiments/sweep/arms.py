"""An arm is one way to run the model. A sweep carries all of its arms through each layer together."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kimi_k3.config import Config
from kimi_k3.offload.identity.functions import Identity, edits_identity, policy_identity
from kimi_k3.offload.runner.spec import RunSpec


@dataclass(frozen=True)
class Arm:
    name: str
    spec: RunSpec
    replays: bool = False  # takes the baseline's experts, and weighs them by its own scores
    decoding: bool = False  # is cut into chunks of one row, as generated tokens are
    terms: str = ""  # as they were written

    @cached_property
    def for_decoding(self) -> RunSpec:
        """With one policy for all layers, as a call of the model has it."""
        return replace(self.spec, by_layer=())

    def identities(self, config: Config) -> dict[str, Identity]:
        """Of its policy and its edits, by their keys in `describe`."""
        identities = {"policy_sha256": policy_identity(config, self.spec.policy)}
        if self.spec.edits or self.spec.weights:
            identities["edits_sha256"] = edits_identity(config, self.spec)
        return identities

    def describe(self, config: Config) -> dict[str, Any]:
        """Its variant, with digests so that a changed policy or edit is not taken for the same."""
        variant = self.spec.variant(config, "")
        return {
            "name": self.name,
            **{key: getattr(variant, key) for key in ("top_k", "numerics", "backbone", "kernels")},
            "replayed_routes": self.replays,
            "decoding": self.decoding,
            "as_released": variant.as_released,
            **{key: identity.digest for key, identity in self.identities(config).items()},
            **({"edits": variant.edits} if variant.edits else {}),
            **({"quantized": variant.quantized} if variant.quantized else {}),
            **({"index_k": variant.index_k} if variant.index_k else {}),
            **({"on_cpu": variant.on_cpu} if variant.on_cpu and self.decoding else {}),
        }
