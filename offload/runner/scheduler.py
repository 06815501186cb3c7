"""What lasts between passes: the tiers of weights, their plan, and the sequences' state."""

import contextlib
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.mla import MLAState
from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.checkpoint.blocks import Bind, Block
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import trim_heap
from kimi_k3.offload.generation.prompts import PlacedImage
from kimi_k3.offload.memory.plan import Needs, Plan
from kimi_k3.offload.memory.planner import Workload, needs_of, plan_for
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.experts import Experts
from kimi_k3.offload.paging.forms import Form
from kimi_k3.offload.paging.gpu_backbone import GPUBackbone
from kimi_k3.offload.paging.link import Link, Staged
from kimi_k3.offload.paging.reader import Reader
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner import embedding, stages
from kimi_k3.offload.runner.batch import Chunk, Feed, Sequence, cut
from kimi_k3.offload.runner.loop import Loop, new_state
from kimi_k3.offload.runner.observer import Observer, reporting
from kimi_k3.offload.runner.routed_experts import RoutedExperts
from kimi_k3.router import Policy


class Scheduler:
    def __init__(self, index: WeightIndex, settings: Settings, host_experts: type[Experts] = Experts) -> None:
        self.index, self.config = index, index.config
        self.settings = settings = settings.in_common(index.fetch_bytes)
        self.traffic = traffic = Traffic()
        self.observers: list[Observer] = []
        self.preferred: Mapping[int, list[int]] = {}  # for each layer, the experts that fill free slots of its cache
        reader, gpu = Reader(), settings.gpu
        bind: Bind = Staged if gpu else partial(Block.bind, kernels=settings.kernels)
        backbone = Backbone(index.backbone, reader, traffic, bind)
        self._backbone = GPUBackbone(backbone, Link(gpu.driver, traffic, settings.kernels)) if gpu else backbone
        self._experts = RoutedExperts(index, settings, reader, traffic, host_experts)
        self.reserved: dict[str, int] = {}  # of the budget, by what else in the process takes it
        self._reader = reader
        self._chunks_per_pass = 1
        self._compiled: set[object] = set()
        self._compiler = ThreadPoolExecutor(1, "kimi-k3-compile")

    def release(self) -> None:
        """Give back the memory of every weight, until the next `arrange`."""
        nothing = Plan(0, self.needs(Workload((), 1, 1, 1, 0)), 1, frozenset(), 0)
        for tier in (self._backbone, self._experts):
            tier.arrange(replace(nothing, gpu=nothing if self.settings.gpu else None))

    def plan(self, work: Workload) -> Plan:
        return plan_for(work, self.needs(work), self.settings)

    def needs(self, work: Workload) -> Needs:
        return needs_of(work, self.index, self.settings, sum(self.reserved.values()))

    def arrange(self, plan: Plan) -> None:
        """Let go of whatever the plan has no room for. Then read what it pins."""
        self._backbone.arrange(plan)
        self._experts.arrange(plan)
        self._chunks_per_pass = plan.chunks_per_pass
        trim_heap()
        layers = self.config.layers
        with self._working(), reporting(self.observers, "Loading the backbone", layers) as report:
            for index in self._backbone.load_resident(plan):
                report(min(index // 2, layers - 1))
        with self._working(), reporting(self.observers, "Preloading experts", layers) as report:
            for layer, best in self.preferred.items():
                report(layer)
                self._experts.preload(layer, best)

    def new_sequence(
        self, capacity: int | None, dtype: np.dtype[Any], policy: Policy, traced: bool = False
    ) -> Sequence:
        """With no capacity, the caller brings the state."""
        with self._working():
            state = [
                new_state(self.config, n, capacity, dtype) if capacity else None for n in range(self.config.layers)
            ]
        return Sequence(dtype, policy, state, Form(self.settings.kernels), traced=traced)

    def grow(self, sequence: Sequence, capacity: int) -> None:
        with self._working():
            for layer, state in enumerate(sequence.state):
                if isinstance(state, MLAState) and len(state.cache) < capacity:
                    cache = jax.numpy.pad(state.cache, ((0, capacity - len(state.cache)), (0, 0)))
                    sequence.state[layer] = replace(state, cache=cache.block_until_ready())

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Take back the taped tokens past `length`, and end the tape."""
        tape, sequence.tape = sequence.tape, None
        if tape and length < sequence.length:
            with self._working():
                sequence.state = [state and tape.rewind(n, state, length) for n, state in enumerate(sequence.state)]
            sequence.length = length

    def see(self, images: list[PlacedImage]) -> dict[str, NDArray[np.float32]]:
        """Images' vectors, by digest."""
        if not images:
            return {}
        with self._working(), reporting(self.observers, "Reading images", images[0].vision.layers) as report:
            return embedding.see(self.index, images, self._reader, self.settings.kernels, self.traffic, report)

    def compile_ahead(self, sequence: Sequence, rows: int) -> None:
        """Compile attention, which takes the longest, for chunks of `rows` rows, on another thread. Once is enough."""
        if (sequence.dtype, rows) in self._compiled:
            return
        self._compiled.add((sequence.dtype, rows))
        config, kinds = self.config, {type(state): layer for layer, state in enumerate(sequence.state)}
        embeddings = jax.ShapeDtypeStruct((rows, config.width), sequence.dtype)

        def compile_one(weights: Any, state: Any) -> None:
            with jax.default_device(self.settings.device):
                stages.attend.lower(config, weights, stages.begin.eval_shape(config, embeddings, 1), state).compile()

        for layer in kinds.values():
            state = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), sequence.state[layer])
            weights = self.index.backbone[2 * layer].outline(self.settings.kernels, bool(self.settings.gpu))
            self._compiler.submit(compile_one, weights, state)

    def reset_traffic(self) -> None:
        for counter in fields(Traffic):
            setattr(self.traffic, counter.name, counter.default)

    def run(self, feeds: list[Feed], again: bool = False) -> None:
        """Advance each feed's sequence, in as few passes as fit. `again` promises another call, or `stop`."""
        chunks = deque(chunk for feed in feeds for chunk in cut(feed, self.settings.chunk_rows))
        while chunks:
            batch = [chunks.popleft() for _ in range(min(self._chunks_per_pass, len(chunks)))]
            self.run_chunks(batch, again=again or bool(chunks))

    def run_chunks(self, chunks: list[Chunk], first_layer: int = 0, again: bool = False, divided: bool = False) -> None:
        """One pass over chunks in the caller's order. From a later `first_layer`, they bring their streams.

        Every process gives the same chunks; or, if the pass is `divided`, chunks of its own, perhaps none.
        """
        with self._working():
            loop = Loop(self.index, self.settings, self._backbone, self._experts, self.observers)
            loop.run(chunks, self.traffic, again, first_layer, divided)
        if not divided and self.settings.hosts.count > 1:  # or they could go on from different tokens
            digests = [zlib.crc32(np.asarray(chunk.stream.total).tobytes()) for chunk in chunks]
            self.settings.hosts.agree({"their arithmetic, so their processors are not alike": digests})
        self.traffic.passes += 1
        for chunk in chunks:
            chunk.sequence.length = chunk.stop

    def stop(self) -> None:
        self._experts.stop()
        self._backbone.stop()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """On the chosen device, and leaving no read behind after an error or an interrupt."""
        try:
            with jax.default_device(self.settings.device):
                yield
        except BaseException:
            self.stop()
            raise
