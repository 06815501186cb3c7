"""The one driver of captures and edits: it gives a stage the hooks for its sites, and collects what they saw."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from kimi_k3.ops import by_row
from kimi_k3.sites import OF_QUERIES, Hooks
from kimi_k3.stages import TRAITS, Stage, has_site
from kimi_k3.traced import takes_lengths

Require = Callable[[Array, str], None]  # is given a flag for each row, and the complaint about those that lack it


class Earlier:
    """A layer's values at the sites that its edits read, from the stage that makes each to those that read it."""

    def __init__(self, known: Mapping[str, Any] | None = None) -> None:
        """Values that are `known` beforehand stay as they are."""
        self.values = dict(known or {})
        self._is_fixed = known is not None

    def note(self, site: str, value: Array, live: Array | None) -> None:
        """A stage that runs in turns gives each turn's `live` rows."""
        if self._is_fixed:
            return
        if live is not None and site in self.values:
            value = jnp.where(by_row(live != 0, value), value, self.values[site])
        self.values[site] = value


class Visit:
    """Of some rows to one layer."""

    def __init__(self, layer: int, hooks: Hooks, require: Require, earlier: Earlier | None = None) -> None:
        """The visits of one group's members share `earlier`."""
        self._layer = layer
        self._hooks = hooks
        self._require = require
        self._earlier = earlier or Earlier()
        self._sites = {*hooks.capture, *hooks.edits, *hooks.checked, *hooks.read}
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
        for site in self._hooks.read.intersection(seen.values):
            self._earlier.note(site, seen.values[site], self._hooks.live)
        for site, gradient in seen.gradients.items():  # a site may lie in two pieces of the reverse pass
            self.gradients[site] = self.gradients[site] + gradient if site in self.gradients else gradient
        return result

    def _hooks_for(self, stage: Stage) -> Hooks:
        """Only what the stage reads, so that layers and calls which differ elsewhere share its program."""
        hooks = self._hooks

        def in_stage(sites: frozenset[str]) -> frozenset[str]:
            return frozenset(site for site in sites if has_site(stage, site))

        capture = in_stage(hooks.capture)
        queries = None if capture.isdisjoint(OF_QUERIES) else hooks.queries
        edits = {site: functions for site, functions in hooks.edits.items() if has_site(stage, site)}
        read, checked = in_stage(hooks.read), in_stage(hooks.checked)
        chosen = replace(hooks, capture=capture, edits=edits, queries=queries, checked=checked, read=read)
        if not edits:
            return replace(chosen, at=None, live=None, lengths=None)
        if hooks.read:
            chosen = replace(chosen, earlier={site: self._earlier.values[site] for site in reads_of(edits) - read})
        return chosen if hooks.lengths and takes_lengths(edits) else replace(chosen, lengths=None)


def reads_of(edits: Mapping[str, tuple[Any, ...]]) -> frozenset[str]:
    """The sites that a layer's edits read."""
    return frozenset(site for functions in edits.values() for function in functions for site in function.reads)
