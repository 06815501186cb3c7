"""The one loop. Prompts, decoding, drafts, sweeps and task scores are all this pass, with different chunks."""

from collections.abc import Callable, Iterator

from jaxtyping import Array, Float

from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Activations, Chunk, grouped
from kimi_k3.offload.runner.captures import Captures, capture
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.layer import run_layer
from kimi_k3.offload.runner.states import StateStore


class Pass:
    """Made by `Runner.run`. The work is done as `layers` and then `logits` are iterated."""

    def __init__(
        self,
        weights: LayerSource,
        batch: list[Activations],
        states: StateStore,
        first_layer: int,
        data_parallel: bool,
        report: Callable[[int], None],
    ) -> None:
        self._weights, self._batch, self._states = weights, batch, states
        self._layers = iter(range(first_layer, weights.config.layers))
        self._data_parallel, self._report = data_parallel, report
        # While a GPU decodes, waiting for it after each layer would leave the link idle.
        deferred = weights.settings.runs_ahead and all(own.chunk.rows == 1 for own in batch)
        self.check = FiniteCheck(weights.config.layers, deferred)

    def layers(self) -> Iterator[tuple[int, dict[Chunk, Captures]]]:
        """After each layer, its number and each chunk's captures. The next layer reuses their arrays."""
        for layer in self._layers:
            self._report(layer)
            if not (batch := self._live()) and not self._data_parallel:
                return
            run_layer(layer, self._weights, grouped(batch), self._states, self.check, self._data_parallel)
            captured = {own.chunk: capture(own) for own in self._live()}
            yield layer, captured
            captured.clear()

    def logits(self) -> Iterator[tuple[Chunk, int, Float[Array, "rows tokens"]]]:
        """For each slice of the vocabulary and each chunk: the slice's first token, and the chunk's `logit_rows`.

        Padding rows follow those. Any layers that are left are run first.
        """
        for _ in self.layers():
            pass
        weights, groups = self._weights, grouped([own for own in self._live() if own.chunk.logit_rows])
        if not groups:
            if any(own.chunk.sequence.dropped for own in self._batch):
                weights.stop()  # blocks that were read ahead will not be asked for
            return
        with weights.final_norm() as block:
            for group in groups:
                for own in group.members:
                    skipped = len(own.chunk.ids) - own.chunk.logit_rows
                    own.final = stages.final_hidden(weights.config, group.weights(block), own.stream, skipped)
                    own.mlp_in = None
        for number, first_token in enumerate(weights.index.head_starts):
            with weights.head(number) as block:
                for group in groups:
                    for own in group.members:
                        logits = stages.unembed(group.weights(block), own.final)
                        self.check.after_head(own.chunk.sequence, logits)
                        yield own.chunk, first_token, logits

    def _live(self) -> list[Activations]:
        return [own for own in self._batch if not own.chunk.sequence.dropped]
