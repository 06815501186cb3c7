"""The one loop: bring each weight in once, and do all the work that needs it while it is here."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from kimi_k3.config import Config
from kimi_k3.kda import KDAState
from kimi_k3.model import AttentionWeights, LayerState
from kimi_k3.moe import MoEWeights
from kimi_k3.offload.api.settings import Settings
from kimi_k3.offload.checkpoint.index import HEAD_ROWS, WeightIndex
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.forms import Forms
from kimi_k3.offload.paging.gpu_backbone import GPUBackbone
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner import embedding, stages
from kimi_k3.offload.runner.batch import Chunk, Feed, capacity_for
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.observer import Observer, reporting
from kimi_k3.offload.runner.routed_experts import RoutedExperts
from kimi_k3.router import RouterWeights

GUESSED_SHARE = 3 / 8  # of a token's experts; the next router's later guesses are more often wrong than right


def new_state(config: Config, layer: int, capacity: int, dtype: np.dtype[Any]) -> LayerState:
    return stages.init_layer_state(config, layer in config.kda_layers, capacity, dtype)


class Loop:
    """One pass."""

    def __init__(
        self,
        index: WeightIndex,
        settings: Settings,
        backbone: Backbone | GPUBackbone,
        experts: RoutedExperts,
        observers: list[Observer],
    ) -> None:
        self.index, self.config, self.settings, self.observers = index, index.config, settings, observers
        self._backbone, self._experts, self._damage = backbone, experts, FiniteCheck(index.config.layers)
        self._reads_ahead = settings.read_ahead and not settings.gpu  # there the guesses cost more time than they save

    def run(self, chunks: list[Chunk], traffic: Traffic, again: bool, first_layer: int, divided: bool) -> None:
        config, with_logits = self.config, [chunk for chunk in chunks if chunk.logit_rows]
        blocks = range(2 * first_layer, len(self.index.backbone) if with_logits else 2 * config.layers)
        self._backbone.begin_pass(blocks, again)
        if first_layer == 0 and chunks:
            embedding.embed(self.index, chunks, traffic)
        sweeping = divided or chunks[0].sequence.transient
        task = "Sweeping" if sweeping else "Decoding" if chunks[0].feed.decoding else "Reading the prompt"
        with reporting(self.observers, task, config.layers) as report:
            for layer in range(first_layer, config.layers):
                report(layer)
                if not (chunks := [chunk for chunk in chunks if not chunk.sequence.dropped]) and not divided:
                    self._experts.stop()
                    self._backbone.stop()
                    return
                with self._take(2 * layer) as attention:
                    for chunk in chunks:
                        self._attend(layer, attention[chunk.sequence.form], chunk)
                with self._take(2 * layer + 1) as feed_forward:
                    if layer in config.moe_layers:
                        self._mix_experts(layer, feed_forward, chunks, divided)
                    else:
                        for chunk in chunks:
                            weights = feed_forward[chunk.sequence.form]
                            chunk.stream, chunk.routing = stages.dense(config, weights, chunk.stream, chunk.x), None
                    self._leave_layer(layer, chunks)
                for observer in self.observers:
                    observer.on_layer_end(layer, chunks)
            if with_logits:
                self._unembed([chunk for chunk in with_logits if not chunk.sequence.dropped])
            self._damage.settle()

    @contextlib.contextmanager
    def _take(self, index: int) -> Iterator[Forms]:
        with self._backbone.take(index) as weights:
            yield (forms := Forms(weights, self.settings.kernels))
            forms.clear()

    def _first_state(self, layer: int, feed: Feed) -> LayerState:
        """Of a transient sequence: an empty one, or that with which its parent ended."""
        sequence, parent = feed.sequence, feed.sequence.parent
        if parent is None:
            return new_state(self.config, layer, capacity_for(sequence.reach or len(feed.ids)), sequence.dtype)
        state = parent.state[layer]
        parent.state[layer] = None if parent.heir is sequence else stages.copy(state)
        assert state is not None
        return state

    def _attend(self, layer: int, weights: AttentionWeights, chunk: Chunk) -> None:
        sequence, feed = chunk.sequence, chunk.feed
        state = sequence.state[layer] or self._first_state(layer, feed)
        if sequence.tape:
            sequence.tape.before_step(layer, chunk.position, state)
        chunk.stream, state, chunk.x = stages.attend(self.config, weights, chunk.stream, state)
        if not self.settings.runs_ahead:
            chunk.x.block_until_ready()
        if sequence.tape:
            sequence.tape.after_step(layer, chunk.position, state)
        if chunk.stop in feed.kept and isinstance(state, KDAState):
            feed.kept[chunk.stop][layer] = jax.tree.map(np.array, state)
        finished = sequence.transient and not sequence.heir and chunk.start + len(chunk.ids) == len(feed.ids)
        sequence.state[layer] = None if finished else state

    def _route(self, layer: int, router: RouterWeights, chunk: Chunk) -> None:
        config, policy = self.config, chunk.sequence.policy
        chunk.routing = routing = stages.route(config, policy, router, chunk.x, integers(layer))
        if chunk.leader and chunk.leader.routing:
            ids = np.zeros(routing.ids.shape, np.int32)
            ids[: len(chunk.ids)] = chunk.rows_of(chunk.leader, chunk.leader.routing.ids)
            chunk.routing = stages.replay(config, routing, ids)
        if chunk.earlier_x is not None:
            chunk.guess = stages.route(config, policy, router, chunk.earlier_x, integers(layer)).ids

    def _mix_experts(self, layer: int, weights: Forms, chunks: list[Chunk], divided: bool) -> None:
        config, shared = self.config, deque[Array]()

        def prepare(chunk: Chunk) -> Array:
            z, output = stages.prepare(config, weights[chunk.sequence.form], chunk.x)
            shared.append(output)
            return z

        for chunk in chunks:
            self._route(layer, weights[chunk.sequence.form].router, chunk)
        self._experts.request(layer, chunks, divided)
        guessing = self._reads_ahead and all(chunk.feed.decoding for chunk in chunks)
        guesses = self._guess(layer + 1, chunks) if guessing else []
        self._experts.put_inputs(map(prepare, chunks))
        if guesses:
            best = (np.asarray(ids)[0, : max(1, round(GUESSED_SHARE * ids.size))].tolist() for ids in guesses)
            self._experts.guess(layer + 1, list(dict.fromkeys(expert for ids in best for expert in ids)))
        for chunk, (y, chunk.saliency) in zip(chunks, self._experts.sums(layer), strict=True):
            chunk.stream = stages.combine(config, weights[chunk.sequence.form], chunk.stream, y, shared.popleft())

    def _guess(self, layer: int, chunks: list[Chunk]) -> list[Int[Array, "1 k"]]:
        """Ask a layer's router about the input of the layer before. Where it is paged, the disk is busy anyway."""
        weights = self._backbone.resident.get(2 * layer + 1) if layer < self.config.layers else None
        if not isinstance(weights, MoEWeights):
            return []
        guesses = [
            stages.route(self.config, t.sequence.policy, weights.router, t.x, integers(layer)).ids for t in chunks
        ]
        for ids in guesses:
            ids.copy_to_host_async()
        return guesses

    def _leave_layer(self, layer: int, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            scores = chunk.routing.scores.selection if chunk.routing else None
            self._damage.note(chunk.sequence, layer, chunk.stream.total, scores)
        self._end_block(chunks)
        for chunk in chunks:
            chunk.earlier_x = chunk.x if chunk.sequence.traced else None
            for observer in self.observers:
                observer.on_layer(layer, chunk)

    def _unembed(self, chunks: list[Chunk]) -> None:
        final = 2 * self.config.layers
        with self._take(final) as weights:
            for chunk in chunks:
                chunk.x = stages.final_hidden(
                    self.config, weights[chunk.sequence.form], chunk.stream, len(chunk.ids) - chunk.logit_rows
                )
        for index, start in enumerate(range(0, self.config.vocabulary, HEAD_ROWS), final + 1):
            with self._take(index) as head:
                for chunk in chunks:
                    logits = stages.unembed(head[chunk.sequence.form], chunk.x)
                    self._damage.note(chunk.sequence, self.config.layers, logits)
                    self._end_block([chunk])
                    chunk.store_logits(start, logits)
                    for observer in self.observers:
                        observer.on_logits(chunk, start, logits)

    def _end_block(self, chunks: list[Chunk]) -> None:
        """Wait until a block's weights are free. A GPU that generates is asked only at the end of the pass."""
        if not (
            self.settings.runs_ahead and all(chunk.feed.decoding and chunk.feed.logits is not None for chunk in chunks)
        ):
            self._damage.settle()
