"""The one driver of captures and edits: it gives a stage the hooks for its sites, and collects what they saw."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from kimi_k3.errors import K3Error
from kimi_k3.sites import READ_ONLY, Hooks, key_of
from kimi_k3.stages import Stage, has_site
from kimi_k3.traced import takes_lengths


class Visit:
    """Of some rows to one layer."""

    def __init__(self, layer: int, hooks: Hooks) -> None:
        self._layer = layer
        self._hooks = hooks
        self._sites = {*hooks.capture, *hooks.edits}
        self.values: dict[str, Any] = {}  # at the captured sites
        self.gradients: dict[str, Array] = {}  # likewise, from stages that ran under `vjp`

    def touches(self, stage: Stage) -> bool:
        return any(has_site(stage, site) for site in self._sites)

    def run(self, stage: Stage, program: Callable[..., Any], *arguments: Any) -> Any:
        """`program` is some form of the stage that takes `hooks` as `stages.traceable` does."""
        if not self.touches(stage):
            return program(*arguments)
        result, seen = program(*arguments, hooks=self._hooks_for(stage))
        for site, is_sound in seen.sound.items():
            if not isinstance(is_sound, jax.core.Tracer) and not is_sound:  # under `jit` it cannot be known
                raise K3Error(f"The edit of {key_of(site, self._layer)} returned NaN or infinity.")
        self.values |= seen.values
        self.gradients |= seen.gradients
        return result

    def _hooks_for(self, stage: Stage) -> Hooks:
        """Only what the stage reads, so that layers and calls which differ elsewhere share its program."""
        hooks = self._hooks
        capture = frozenset(site for site in hooks.capture if has_site(stage, site))
        queries = hooks.queries if READ_ONLY in capture else None
        edits = {site: functions for site, functions in hooks.edits.items() if has_site(stage, site)}
        if not edits:
            return Hooks(capture, queries=queries)
        lengths = hooks.lengths if any(map(takes_lengths, edits.values())) else None
        return Hooks(capture, edits, hooks.at, hooks.count, queries, lengths)
