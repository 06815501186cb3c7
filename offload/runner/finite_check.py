"""Noticing a NaN or an infinity in a pass, and whose it is, without waiting for the device at each layer."""

import jax
from jaxtyping import Array

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Sequence


class FiniteCheck:
    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._first: dict[Sequence, Array] = {}

    def note(self, sequence: Sequence, layer: int, values: Array, scores: Array | None = None) -> None:
        self._first[sequence] = stages.note_damage(
            self._first.get(sequence, integers(-1)), integers(layer), values, scores
        )

    def settle(self) -> None:
        """Wait for all that was noted. A damaged sequence fails: by itself if it is `isolated`, or else the pass."""
        noted, self._first = self._first, {}
        for sequence, layer in zip(noted, jax.device_get(list(noted.values())), strict=True):
            if layer >= 0 and not sequence.failure:
                place = f"layer {layer}" if layer < self._layers else "the final norm or lm_head"
                sequence.failure = K3Error(
                    f"A non-finite value (NaN or infinity) appeared in {place}. Its weights are probably damaged."
                )
                if not sequence.isolated:
                    raise sequence.failure
