"""Holding captures and edits to the layers that are open."""

from collections.abc import Iterable

from kimi_k3.captures import CaptureLike, Wanted, resolve
from kimi_k3.config import Config
from kimi_k3.edits import Edit
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.site_table import parse_site
from kimi_k3.weight_edits import WeightEdits, pattern_of

AFTER_FINAL_NORM = ("lens", "final")


def resolve_within(index: WeightIndex, captures: CaptureLike) -> list[Wanted]:
    """A site without `@` means the open layers that have it. A later layer that is named is refused."""
    wanted = resolve(index.config, captures)
    reached = [one for one in wanted if one.layer < index.layers]
    reached_sites = {one.capture.site for one in reached}
    for one in wanted:
        if one.site in AFTER_FINAL_NORM or "@" in one.capture.site or one.capture.site not in reached_sites:
            require_site(index, f"The capture of {one.capture.site}", one.site, one.layer)
    return reached


def require_edits_within(index: WeightIndex, edits: Iterable[Edit], of_weights: WeightEdits) -> None:
    """An edit may reach past the open layers. One that lies wholly past them would do nothing."""
    if not index.has_head:
        steps = (step for steps in of_weights.steps.values() for step in steps)
        first_layers = {step.place: step.matrix.layer for step in sorted(steps, key=lambda step: -step.matrix.layer)}
        for place, layer in first_layers.items():
            require_matrix(index, f"The edit of {pattern_of(of_weights.given[place])}", layer)
    for edit in edits:
        site, layers = parse_site(index.config, edit.site)
        require_site(index, f"The edit of {edit.site}", site, min(layers))


def require_matrix(index: WeightIndex, work: str, layer: int) -> None:
    if layer == index.config.layers:
        index.require_head(work)
    else:
        index.require_layer(work, layer)


def require_site(index: WeightIndex, work: str, site: str, layer: int) -> None:
    if site in AFTER_FINAL_NORM:
        index.require_head(work)
    index.require_layer(work, layer)


def layers_for(config: Config, captures: CaptureLike) -> int | None:
    """How many of the first layers those captures need. None if they need the whole model."""
    wanted = resolve(config, captures)
    if not wanted or any(one.site in AFTER_FINAL_NORM for one in wanted):
        return None
    return 1 + max(one.layer for one in wanted)
