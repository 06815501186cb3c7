"""An arm is one way to run the model. A sweep carries all of its arms through each layer together."""

import hashlib
from dataclasses import dataclass
from typing import Any

from kimi_k3.config import Config
from kimi_k3.offload.runner.spec import RunSpec, lower_policy


@dataclass(frozen=True)
class Arm:
    name: str
    spec: RunSpec
    replays: bool = False  # takes the baseline's experts, and weighs them by its own scores
    decoding: bool = False  # is cut into chunks of one row, as generated tokens are
    terms: str = ""  # as they were written

    def describe(self, config: Config) -> dict[str, Any]:
        """Its variant, with a digest of the policy's program so that an edited policy is not taken for the same."""
        variant, (_, program) = self.spec.variant(config, ""), lower_policy(config, self.spec.policy)
        return {
            "name": self.name,
            **{key: getattr(variant, key) for key in ("top_k", "numerics", "backbone", "kernels")},
            "replayed_routes": self.replays,
            "decoding": self.decoding,
            "as_released": variant.as_released,
            "policy_sha256": hashlib.sha256(program.encode()).hexdigest(),
            **({"edits": variant.edits, "edits_sha256": self.spec.edits.digest} if variant.edits else {}),
            **({"quantized": variant.quantized} if variant.quantized else {}),
            **({"on_cpu": variant.on_cpu} if variant.on_cpu and self.decoding else {}),
        }
