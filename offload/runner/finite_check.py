"""Noticing a NaN or an infinity in a pass, the layer where it appeared, and the sequence that it belongs to."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.groups import Group


class FiniteCheck:
    def __init__(self, layers: int, deferred: bool, fetch: Callable[[list[Any]], list[Any]]) -> None:
        """A check waits for the device. If `deferred`, the findings stay there until `settle` is called."""
        self._layers, self._deferred, self._fetch = layers, deferred, fetch
        self.found: dict[Group, Array] = {}  # for each row, the first layer with such a value, or -1

    def after_layer(self, layer: int, group: Group, feed_forward: LeasedBlock) -> None:
        routed = group.router_logits is not None
        scores = (group.router_logits, group.weights(feed_forward).router.bias) if routed else None
        self._note(group, layer, group.stream.total, scores)

    def end_block(self) -> None:
        """Unless it is deferred, this waits for the device, so a lease may end."""
        if not self._deferred:
            self.settle()

    def after_head(self, group: Group, logits: Array) -> None:
        self._note(group, self._layers, logits, None)

    def settle(self) -> None:
        """Wait for the checks so far, and fail the sequences that did not pass."""
        noted, self.found = self.found, {}
        for group, first in zip(noted, self._fetch(list(noted.values())), strict=True):
            for member in group.members if first.max() >= 0 else ():
                layers, sequence = first[member.tokens], member.chunk.sequence
                if layers.max() >= 0 and not sequence.dropped:
                    layer = layers[layers >= 0].min()
                    place = f"layer {layer}" if layer < self._layers else "the final norm or lm_head"
                    cause = "Its weights are probably damaged."
                    sequence.fail(K3Error(f"A non-finite value (NaN or infinity) appeared in {place}. {cause}"))

    def so_far(self, layer: int, group: Group) -> tuple[Array, Array]:
        """For a stage that makes the check itself, and leaves what it has `found`."""
        return self.found[group] if group in self.found else integers((-1,) * group.rows), integers(layer)

    def _note(self, group: Group, layer: int, values: Array, scores: Any) -> None:
        self.found[group] = stages.first_non_finite(*self.so_far(layer, group), values, scores)
