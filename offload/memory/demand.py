"""What some work asks of the memory. Demands add up, so each part of the program states only its own."""

from dataclasses import dataclass

from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.machine import Machine


@dataclass(frozen=True)
class WeightSizes:
    block_bytes: tuple[int, ...] = ()  # of the backbone
    expert_bytes: int = 0
    experts: int = 0  # in a layer
    moe_layers: int = 0
    embedding_bytes: int = 0
    blocks_for_cpu: frozenset[int] = frozenset()  # which the CPU multiplies beside a GPU, so the host must keep them
    # What a GPU must have free for a prompt if it holds all the experts in stacks. None if it cannot hold them so.
    stacking_room_bytes: int | None = None


NO_WEIGHTS = WeightSizes()


@dataclass(frozen=True)
class Demand:
    """A sum is both at once, over the same chunks: the bytes add, and a count or a wish is the larger of the two."""

    weights: WeightSizes = NO_WEIGHTS
    host_bytes: int = 0  # that the process holds meanwhile: a library, a draft model, a call's outputs
    result_bytes: int = 0  # also in host memory, and shown with the state
    state_bytes: int = 0  # on the device: the sequences' state, and what is held with it
    workspace_bytes: int = 0  # temporaries of the largest stage
    chunk_bytes: int = 0  # the activations that one chunk keeps during a pass
    stream_bytes: int = 0  # the part of `chunk_bytes` that can wait in host memory
    transit_bytes: int = 0  # what a GPU then needs for streams that come and go
    chunks: int = 1
    least_chunks: int = 1  # that must share a pass
    saved: bool = False  # whether activations are saved between layers, as a sweep's are
    wants_spare_slot: bool = False  # one more buffer for reading the backbone, if it fits
    wants_embedding: bool = False  # the whole table, if a GPU has every other weight

    def __add__(self, other: "Demand") -> "Demand":
        assert self.weights is NO_WEIGHTS or other.weights is NO_WEIGHTS, "A plan is for one model's weights."
        return Demand(
            weights=other.weights if self.weights is NO_WEIGHTS else self.weights,
            host_bytes=self.host_bytes + other.host_bytes,
            result_bytes=self.result_bytes + other.result_bytes,
            state_bytes=self.state_bytes + other.state_bytes,
            workspace_bytes=self.workspace_bytes + other.workspace_bytes,
            chunk_bytes=self.chunk_bytes + other.chunk_bytes,
            stream_bytes=self.stream_bytes + other.stream_bytes,
            transit_bytes=self.transit_bytes + other.transit_bytes,
            chunks=max(self.chunks, other.chunks),
            least_chunks=max(self.least_chunks, other.least_chunks),
            saved=self.saved or other.saved,
            wants_spare_slot=self.wants_spare_slot or other.wants_spare_slot,
            wants_embedding=self.wants_embedding or other.wants_embedding,
        )


NO_DEMAND = Demand()


def weights_demand(index: WeightIndex, machine: Machine) -> Demand:
    """Of a model's weights. Every demand that is fitted includes it."""
    config = index.config
    layers_for_cpu = config.moe_layers if machine.cpu_share.shared and config.moe.shared_experts else ()
    # Stacks are loaded whole, so not if the experts would have to be fetched.
    can_stack = machine.backend.apply_stack and config.moe_layers and machine.ranks == 1 and not index.fetch_bytes
    prompt = pass_demand(index, machine, machine.chunk_rows, config.moe.top_k)
    sizes = WeightSizes(
        block_bytes=tuple(block.capacity for block in index.backbone),
        expert_bytes=index.expert_capacity,
        experts=config.moe.experts,
        moe_layers=len(config.moe_layers),
        embedding_bytes=index.embedding.nbytes,
        blocks_for_cpu=frozenset(2 * layer + 1 for layer in layers_for_cpu),
        stacking_room_bytes=prompt.workspace_bytes + prompt.chunk_bytes if can_stack else None,
    )
    return Demand(weights=sizes)


def pass_demand(index: WeightIndex, machine: Machine, chunk_rows: int, top_k: int) -> Demand:
    """Of the plain model's stages, for chunks of so many rows."""
    config = index.config
    on_gpu = machine.gpu is not None
    stream_bytes = footprint.stream_bytes(config, chunk_rows) if machine.streams_can_wait and chunk_rows > 1 else 0
    return Demand(
        workspace_bytes=machine.backend.workspace_bytes(config, chunk_rows, top_k, index.expert_capacity, on_gpu),
        chunk_bytes=footprint.chunk_bytes(config, chunk_rows, top_k, machine.ranks),
        stream_bytes=stream_bytes,
        transit_bytes=transit_bytes(stream_bytes),
    )


def transit_bytes(stream_bytes: int) -> int:
    """Of the streams that are leaving a GPU, the one that computes and the one that arrives."""
    return (footprint.LEAVING_GROUPS + 2) * stream_bytes
