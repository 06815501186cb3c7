"""Running passes over a model's weights. The runner knows nothing of requests, studies or their results."""

import contextlib
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.images import PlacedImage
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.memory.planner import Planner
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import embedding, stages
from kimi_k3.offload.runner.batch import Activations, Chunk
from kimi_k3.offload.runner.loop import Pass
from kimi_k3.offload.runner.states import SequenceState, StateStore


class Runner:
    def __init__(self, index: WeightIndex, settings: Settings, int8: frozenset[str], terminal: Terminal) -> None:
        self.config, self.settings, self.terminal = index.config, settings, terminal
        self.planner, self.weights = Planner(index, settings), LayerSource(index, settings, int8)
        self.traffic = self.weights.traffic
        self._compiled: set[np.dtype[Any]] = set()
        self._compiler = ThreadPoolExecutor(1, "kimi-k3-compile")

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Compute on the chosen device, and leave no read behind after an error or an interrupt."""
        try:
            with jax.default_device(self.settings.device):
                yield
        except BaseException:
            self.weights.stop()
            raise

    def arrange(self, plan: Plan) -> None:
        with self.working():
            self.weights.arrange(plan, self.terminal)

    @contextlib.contextmanager
    def run(
        self,
        task: str,
        chunks: list[Chunk],
        states: StateStore,
        *,
        again: bool = False,
        data_parallel: bool = False,
        resume: tuple[int, list[Activations]] | None = None,
    ) -> Iterator[Pass]:
        """One pass over the chunks, in their order. The caller iterates its `logits` to their end.

        `again` promises another pass, or `weights.stop`. Every process gives the same chunks, unless the pass is
        `data_parallel`: then each gives its own, perhaps none. `resume` is a layer and the activations that enter it.
        """
        with self.working(), self.terminal.task(task, self.config.layers) as report:
            first_layer = resume[0] if resume else 0
            self.weights.begin_pass(first_layer, any(chunk.logit_rows for chunk in chunks), again)
            batch = resume[1] if resume else embedding.embed(self.weights, chunks)
            yield (running := Pass(self.weights, batch, states, first_layer, data_parallel, report))
            running.check.settle()
        if not data_parallel and self.settings.hosts.count > 1:  # or they could go on from different tokens
            digests = [zlib.crc32(np.asarray(own.stream.total).tobytes()) for own in batch]
            self.settings.hosts.agree({"their arithmetic, so their processors are not alike": digests})
        self.traffic.passes += 1
        batch.clear()

    def encode_images(self, images: list[PlacedImage]) -> dict[str, NDArray[np.float32]]:
        """Each image's vectors, by its digest."""
        if not images:
            return {}
        with self.working(), self.terminal.task("Reading images", images[0].vision.layers) as report:
            return embedding.encode_images(self.weights, images, report)

    def compile_decoding(self, state: SequenceState, dtype: np.dtype[Any]) -> None:
        """Compile attention for one row, which takes the longest, on another thread while the prompt is read."""
        if dtype in self._compiled:
            return
        self._compiled.add(dtype)
        config, settings = self.config, self.settings

        def compile_one(weights: Any, outline: Any) -> None:
            with jax.default_device(settings.device):
                stream = stages.begin.eval_shape(config, jax.ShapeDtypeStruct((1, config.width), dtype), 1)
                stages.attend.lower(config, weights, stream, outline).compile()

        for layer in {type(own): layer for layer, own in enumerate(state.layers)}.values():
            outline = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), state.layers[layer])
            weights = self.weights.index.backbone[2 * layer].outline(settings.kernels, bool(settings.gpu))
            self._compiler.submit(compile_one, weights, outline)

    def close(self) -> None:
        self.weights.release()
        self.weights.reader.close()
        self._compiler.shutdown(cancel_futures=True)
