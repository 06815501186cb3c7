"""An arm is one way to run the model. A sweep carries all of its arms through each layer together."""

import re
from dataclasses import dataclass
from typing import Any

from kimi_k3.config import Config
from kimi_k3.fingerprint import fingerprint
from kimi_k3.offload.runner.policy_checks import lower_policy
from kimi_k3.offload.runner.spec import FrozenPolicy, RunSpec
from kimi_k3.traced import calls_back, digest_of


@dataclass(frozen=True)
class Arm:
    name: str
    spec: RunSpec
    replays: bool = False  # takes the baseline's experts, and weighs them by its own scores
    decoding: bool = False  # is cut into chunks of one row, as generated tokens are
    terms: str = ""  # as they were written

    def describe(self, config: Config) -> dict[str, Any]:
        """Its variant, with a digest of the policy's program so that an edited policy is not taken for the same."""
        variant = self.spec.variant(config, "")
        policy = self.spec.policy.function if isinstance(self.spec.policy, FrozenPolicy) else self.spec.policy
        _, program = lower_policy(config, policy)
        return {
            "name": self.name,
            **{key: getattr(variant, key) for key in ("top_k", "numerics", "backbone", "kernels")},
            "replayed_routes": self.replays,
            "decoding": self.decoding,
            "as_released": variant.as_released,
            "policy_sha256": fingerprint(policy) if calls_back(program) else digest_of(program),
            **({"edits": variant.edits, "edits_sha256": self.spec.edits.stored_digest} if variant.edits else {}),
            **({"quantized": variant.quantized} if variant.quantized else {}),
            **({"on_cpu": variant.on_cpu} if variant.on_cpu and self.decoding else {}),
        }


def why_changed(stored: dict[str, Any], given: list[dict[str, Any]]) -> str:
    """For an arm that a study has and that is given again under its name: how it may differ, as a sentence."""
    arm = next((arm for arm in given if arm["name"] == stored["name"]), stored)
    if re.search(r"#[0-9a-f]{12}@", stored.get("quantized", "")):
        return "The release that began it knew a rounding function too little to tell whether this is the same one. "
    if arm.get("quantized") != stored.get("quantized"):
        return "Its rounding has other layers, or a function whose code or data has changed. "
    if arm.get("edits_sha256") != stored.get("edits_sha256"):
        return "Its edits have changed, or an earlier release ran them wrongly: see the changelog. "
    return ""
