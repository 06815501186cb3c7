"""All the weights of a model as a pass asks for them, wherever the memory plan has put them."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from kimi_k3.attnres import TapWeights
from kimi_k3.kernels import Kernels, Matrix, with_kernels
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import drop_shared, trim_heap
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import Needs, Plan
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.embedding import Embedding
from kimi_k3.offload.paging.experts import Experts
from kimi_k3.offload.paging.forms import LeasedBlock, LightForms, Place, WholeHead
from kimi_k3.offload.paging.gpu_backbone import GPUBackbone
from kimi_k3.offload.paging.reader import Reader
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.ops import MLPWeights
from kimi_k3.roundings import Rounded
from kimi_k3.router import RouterWeights
from kimi_k3.weight_changes import WeightChanges

Item = TypeVar("Item")
Lease = contextlib.AbstractContextManager[LeasedBlock]

_NO_WEIGHTS = Plan(0, Needs(0, 0, 0, 0, 0, (), 0, 0, 0), 1, frozenset(), 0)


class LayerSource(ABC):
    """A pass leases the backbone's blocks in order, two at most at a time.

    Every computation on one must have finished when its lease ends.
    `HostSource` serves the CPU, and `GPUSource` a device that weights are copied to.
    """

    _backbone: Backbone | GPUBackbone
    experts: list[Any]  # each device's cache

    def __init__(self, index: WeightIndex, settings: Settings, rounded: Rounded) -> None:
        """`rounded` is what `index` has rounded already."""
        self.index = index
        self.config = index.config
        self.settings = settings
        self.traffic = Traffic()
        self.reader = Reader(self.traffic, settings.idle_cores)
        self.embedding = Embedding(index.embedding, self.traffic)
        self.preferred: Mapping[int, list[int]] = {}  # for each layer, the experts that fill free slots of its cache
        self._stored = WeightChanges(rounded)
        self._kernels = settings.backend.decoding_kernels  # so that decoding need not convert a block
        self._whole_head = WholeHead(partial(_read_head, index, self._kernels))
        self._light_forms: dict[int, LightForms] = {}  # of resident blocks, so that no decoding step makes them again

    @abstractmethod
    def cache_experts_in(self, host_cache: type[Experts]) -> None:
        """Give each device an empty expert cache, whose part in host memory is of this kind."""

    @property
    @abstractmethod
    def held_bytes(self) -> Bytes:
        """The memory that the resident blocks, the cached experts and the embedding take now."""

    @abstractmethod
    def allows_queuing(self, is_one_small_group: bool) -> bool:
        """Whether stages may be queued without waiting for the ones before."""

    def on_each_device(self, items: Sequence[Item]) -> Iterator[tuple[int, Item]]:
        """Number the items, one for each device, and make each one's device the default while it is handled."""
        yield 0, items[0]  # the runner has made the first one the default
        for number, item in enumerate(items[1:], 1):
            with jax.default_device(self.settings.devices[number]):
                yield number, item

    def arrange(self, plan: Plan, terminal: Terminal) -> None:
        """Give way, and then read what the plan keeps resident."""
        self.give_way(plan)
        with terminal.task("Loading the backbone", self.index.layers) as report:
            for block in self._backbone.load_resident(plan):
                report(min(block // 2, self.index.layers - 1))
        with terminal.task("Preloading experts", self.index.layers) as report:
            for layer in self._preload(plan):
                report(layer)

    def give_way(self, plan: Plan) -> None:
        """Let go of whatever the plan has no room for."""
        self._light_forms.clear()
        for tier in (self._backbone, *self.experts):
            tier.arrange(plan)
        self._whole_head.clear()
        trim_heap()
        self.embedding.keep(bool(plan.embedding_bytes))

    def release(self) -> None:
        """Give back the memory of every weight, until the next `arrange`."""
        self.give_way(replace(_NO_WEIGHTS, gpu=_NO_WEIGHTS))
        drop_shared()

    def close(self) -> None:
        """Also end the threads."""
        self.release()
        self.reader.close()
        self.embedding.close()

    def stop(self) -> None:
        """End every read that is under way."""
        for tier in (*self.experts, self._backbone):
            tier.stop()

    def begin_pass(self, first_layer: int, with_head: bool, again: bool, with_shared: bool = True) -> None:
        """Start reading the backbone. With `again`, the reads go on into a next pass that the caller promises.

        `with_shared` is whether the device will apply the shared experts.
        """
        stop = len(self.index.backbone) if with_head else 2 * self.index.layers
        self._backbone.begin_pass(range(2 * first_layer, stop), again)

    def begin_head(self, times: int = 1) -> None:
        """Start reading the head alone, so many times over."""
        self._backbone.begin_pass([*range(2 * self.config.layers + 1, len(self.index.backbone))] * times, again=False)

    def begin_reverse_pass(self, last_layer: int) -> None:
        """Start reading each layer's halves, from the top layer down to `last_layer`."""
        layers = reversed(range(last_layer, self.config.layers))
        self._backbone.begin_pass([2 * layer + half for layer in layers for half in (0, 1)], again=False)

    def attention(self, layer: int) -> Lease:
        return self._lease(2 * layer)

    def feed_forward(self, layer: int) -> Lease:
        return self._lease(2 * layer + 1)

    def final_norm(self) -> Lease:
        return self._lease(2 * self.config.layers)

    def head(self, slice_number: int) -> Lease:
        return self._lease(2 * self.config.layers + 1 + slice_number)

    @functools.cached_property
    def final_weights(self) -> TapWeights:
        """The three vectors of `final_norm`, on the host, for use at any time."""
        tensors = self.index.backbone[2 * self.config.layers].tree
        return jax.tree.map(lambda tensor: tensor.read().astype(np.float32), tensors)

    def request_experts(self, layer: int, device: int, wanted: list[int], any_order: bool) -> None:
        """Start bringing in one device's experts, given from the least recent to the most."""
        self.experts[device].request(layer, wanted, any_order)

    # A pass tells its source what it knows as early as it can. A source uses what gains it time, and no result changes.

    def expect_experts(self, layer: int, choices: int) -> None:  # noqa: B027
        """Before a layer attends: its tokens will make so many choices among all its experts."""

    def forget_expected(self) -> None:  # noqa: B027
        """Before a layer's experts are requested a second time."""

    def note_chosen(self, layer: int, experts: Iterable[int]) -> None:  # noqa: B027
        """In decoding, as soon as the routes are known."""

    def between(self, work: Iterable[Item]) -> Iterable[Item]:
        """The same items. The source may move weights after each."""
        return work

    def router_for_prefetch(self, layer: int) -> RouterWeights | None:
        """The layer's router, if it is worth while to guess the layer's experts and `prefetch` them."""
        return None

    def prefetch(self, layer: int, likely: list[int]) -> None:
        for number, cache in enumerate(self.experts):
            cache.prefetch(layer, self.settings.parallel.owned_by(number, likely))

    def stack_of(self, layer: int) -> MLPWeights | None:
        """All the layer's routed experts, if the device has them in one stack."""
        return None

    def count_stack_hits(self, counts: list[Array]) -> None:
        """Of experts that were found in a stack, by routes that the host has not read."""
        hits = int(sum(self.settings.fetch(counts))) if counts else 0
        self.traffic.expert_hits += hits
        self.traffic.expert_card_hits += hits

    def _preload(self, plan: Plan) -> Iterator[int]:
        """Yields each layer before it fills its caches."""
        for layer, best in self.preferred.items():
            yield layer
            for number, cache in self.on_each_device(self.experts):
                cache.preload(layer, self.settings.parallel.owned_by(number, best))

    def _host_bytes(self, backbone: Backbone) -> int:
        embedding = 0 if self.embedding.resident is None else self.embedding.resident.nbytes
        return self._block_bytes(backbone.resident) + embedding + sum(cache.held_bytes.host for cache in self.experts)

    def _block_bytes(self, blocks: Iterable[int]) -> int:
        return sum(self.index.backbone[block].nbytes for block in blocks)

    @contextlib.contextmanager
    def _lease(self, number: int) -> Iterator[LeasedBlock]:
        with self._backbone.take(number) as weights:
            earlier = self._light_forms.pop(number, None)
            yield (block := LeasedBlock(weights, self._kernels, self._stored, self._place_of(number), earlier))
            if weights is self._backbone.resident.get(number):
                self._light_forms[number] = block.light_forms
            block.clear()

    def _place_of(self, number: int) -> Place:
        starts, head_slice = self.index.head_starts, number - 2 * self.config.layers - 1
        if head_slice < 0:
            return Place(self.config, *divmod(number, 2))
        return Place(self.config, self.config.layers, 0, starts[head_slice], self._whole_head if starts[1:] else None)


def _read_head(index: WeightIndex, kernels: Kernels) -> Matrix:
    return with_kernels(index.read_matrix(index.schema.head), kernels)
