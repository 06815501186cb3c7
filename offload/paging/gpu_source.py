"""The weights for a GPU: caches on it, in front of the host's, and a link that is kept busy."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from kimi_k3.moe import MoEWeights
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import CHOICES_FOR_ALL, WIDE_CHOICES, Plan
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.experts import Experts
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.gpu_backbone import GPUBackbone
from kimi_k3.offload.paging.gpu_experts import GPUExperts
from kimi_k3.offload.paging.link import Link, Staged
from kimi_k3.offload.paging.reader import Urgency
from kimi_k3.offload.paging.source import Item, LayerSource
from kimi_k3.ops import MLPWeights
from kimi_k3.roundings import Rounded
from kimi_k3.router import RouterWeights


class GPUSource(LayerSource):
    """It prefetches experts only from host memory. From the disk that costs the host more time than it saves."""

    _backbone: GPUBackbone
    experts: list[GPUExperts]

    def __init__(self, index: WeightIndex, settings: Settings, rounded: Rounded) -> None:
        super().__init__(index, settings, rounded)
        assert settings.gpu
        self.link = Link(settings.gpu.driver, self.traffic, self._kernels)
        self._backbone = GPUBackbone(Backbone(index.backbone, self.reader, self.traffic, Staged), self.link)
        self.cache_experts_in(Experts)
        self._expected: int | None = None  # the layer whose experts have all been asked for ahead of its routes
        self._is_single = settings.runs_ahead and settings.parallel.is_one_device  # an NVIDIA GPU
        self._wide: dict[int, list[int]] = {}  # the experts that a layer chose in the latest step, if it was wide
        self._likely: tuple[int, Iterator[int]] | None = None  # those that the current layer has yet to be sent
        self._requested = -1  # the current layer, once its experts have been asked for by their routes
        self._is_reverse = False  # then a layer's routes are known, and its experts requested, long before their turn
        self._shared_on_cpu: dict[int, MoEWeights] = {}
        self.cpu_thread = ThreadPoolExecutor(1, "kimi-k3-cpu")  # which leads the CPU's share

    def cache_experts_in(self, host_cache: type[Experts]) -> None:
        hosts = [host_cache(self.index, self.reader, self.traffic, Staged) for _ in self.settings.devices]
        self.experts = [GPUExperts(host, self.link, self.traffic, self.index.moe_layers) for host in hosts]

    @property
    def held_bytes(self) -> Bytes:
        host = self._host_bytes(self._backbone.host)
        gpu = self._block_bytes(self._backbone.resident) + sum(cache.held_bytes.gpu for cache in self.experts)
        return Bytes(host, gpu) if self.settings.runs_ahead else Bytes(host + gpu)

    def give_way(self, plan: Plan) -> None:
        self._shared_on_cpu = {}
        super().give_way(plan)

    def allows_queuing(self, is_one_small_group: bool) -> bool:
        return self.settings.runs_ahead

    def stop(self) -> None:
        self._wide.clear()
        self._likely = None
        super().stop()

    def close(self) -> None:
        self.cpu_thread.shutdown()
        super().close()

    def begin_pass(self, first_layer: int, with_head: bool, again: bool, with_shared: bool = True) -> None:
        super().begin_pass(first_layer, with_head, again)
        self._expected = None
        self._is_reverse = False
        self._backbone.with_shared = with_shared

    def begin_reverse_pass(self, last_layer: int) -> None:
        super().begin_reverse_pass(last_layer)
        self._expected = self._likely = None
        self._requested = -1
        self._is_reverse = True

    def forget_expected(self) -> None:
        self._expected = None

    def expect_experts(self, layer: int, choices: int) -> None:
        """If nearly all will be chosen, all start for the GPU while the layer attends, behind the backbone's blocks.

        After a wide step of decoding, those that it chose do so while the link has nothing else to carry.
        """
        experts = self.config.moe.experts_in(layer)
        is_wanted = layer in self.index.moe_layers and choices >= CHOICES_FOR_ALL * experts
        self._expected = self._likely = None
        self._requested = -1
        if not (self._is_single and self.settings.read_ahead):
            return
        if is_wanted and not self.index.fetch_bytes:
            self._expected = layer
            self.experts[0].request(layer, range(experts), any_order=False, urgency=Urgency.EXPECTED)
        elif layer in self._wide and not self.stack_of(layer):
            self._likely = layer, iter(self._wide[layer])
            self.experts[0].keep_link_busy(*self._likely)

    def between(self, work: Iterable[Item]) -> Iterator[Item]:
        for item in work:
            yield item
            if self._expected is not None:
                self.experts[0].send_ready(self._expected, self.experts[0].most_ahead)
            elif self._likely:
                self.experts[0].keep_link_busy(*self._likely)
            elif self._requested in self._wide or (self._is_reverse and self._is_single):
                self.experts[0].send_ready(self._requested, self.experts[0].most_ahead)

    def note_chosen(self, layer: int, experts: Iterable[int]) -> None:
        every_choice = list(experts)
        chosen = sorted(set(every_choice))
        self._likely = None
        self._wide.pop(layer, None)
        if self._is_single and chosen and len(every_choice) >= WIDE_CHOICES * len(chosen):
            self._wide[layer] = chosen
        for number, cache in self.on_each_device(self.experts):
            cache.send_early(layer, self.settings.parallel.owned_by(number, chosen))

    def router_for_prefetch(self, layer: int) -> RouterWeights | None:
        """The link is idle from a layer's last expert to the next one's routes, unless the backbone is paged.

        With a share for the CPU, guesses make a token slower, since its sum has to cross the link behind them.
        """
        is_idle = len(self._backbone.resident) == len(self.index.backbone) and not (
            self.experts[0].stacks or self._wide
        )
        if not (self.settings.read_ahead and self._is_single and is_idle and layer in self.index.moe_layers):
            return None
        return None if self.settings.cpu_share.experts else self._backbone.resident[2 * layer + 1].router

    def request_experts(self, layer: int, device: int, wanted: list[int], any_order: bool) -> None:
        self._likely = None
        self._requested = layer
        if layer != self._expected:
            super().request_experts(layer, device, wanted, any_order)

    def stack_of(self, layer: int) -> MLPWeights | None:
        stack = self.experts[0].stacks.get(layer)
        return stack.weights if stack else None

    def shared_on_cpu(self, layer: int) -> LeasedBlock:
        """A mixture that has only its shared experts, in host memory. Ask while the CPU is the default device."""
        kernels = self.settings.cpu_share.kernels
        if layer not in self._shared_on_cpu:
            staged = self._backbone.host.resident[2 * layer + 1]
            shared = staged.block.part(router=None, down=None, norm=None, up=None)
            self._shared_on_cpu[layer] = shared.bind(staged.buffer, kernels)
        return LeasedBlock(self._shared_on_cpu[layer], kernels, self._stored, self._place_of(2 * layer + 1))

    def send_through(self, layer: int) -> None:
        """Start copying the backbone as far as that layer, if there is room."""
        self._backbone.send_through(2 * layer + 1)

    def _preload(self, plan: Plan) -> Iterator[int]:
        for layer in self.index.moe_layers if plan.stacks_experts else ():
            yield layer
            self.experts[0].load_stack(layer, self.config.moe.experts_in(layer), self.config.moe.experts)
        yield from super()._preload(plan)
