"""An arm is one way to run the model. A sweep carries all of its arms through each layer together."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kimi_k3.arguments import user_path
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.offload.runner.spec import RunSpec, lower_policy
from kimi_k3.policies import Ablation
from kimi_k3.router import Policy, TopK

MASK_FORMAT, MASK_VERSION = "kimi-k3-mask", 1
GRAMMAR = "k=8, k@0-45=4, share=0.7, renormalize=off, mask=FILE, mask=3:17+5:2, random or random=SEED"


@dataclass(frozen=True)
class Arm:
    name: str
    spec: RunSpec
    replays: bool = False  # takes the baseline's experts, and weighs them by its own scores
    decoding: bool = False  # is cut into chunks of one row, as generated tokens are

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
        }


def parse_policy(text: str) -> Policy:
    """A policy from comma-separated terms, such as `k=8,renormalize=off`."""
    policy, seen = Ablation(), set[str]()
    for term in text.split(","):
        key, _, value = (part.strip() for part in term.partition("="))
        if key.lower() in seen - {"mask"}:
            raise K3Error(f"The arm {text!r:.60} sets {key} twice. Give an --arm for each.")
        seen.add(key.lower())
        try:
            policy = _with_term(policy, key.lower(), value)
        except ValueError as error:
            raise K3Error(f"{term.strip()!r:.60} is not a term of an arm. Write {GRAMMAR}.") from error
    return TopK(policy.k) if policy == Ablation(policy.k) else policy


def _with_term(policy: Ablation, key: str, value: str) -> Ablation:
    if layers := re.fullmatch(r"k@(\d+)(?:-(\d+))?", key):
        first, last = int(layers[1]), int(layers[2] or layers[1])
        return replace(policy, k_by_layers=(*policy.k_by_layers, (first, last, int(value))))
    match key:
        case "k":
            return replace(policy, k=int(value))
        case "share":
            return replace(policy, share=float(value))
        case "renormalize" if value.lower() in ("on", "off"):
            return replace(policy, renormalize=value.lower() == "on")
        case "random" if 0 <= int(value or 0) < 2**31:
            return replace(policy, random_seed=int(value or 0))
        case "mask" if re.fullmatch(r"\d+:\d+(\+\d+:\d+)*", value):
            pairs = [(int(layer), int(expert)) for layer, expert in re.findall(r"(\d+):(\d+)", value)]
            return replace(policy, masked=(*policy.masked, *pairs))
        case "mask" if value:
            return replace(policy, masked=(*policy.masked, *_read_mask(user_path(value))))
    raise ValueError(key)


def _read_mask(path: Path) -> list[tuple[int, int]]:
    try:
        mask = json.loads(path.read_bytes())
        if (mask["format"], mask["version"]) != (MASK_FORMAT, MASK_VERSION):
            raise K3Error(f"{path} is not version {MASK_VERSION} of {MASK_FORMAT}. Upgrade kimi-k3-jax.")
        return [(int(layer), int(str(expert))) for layer, experts in mask["masked"].items() for expert in list(experts)]
    except OSError as error:
        raise K3Error(f"The mask {path} could not be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise K3Error(
            f"{path} is not a mask as `kimi-k3 routing` writes it ({type(error).__name__}: {error!s:.60})."
        ) from error
