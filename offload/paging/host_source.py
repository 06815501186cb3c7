"""The weights for the CPU, which multiplies straight from the buffers that the disk has filled."""

from functools import partial

from kimi_k3.offload.checkpoint.blocks import Block, Packed
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.buffers import Buffer, share
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import EXPERT_BUFFERS
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.experts import Experts
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.roundings import Rounded
from kimi_k3.router import RouterWeights


class HostSource(LayerSource):
    _backbone: Backbone

    def __init__(self, index: WeightIndex, settings: Settings, rounded: Rounded) -> None:
        super().__init__(index, settings, rounded)
        self._backbone = Backbone(index.backbone, self.reader, self.traffic, partial(Block.bind, kernels=self._kernels))
        self.cache_experts_in(Experts)

    def cache_experts_in(self, host_cache: type[Experts]) -> None:
        kernels = self._kernels

        def bind(block: Block, buffer: Buffer) -> Packed:
            return block.pack(share(buffer[: block.capacity]), kernels)

        self.experts = [host_cache(self.index, self.reader, self.traffic, bind) for _ in self.settings.devices]

    @property
    def held_bytes(self) -> Bytes:
        return Bytes(self._host_bytes(self._backbone))

    def allows_queuing(self, is_one_small_group: bool) -> bool:
        """Queued stages must hold little memory, and no buffer that is about to be reused."""
        return is_one_small_group and len(self._backbone.resident) == len(self.index.backbone)

    def router_for_prefetch(self, layer: int) -> RouterWeights | None:
        """If the router is not resident, the backbone keeps the disk busy; but not while many rows attend."""
        if not self.settings.read_ahead or layer not in self.index.moe_layers or self.experts[0].is_full(layer):
            return None
        has_spare_buffers = self.experts[0].buffers > EXPERT_BUFFERS
        mixture = (self._backbone.peek if has_spare_buffers else self._backbone.resident.get)(2 * layer + 1)
        return mixture and mixture.router
