"""Version 1 of a study's `settings.json`, which knew every policy and edit by the text of its program.

A digest cannot be undone. So it is replaced by that of the function which is given now, if that function would have had
it. Under another JAX nothing has the same text. There an arm goes on unless something shows it to differ, and the
study's history lists it as unchecked. An arm that keeps its old digest matches nothing, and the study is refused.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from kimi_k3.config import Config
from kimi_k3.edits import users_functions
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy
from kimi_k3.offload.runner.selection import Selection
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.upgrades import digests
from kimi_k3.policies import Ablation

Settings = dict[str, Any]

VERIFY_ARMS = ("kernels", "approx", "int8", "approx+int8", "float64", "decoding")  # its defaults in both releases
ROUNDING_BY_MATRICES = re.compile(r"#[0-9a-f]{12}@")  # in the name of a user's rounding function
ROUNDING_UNKNOWN = "The release that began it knew a rounding function too little to tell whether this is the same one."
EDITS_UNKNOWN = "Its edits have changed, or an earlier release ran them wrongly: see the changelog."


class GivenArm(Protocol):
    @property
    def spec(self) -> RunSpec: ...

    @property
    def terms(self) -> str: ...


class Given(NamedTuple):
    """The functions of the run that is to go on in the folder."""

    config: Config
    arms: Mapping[str, GivenArm]  # by name
    selection: Selection | None = None  # of a capture


def upgrade(stored: Settings, settings: Settings | None = None, given: Given | None = None) -> Settings:
    """Without the `settings` and the functions of a new run, its digests stay as they are."""
    if stored.get("version", 1) != 1:
        return stored
    arms = stored.get("arms", [])
    history = {"earlier_jax": [], "unchecked": [], "first_arms": stored.get("first_arms", len(arms))}
    if default_arms := _default_arms(stored):
        history["default_arms"] = default_arms
    upgraded = {key: value for key, value in stored.items() if key not in ("generate", "first_arms")}
    upgraded |= {"version": 2, "evidence": {}, "history": history}
    if not (settings and given and arms):
        return upgraded
    recognition = _Recognition(given, has_same_jax=stored["jax"] == settings["jax"])
    described = {arm["name"]: arm for arm in settings["arms"]}
    upgraded["arms"] = [
        recognition.arm(arm, described[arm["name"]]) if arm["name"] in described else arm for arm in arms
    ]
    if "reductions" in stored and recognition.has_reductions(stored["reductions"]):
        upgraded["reductions"] = settings.get("reductions")
    history["unchecked"] = list(dict.fromkeys(recognition.unchecked))
    return upgraded


def _default_arms(stored: Settings) -> list[str]:
    """If `verify` began with its defaults, those stay its defaults."""
    if stored.get("study") != "verify":
        return []
    defaults = [name for name in VERIFY_ARMS if name != "float64" or stored["device"] == "cpu"]
    begun = [arm["name"] for arm in stored["arms"][1:] if not arm["replayed_routes"]]
    return defaults if begun == defaults else []


class _Recognition:
    def __init__(self, given: Given, has_same_jax: bool) -> None:
        self._given = given
        self._has_same_jax = has_same_jax
        self._policies: dict[Any, str | None] = {}  # each one's digest, as a release would store it under this JAX
        self._pairs: dict[str, str] = {}  # from a stored digest to such a one
        self.unchecked: list[str] = []

    def arm(self, stored: Settings, described: Settings) -> Settings:
        """`obstacle` says why an arm cannot match."""
        name, upgraded = stored["name"], dict(stored)
        arm = self._given.arms[name]
        if ROUNDING_BY_MATRICES.search(stored.get("quantized", "")):
            upgraded["obstacle"] = ROUNDING_UNKNOWN
        if self._has_policy(stored, arm):
            upgraded["policy_sha256"] = described["policy_sha256"]
        if "edits_sha256" in stored and self._has_edits(stored, arm):
            upgraded["edits_sha256"] = described["edits_sha256"]
        if upgraded.get("edits_sha256") != described.get("edits_sha256"):
            upgraded["obstacle"] = EDITS_UNKNOWN
        return upgraded

    def has_reductions(self, stored: str) -> bool:
        if (selection := self._given.selection) is None:
            return False
        digest = digests.of_reductions(selection)
        if digest == stored:
            return True
        has_some_in_both = bool(selection.functions) and stored != digests.NO_REDUCTIONS
        if self._has_same_jax or not has_some_in_both:
            return False
        return self._pair(stored, digest, unchecked="the reductions")

    def _has_policy(self, stored: Settings, arm: GivenArm) -> bool:
        config, policy = self._given.config, arm.spec.policy
        key = id(policy.function) if isinstance(policy, FrozenPolicy) else policy  # equal ones may have other names
        if key not in self._policies:
            self._policies[key] = digests.of_policy(config, policy)
        digest = self._policies[key]
        if digest == stored["policy_sha256"]:
            self._pairs.setdefault(stored["policy_sha256"], stored["policy_sha256"])
            return True
        is_users = isinstance(policy, FrozenPolicy) and not policy.terms
        if self._has_same_jax and (not is_users or digests.router_is_as_released(config)):
            return False
        is_told = not is_users and _tells_its_policy(stored, arm)
        return self._pair(stored["policy_sha256"], digest, None if is_told else f"the policy of {stored['name']!r}")

    def _has_edits(self, stored: Settings, arm: GivenArm) -> bool:
        edits = arm.spec.edits
        if not edits or arm.spec.weights or edits.reads:
            return False
        digest = digests.of_edits(edits)
        if digest == stored["edits_sha256"]:
            return True
        if self._has_same_jax:
            return False
        is_told = not users_functions(edits.placed) and stored["name"] == arm.terms
        return self._pair(stored["edits_sha256"], digest, None if is_told else f"the edits of {stored['name']!r}")

    def _pair(self, stored: str, digest: str | None, unchecked: str | None) -> bool:
        """Arms that had one function must still have one, and those that had two must still have two."""
        if stored in self._pairs:
            return self._pairs[stored] == digest
        if digest is None or digest in self._pairs.values():
            return False
        self._pairs[stored] = digest
        if unchecked:
            self.unchecked.append(unchecked)
        return True


def _tells_its_policy(stored: Settings, arm: GivenArm) -> bool:
    """Whether what was stored leaves no doubt of a built-in policy. A mask's file may have been edited."""
    policy = arm.spec.policy
    if not isinstance(policy, FrozenPolicy):
        return stored["as_released"] or stored["name"] in (arm.terms, f"k={policy.k}")
    assert isinstance(policy.function, Ablation)
    return stored["name"] == arm.terms and not (policy.function.masked or policy.function.kept)
