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
from kimi_k3.offload.checkpoint.index import HEAD_ROWS, Inventory
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.forms import Forms
from kimi_k3.offload.paging.gpu_backbone import CardBackbone
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner import embedding, stages
from kimi_k3.offload.runner.batch import Feed, Tile, capacity_for
from kimi_k3.offload.runner.finite_check import Damage
from kimi_k3.offload.runner.observer import Observer, reporting
from kimi_k3.offload.runner.routed_experts import Mixer
from kimi_k3.router import RouterWeights

GUESSED_SHARE = 3 / 8  # of a token's experts; the next router's later guesses are more often wrong than right


def new_state(config: Config, layer: int, capacity: int, dtype: np.dtype[Any]) -> LayerState:
    return stages.init_layer_state(config, layer in config.kda_layers, capacity, dtype)


class Loop:
    """One pass."""

    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        backbone: Backbone | CardBackbone,
        experts: Mixer,
        observers: list[Observer],
    ) -> None:
        self.inventory, self.config, self.settings, self.observers = inventory, inventory.config, settings, observers
        self._backbone, self._experts, self._damage = backbone, experts, Damage(inventory.config.layers)
        self._reads_ahead = settings.read_ahead and not settings.card  # there the guesses cost more time than they save

    def run(self, tiles: list[Tile], traffic: Traffic, again: bool, first_layer: int, divided: bool) -> None:
        config, with_logits = self.config, [tile for tile in tiles if tile.logit_rows]
        blocks = range(2 * first_layer, len(self.inventory.backbone) if with_logits else 2 * config.layers)
        self._backbone.begin_pass(blocks, again)
        if first_layer == 0 and tiles:
            embedding.embed(self.inventory, tiles, traffic)
        sweeping = divided or tiles[0].sequence.transient
        task = "Sweeping" if sweeping else "Decoding" if tiles[0].feed.decoding else "Reading the prompt"
        with reporting(self.observers, task, config.layers) as report:
            for layer in range(first_layer, config.layers):
                report(layer)
                if not (tiles := [tile for tile in tiles if not tile.sequence.dropped]) and not divided:
                    self._experts.stop()
                    self._backbone.stop()
                    return
                with self._take(2 * layer) as attention:
                    for tile in tiles:
                        self._attend(layer, attention[tile.sequence.form], tile)
                with self._take(2 * layer + 1) as feed_forward:
                    if layer in config.moe_layers:
                        self._mix_experts(layer, feed_forward, tiles, divided)
                    else:
                        for tile in tiles:
                            weights = feed_forward[tile.sequence.form]
                            tile.stream, tile.routing = stages.dense(config, weights, tile.stream, tile.x), None
                    self._leave_layer(layer, tiles)
                for observer in self.observers:
                    observer.on_layer_end(layer, tiles)
            if with_logits:
                self._unembed([tile for tile in with_logits if not tile.sequence.dropped])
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

    def _attend(self, layer: int, weights: AttentionWeights, tile: Tile) -> None:
        sequence, feed = tile.sequence, tile.feed
        state = sequence.state[layer] or self._first_state(layer, feed)
        if sequence.tape:
            sequence.tape.before_step(layer, tile.position, state)
        tile.stream, state, tile.x = stages.attend(self.config, weights, tile.stream, state)
        if not self.settings.runs_ahead:
            tile.x.block_until_ready()
        if sequence.tape:
            sequence.tape.after_step(layer, tile.position, state)
        if tile.stop in feed.kept and isinstance(state, KDAState):
            feed.kept[tile.stop][layer] = jax.tree.map(np.array, state)
        finished = sequence.transient and not sequence.heir and tile.start + len(tile.ids) == len(feed.ids)
        sequence.state[layer] = None if finished else state

    def _route(self, layer: int, router: RouterWeights, tile: Tile) -> None:
        config, policy = self.config, tile.sequence.policy
        tile.routing = routing = stages.route(config, policy, router, tile.x, integers(layer))
        if tile.leader and tile.leader.routing:
            ids = np.zeros(routing.ids.shape, np.int32)
            ids[: len(tile.ids)] = tile.rows_of(tile.leader, tile.leader.routing.ids)
            tile.routing = stages.replay(config, routing, ids)
        if tile.earlier_x is not None:
            tile.guess = stages.route(config, policy, router, tile.earlier_x, integers(layer)).ids

    def _mix_experts(self, layer: int, weights: Forms, tiles: list[Tile], divided: bool) -> None:
        config, shared = self.config, deque[Array]()

        def prepare(tile: Tile) -> Array:
            z, output = stages.prepare(config, weights[tile.sequence.form], tile.x)
            shared.append(output)
            return z

        for tile in tiles:
            self._route(layer, weights[tile.sequence.form].router, tile)
        self._experts.request(layer, tiles, divided)
        guessing = self._reads_ahead and all(tile.feed.decoding for tile in tiles)
        guesses = self._guess(layer + 1, tiles) if guessing else []
        self._experts.put_inputs(map(prepare, tiles))
        if guesses:
            best = (np.asarray(ids)[0, : max(1, round(GUESSED_SHARE * ids.size))].tolist() for ids in guesses)
            self._experts.guess(layer + 1, list(dict.fromkeys(expert for ids in best for expert in ids)))
        for tile, (y, tile.saliency) in zip(tiles, self._experts.sums(layer), strict=True):
            tile.stream = stages.combine(config, weights[tile.sequence.form], tile.stream, y, shared.popleft())

    def _guess(self, layer: int, tiles: list[Tile]) -> list[Int[Array, "1 k"]]:
        """Ask a layer's router about the input of the layer before. Where it is paged, the disk is busy anyway."""
        weights = self._backbone.resident.get(2 * layer + 1) if layer < self.config.layers else None
        if not isinstance(weights, MoEWeights):
            return []
        guesses = [
            stages.route(self.config, t.sequence.policy, weights.router, t.x, integers(layer)).ids for t in tiles
        ]
        for ids in guesses:
            ids.copy_to_host_async()
        return guesses

    def _leave_layer(self, layer: int, tiles: list[Tile]) -> None:
        for tile in tiles:
            scores = tile.routing.scores.selection if tile.routing else None
            self._damage.note(tile.sequence, layer, tile.stream.total, scores)
        self._end_block(tiles)
        for tile in tiles:
            tile.earlier_x = tile.x if tile.sequence.traced else None
            for observer in self.observers:
                observer.on_layer(layer, tile)

    def _unembed(self, tiles: list[Tile]) -> None:
        final = 2 * self.config.layers
        with self._take(final) as weights:
            for tile in tiles:
                tile.x = stages.final_hidden(
                    self.config, weights[tile.sequence.form], tile.stream, len(tile.ids) - tile.logit_rows
                )
        for index, start in enumerate(range(0, self.config.vocabulary, HEAD_ROWS), final + 1):
            with self._take(index) as head:
                for tile in tiles:
                    logits = stages.unembed(head[tile.sequence.form], tile.x)
                    self._damage.note(tile.sequence, self.config.layers, logits)
                    self._end_block([tile])
                    tile.store_logits(start, logits)
                    for observer in self.observers:
                        observer.on_logits(tile, start, logits)

    def _end_block(self, tiles: list[Tile]) -> None:
        """Wait until a block's weights are free. A card that generates is asked only at the end of the pass."""
        if not (
            self.settings.runs_ahead and all(tile.feed.decoding and tile.feed.logits is not None for tile in tiles)
        ):
            self._damage.settle()
