"""Noticing a NaN or an infinity in a pass, the layer where it appeared, and the sequence that it belongs to."""

import jax
from jaxtyping import Array

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Activations, Sequence


class FiniteCheck:
    def __init__(self, layers: int, deferred: bool) -> None:
        """A check waits for the device. If `deferred`, the findings stay there until `settle` is called."""
        self._layers, self._deferred = layers, deferred
        self._first: dict[Sequence, Array] = {}  # the first layer with such a value, or -1

    def after_layer(self, layer: int, batch: list[Activations]) -> None:
        for own in batch:
            scores = own.routing.scores.selection if own.routing else None
            self._note(own.chunk.sequence, layer, own.stream.total, scores)
        if not self._deferred:
            self.settle()

    def after_head(self, sequence: Sequence, logits: Array) -> None:
        self._note(sequence, self._layers, logits, None)
        if not self._deferred:
            self.settle()

    def settle(self) -> None:
        """Wait for the checks so far, and fail the sequences that did not pass."""
        noted, self._first = self._first, {}
        for sequence, layer in zip(noted, jax.device_get(list(noted.values())), strict=True):
            if layer >= 0 and not sequence.dropped:
                place = f"layer {layer}" if layer < self._layers else "the final norm or lm_head"
                cause = f"A non-finite value (NaN or infinity) appeared in {place}. Its weights are probably damaged."
                sequence.fail(K3Error(cause))

    def _note(self, sequence: Sequence, layer: int, values: Array, scores: Array | None) -> None:
        earlier = self._first.get(sequence, integers(-1))
        self._first[sequence] = stages.first_non_finite(earlier, integers(layer), values, scores)
