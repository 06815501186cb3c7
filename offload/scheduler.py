"""The one loop: bring each weight in once, and do all the work that needs it while it is here."""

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
from jaxtyping import Array, Int
from numpy.typing import NDArray

from kimi_k3.kda import KDAState
from kimi_k3.mla import MLAState
from kimi_k3.model import AttentionWeights, LayerState
from kimi_k3.moe import MoEWeights
from kimi_k3.offload import embedding, stages
from kimi_k3.offload.backbone import Backbone
from kimi_k3.offload.batch import Feed, Sequence, Tile, capacity_for, cut
from kimi_k3.offload.blocks import Bind, Block
from kimi_k3.offload.buffers import integers, trim_heap
from kimi_k3.offload.card_backbone import CardBackbone
from kimi_k3.offload.damage import Damage
from kimi_k3.offload.experts import Experts
from kimi_k3.offload.forms import Form, Forms
from kimi_k3.offload.inventory import HEAD_ROWS, Inventory
from kimi_k3.offload.link import Link, Staged
from kimi_k3.offload.mixer import Mixer
from kimi_k3.offload.observer import Observer, reporting
from kimi_k3.offload.plan import Needs, Plan
from kimi_k3.offload.prompts import Placed
from kimi_k3.offload.reader import Reader
from kimi_k3.offload.settings import Settings
from kimi_k3.offload.stats import Traffic
from kimi_k3.offload.workload import Workload, needs_of, plan_for
from kimi_k3.router import Policy, RouterWeights

GUESSED_SHARE = 3 / 8  # of a token's experts; the next router's later guesses are more often wrong than right


class Scheduler:
    def __init__(self, inventory: Inventory, settings: Settings, host_experts: type[Experts] = Experts) -> None:
        self.inventory, self.config = inventory, inventory.config
        self.settings = settings = settings.in_common(inventory.fetch_bytes)
        self.traffic = traffic = Traffic()
        self.observers: list[Observer] = []
        self.preferred: Mapping[int, list[int]] = {}  # for each layer, the experts that fill free slots of its cache
        reader, card = Reader(), settings.card
        bind: Bind = Staged if card else partial(Block.bind, kernels=settings.kernels)
        backbone = Backbone(inventory.backbone, reader, traffic, bind)
        self._backbone = CardBackbone(backbone, Link(card.driver, traffic, settings.kernels)) if card else backbone
        self._experts = Mixer(inventory, settings, reader, traffic, host_experts)
        self._reads_ahead = settings.read_ahead and not card  # there the guesses cost more time than they save
        self.reserved: dict[str, int] = {}  # of the budget, by what else in the process takes it
        self._reader = reader
        self._tiles_per_pass = 1
        self._compiled: set[object] = set()
        self._compiler = ThreadPoolExecutor(1, "kimi-k3-compile")

    def release(self) -> None:
        """Give back the memory of every weight, until the next `arrange`."""
        nothing = Plan(0, self.needs(Workload((), 1, 1, 1, 0)), 1, frozenset(), 0)
        for tier in (self._backbone, self._experts):
            tier.arrange(replace(nothing, card=nothing if self.settings.card else None))

    def plan(self, work: Workload) -> Plan:
        return plan_for(work, self.needs(work), self.settings)

    def needs(self, work: Workload) -> Needs:
        return needs_of(work, self.inventory, self.settings, sum(self.reserved.values()))

    def arrange(self, plan: Plan) -> None:
        """Let go of whatever the plan has no room for. Then read what it pins."""
        self._backbone.arrange(plan)
        self._experts.arrange(plan)
        self._tiles_per_pass = plan.tiles_per_pass
        trim_heap()
        layers = self.config.layers
        with self._working(), reporting(self.observers, "Loading the backbone", layers) as report:
            for index in self._backbone.pin(plan):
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
            state = [self._new_state(n, capacity, dtype) if capacity else None for n in range(self.config.layers)]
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

    def see(self, pictures: list[Placed]) -> dict[str, NDArray[np.float32]]:
        """Pictures' vectors, by digest."""
        if not pictures:
            return {}
        with self._working(), reporting(self.observers, "Reading pictures", pictures[0].vision.layers) as report:
            return embedding.see(self.inventory, pictures, self._reader, self.settings.kernels, self.traffic, report)

    def compile_ahead(self, sequence: Sequence, rows: int) -> None:
        """Compile attention, which takes the longest, for tiles of `rows` rows, on another thread. Once is enough."""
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
            weights = self.inventory.backbone[2 * layer].outline(self.settings.kernels, bool(self.settings.card))
            self._compiler.submit(compile_one, weights, state)

    def reset_traffic(self) -> None:
        for counter in fields(Traffic):
            setattr(self.traffic, counter.name, counter.default)

    def run(self, feeds: list[Feed], again: bool = False) -> None:
        """Advance each feed's sequence, in as few passes as fit. `again` promises another call, or `stop`."""
        tiles = deque(tile for feed in feeds for tile in cut(feed, self.settings.tile_rows))
        while tiles:
            batch = [tiles.popleft() for _ in range(min(self._tiles_per_pass, len(tiles)))]
            self.run_tiles(batch, again=again or bool(tiles))

    def run_tiles(self, tiles: list[Tile], first_layer: int = 0, again: bool = False, divided: bool = False) -> None:
        """One pass over tiles in the caller's order. From a later `first_layer`, they bring their streams.

        Every process gives the same tiles; or, if the pass is `divided`, tiles of its own, perhaps none.
        """
        with self._working():
            self._pass(tiles, again, first_layer, divided)
        if not divided and self.settings.hosts.count > 1:  # or they could go on from different tokens
            digests = [zlib.crc32(np.asarray(tile.stream.total).tobytes()) for tile in tiles]
            self.settings.hosts.agree({"their arithmetic, so their processors are not alike": digests})
        self.traffic.passes += 1
        for tile in tiles:
            tile.sequence.length = tile.stop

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

    def _pass(self, tiles: list[Tile], again: bool, first_layer: int, divided: bool) -> None:
        config, with_logits = self.config, [tile for tile in tiles if tile.logit_rows]
        blocks = range(2 * first_layer, len(self.inventory.backbone) if with_logits else 2 * config.layers)
        self._backbone.begin_pass(blocks, again)
        if first_layer == 0 and tiles:
            embedding.embed(self.inventory, tiles, self.traffic)
        self._damage = Damage(config.layers)
        sweeping = divided or tiles[0].sequence.transient
        task = "Sweeping" if sweeping else "Decoding" if tiles[0].feed.decoding else "Reading the prompt"
        with reporting(self.observers, task, config.layers) as report:
            for layer in range(first_layer, config.layers):
                report(layer)
                if not (tiles := [tile for tile in tiles if not tile.sequence.dropped]) and not divided:
                    self.stop()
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

    def _new_state(self, layer: int, capacity: int, dtype: np.dtype[Any]) -> LayerState:
        return stages.init_layer_state(self.config, layer in self.config.kda_layers, capacity, dtype)

    def _first_state(self, layer: int, feed: Feed) -> LayerState:
        """Of a transient sequence: an empty one, or that with which its parent ended."""
        sequence, parent = feed.sequence, feed.sequence.parent
        if parent is None:
            return self._new_state(layer, capacity_for(sequence.reach or len(feed.ids)), sequence.dtype)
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
