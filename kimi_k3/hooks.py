"""The one driver of captures and edits: it gives a stage the hooks for its sites, and collects what they saw."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtyping import Array

from kimi_k3.sites import OF_KEYS, Hooks
from kimi_k3.stages import TRAITS, Stage, has_site
from kimi_k3.traced import takes_lengths

Require = Callable[[Array, str], None]  # is given a flag for each row, and the complaint about those that lack it


class Visit:
    """Of some rows to one layer."""

    def __init__(self, layer: int, hooks: Hooks, require: Require) -> None:
        self._layer = layer
        self._hooks = hooks
        self._require = require
        self._sites = {*hooks.capture, *hooks.edits, *hooks.checked}
        self.values: dict[str, Any] = {}  # at the captured sites
        self.gradients: dict[str, Array] = {}  # likewise, from stages that ran under `vjp`

    def touches(self, stage: Stage) -> bool:
        if self._hooks.parts_everywhere:
            return bool(TRAITS[stage].sites)
        return any(has_site(stage, site) for site in self._sites)

    def run(self, stage: Stage, program: Callable[..., Any], *arguments: Any) -> Any:
        """`program` is some form of the stage that takes `hooks` as `stages.traceable` does. Nothing waits for it."""
        if not self.touches(stage):
            return program(*arguments)
        result, seen = program(*arguments, hooks=self._hooks_for(stage))
        for complaint, is_sound in seen.sound.items():
            self._require(is_sound, complaint.format(layer=self._layer))
        self.values |= seen.values
        self.gradients |= seen.gradients
        return result

    def _hooks_for(self, stage: Stage) -> Hooks:
        """Only what the stage reads, so that layers and calls which differ elsewhere share its program."""
        hooks = self._hooks
        capture = frozenset(site for site in hooks.capture if has_site(stage, site))
        checked = frozenset(site for site in hooks.checked if has_site(stage, site))
        queries = None if capture.isdisjoint(OF_KEYS) else hooks.queries
        edits = {site: functions for site, functions in hooks.edits.items() if has_site(stage, site)}
        chosen = replace(hooks, capture=capture, edits=edits, queries=queries, checked=checked)
        if not edits:
            return replace(chosen, at=None, live=None, lengths=None)
        return chosen if any(map(takes_lengths, edits.values())) else replace(chosen, lengths=None)
