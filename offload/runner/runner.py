"""Running passes over a model's weights. The runner knows nothing of requests, studies or their results."""

import contextlib
import zlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.images import PlacedImage
from kimi_k3.model import unembed
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import Buffer
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.paging.gpu_source import GPUSource
from kimi_k3.offload.paging.host_source import HostSource
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import embedding
from kimi_k3.offload.runner.activations import Activations, OffloadedActivations
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.calls import GroupCall
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.context import Context, MakeCall
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import grouped
from kimi_k3.offload.runner.host_states import Ferry
from kimi_k3.offload.runner.layer import runs_ahead
from kimi_k3.offload.runner.loop import Pass
from kimi_k3.offload.runner.programs import Programs
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.offload.runner.states import StateStore
from kimi_k3.offload.runner.turns import Spares
from kimi_k3.roundings import Rounded


class Runner:
    def __init__(self, index: WeightIndex, settings: Settings, rounded: Rounded, terminal: Terminal) -> None:
        self.config = index.config
        self.settings = settings
        self.terminal = terminal
        self.weights: LayerSource = (GPUSource if settings.gpu else HostSource)(index, settings, rounded)
        self.traffic = self.weights.traffic
        self.programs = Programs()
        self.ferry = Ferry(index.shortened, self.weights.link) if isinstance(self.weights, GPUSource) else None
        self._stream_room: int | None = None
        self._spares = Spares()
        self.tape_buffers: list[Buffer] = []  # pinned, which takes long

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Compute on the chosen device, and leave no read behind after an error or an interrupt."""
        try:
            with jax.default_device(self.settings.device):
                yield
        except BaseException:
            self.weights.stop()
            raise

    def arrange(self, plan: Plan, is_for_reverse: bool = False) -> None:
        """Only the plan of a reverse pass has room for the buffers that the last one left."""
        if not is_for_reverse:
            self.tape_buffers.clear()
        self._stream_room = plan.gpu.stream_room if plan.gpu else None
        self._spares.clear()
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
        resume: tuple[int, Callable[[Chunk], Captures]] | None = None,
        make_call: MakeCall = GroupCall,
        group_rows: int | None = None,
    ) -> Iterator[Pass]:
        """One pass over the chunks, in their order. The caller iterates its `logits` to their end.

        `again` promises another pass, or `weights.stop`. Every process gives the same chunks, unless the pass is
        `data_parallel`: then each gives its own, perhaps none. `resume` is a layer and what enters it of each chunk.
        `group_rows` is a lower limit than the machine's on the rows of a group.
        """
        with_head = any(chunk.logit_rows for chunk in chunks)
        if with_head:
            self.weights.index.require_head("Computing logits")
        self.programs.make_room(key for owner in {chunk.sequence for chunk in chunks} for key in owner.spec.programs)
        with self.working(), self.terminal.task(task, self.weights.index.layers) as report:
            first_layer = resume[0] if resume else 0
            groups = list(grouped(chunks, group_rows or self.settings.group_rows))
            with_shared = data_parallel or not all(group.cpu.shared for group in groups)
            self.weights.begin_pass(first_layer, with_head, again, with_shared)
            activations = self._activations()
            if resume:
                embedding.restore(groups, activations, *resume)
            else:
                embedding.embed(self.weights, groups, activations)
            # In decoding, waiting after each layer would leave the cores, or the link to a GPU, idle.
            deferred = runs_ahead(self.weights, groups) and all(group.is_decoding for group in groups)
            check = FiniteCheck(self.config.layers, deferred, self.settings.fetch)
            context = Context(self.weights, states, self._spares, activations, check, make_call, data_parallel, [])
            yield Pass(context, groups, first_layer, report)
            check.settle()
            self.weights.count_stack_hits(context.stack_hits)
        if not data_parallel:  # or the processes could go on from different tokens
            digests = (zlib.crc32(np.asarray(activations[group].stream.total).tobytes()) for group in groups)
            self.settings.hosts.agree(lambda: {"their arithmetic, so their processors are not alike": list(digests)})
        self.traffic.passes += 1
        activations.clear()

    def unembed(self, vectors: NDArray[np.float32], spec: RunSpec) -> Iterator[tuple[int, int, NDArray[np.float32]]]:
        """The head's logits for any vectors, in pieces: each with its first row and its first token."""
        rows = self.settings.chunk_rows
        with self.working():
            self.weights.begin_head()
            for number, first_token in enumerate(self.weights.index.head_starts):
                with self.weights.head(number) as block:
                    for top in range(0, len(vectors), rows):
                        piece = vectors[top : top + rows]
                        padded = np.pad(piece, ((0, rows - len(piece)), (0, 0)))
                        logits = alone(unembed, block.weights(spec.backend.kernels, spec.changes), padded)
                        yield top, first_token, np.asarray(logits)[: len(piece)]

    def encode_images(self, images: list[PlacedImage]) -> dict[str, NDArray[np.float32]]:
        """Each image's vectors, by its digest."""
        if not images:
            return {}
        with self.working(), self.terminal.task("Reading images", images[0].vision.layers) as report:
            return embedding.encode_images(self.weights, images, report)

    def close(self) -> None:
        self._spares.clear()
        self.tape_buffers.clear()
        self.weights.close()

    def _activations(self) -> Activations:
        if self._stream_room is None or not (self.settings.gpu and self.settings.gpu.driver):
            return Activations()
        return OffloadedActivations(self.config, self.settings.gpu.driver, self._stream_room)
