"""How progress bars, traces and tests watch the loop without changing it."""

import contextlib
from collections.abc import Callable, Iterator

from jaxtyping import Array, Float

from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.spec import Variant


class Observer:
    """Override what is of interest."""

    def on_start(self, variant: Variant, plan: Plan) -> None:
        """A job has been accepted, and no weight read yet."""

    def on_progress(self, task: str, done: int, total: int) -> None:
        """`done` of a task's `total` layers are finished. Every task that begins ends with `done == total`."""

    def on_layer(self, layer: int, chunk: Chunk) -> None:
        """A chunk has left a layer. Its arrays are reused by the next one: copy what is to be kept."""

    def on_layer_end(self, layer: int, chunks: list[Chunk]) -> None:
        """Every chunk of the pass has left the layer."""

    def on_logits(self, chunk: Chunk, first_token: int, logits: Float[Array, "rows tokens"]) -> None:
        """A chunk's logits for a slice of the vocabulary, then padding rows. All chunks get each slice in turn."""


@contextlib.contextmanager
def reporting(observers: list[Observer], task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that reports a task's progress. The task's end is reported however it comes."""

    def report(done: int) -> None:
        for observer in observers:
            observer.on_progress(task, done, total)

    try:
        yield report
    finally:
        report(total)
