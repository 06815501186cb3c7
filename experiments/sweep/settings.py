"""A study's `settings.json`: what a run must share with the one whose folder it goes on in."""

from pathlib import Path
from typing import Any

from kimi_k3.errors import K3Error
from kimi_k3.offload.backends import are_alike
from kimi_k3.offload.identity.evidence import Evidence

Settings = dict[str, Any]

FILE, VERSION = "settings.json", 2
FREE = ("jax", "evidence", "history")  # which may differ
DIGESTS = ("policy_sha256", "edits_sha256")  # of an arm
HINTS = {
    "corpus": " (its files, or the flags that read, cut and draw them)",
    "model": " (which is known by its files' sizes and modification times)",
}


def begun(settings: Settings) -> Settings:
    """As a new study stores them. `evidence` is by the digest of each function of the user's."""
    return {"version": VERSION, "evidence": {}, **settings, "history": {"earlier_jax": [], "unchecked": []}}


def continued(stored: Settings, settings: Settings) -> Settings:
    """As a study stores them when a run with the same ones goes on in it."""
    settings = begun(settings)
    history = stored["history"] | {key: list(stored["history"][key]) for key in settings["history"]}
    if stored.get("jax") != settings.get("jax"):
        history["earlier_jax"].append(stored["jax"])
    if "arms" in settings:
        # Any instruction set may go on from another, under the name that the study began with.
        pairs = zip(settings["arms"], stored["arms"], strict=False)
        earlier_arms = [arm | {"kernels": stored_arm["kernels"]} for arm, stored_arm in pairs]
        settings["arms"] = earlier_arms + settings["arms"][len(earlier_arms) :]
    return settings | {"history": history}


def require_same(out: Path, stored: Settings, settings: Settings, only_these: bool) -> None:
    """The stored arms must be the first of those in `settings`."""
    comparison = _Comparison(stored, settings)
    keys = [key for key in (settings if only_these else stored | begun(settings)) if key not in (*FREE, "version")]
    changed = [key for key in keys if not comparison.is_same(key)]
    if changed == ["arms"]:
        arm = comparison.lost_arms()[0]
        raise K3Error(
            f"{out} holds a run that differs in: arms. Its arm {arm['name']!r:.80} is left out or changed. "
            f"{comparison.why_changed(arm)}To add arms, give all the earlier ones as they were. "
            "Or choose another --out."
        )
    if changed:
        hint = HINTS.get(changed[0], "") if len(changed) == 1 else ""
        raise K3Error(f"{out} holds a run that differs in: {', '.join(changed)}{hint}. Choose another --out.")


class _Comparison:
    def __init__(self, stored: Settings, settings: Settings) -> None:
        self._stored = stored
        self._settings = settings

    def is_same(self, key: str) -> bool:
        if key == "arms":
            return not self.lost_arms()
        return self._has_same(key, self._stored, self._settings)

    def lost_arms(self) -> list[Settings]:
        arms = self._settings.get("arms", [])
        stored_arms = enumerate(self._stored.get("arms", []))
        return [arm for place, arm in stored_arms if place >= len(arms) or self._differences(arm, arms[place])]

    def why_changed(self, stored_arm: Settings) -> str:
        """A sentence, if the arm is given again under its name."""
        namesakes = (arm for arm in self._settings.get("arms", []) if arm["name"] == stored_arm["name"])
        differences = self._differences(stored_arm, next(namesakes, stored_arm))
        if "obstacle" in differences:  # which its upgrade met
            return f"{stored_arm['obstacle']} "
        if "quantized" in differences:
            return "Its rounding has other layers, or a function whose code or data has changed. "
        if not differences & set(DIGESTS):
            return ""
        reason = "Its edits have changed" if "edits_sha256" in differences else "Its policy has changed"
        if self._stored["jax"] != self._settings["jax"]:
            reason += f", as far as can be told without jax {self._stored['jax']}, which it last ran under"
        return f"{reason}. "

    def _differences(self, stored_arm: Settings, arm: Settings) -> set[str]:
        return {key for key in stored_arm | arm if not self._has_same(key, stored_arm, arm)}

    def _has_same(self, key: str, stored: Settings, given: Settings) -> bool:
        old: Any = stored.get(key)
        new: Any = given.get(key)
        if old == new:
            return True
        if key == "kernels":
            return are_alike(new, old)
        if key not in (*DIGESTS, "reductions"):
            return False
        before = self._stored["evidence"].get(old)
        now = self._settings.get("evidence", {}).get(new)
        return bool(before and now) and Evidence(**now).continues(Evidence(**before))
