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
    """A sum is both at once, over the same rows: the bytes add, and a count or a wish is the larger of the two."""

    weights: WeightSizes = NO_WEIGHTS
    host_bytes: int = 0  # that the process holds meanwhile: a library, a draft model, a call's outputs
    result_bytes: int = 0  # also in host memory, and shown with the state
    state_bytes: int = 0  # on the device: the sequences' state, and what is held with it
    workspace_bytes: int = 0  # temporaries of the largest stage
    row_bytes: int = 0  # the activations that one row keeps during a pass
    stream_bytes: int = 0  # the part of `row_bytes` that can wait in host memory
    transit_bytes: int = 0  # what a GPU then needs for streams that come and go
    rows: int = 1  # as they are packed, with the padding of their groups
    least_rows: int = 1  # that must share a pass
    early_copies: int = 0  # experts that could cross the link, or be read for the CPU, while a layer attends
    saved: bool = False  # whether activations are saved between layers, as a sweep's are
    wants_spare_slot: bool = False  # one more buffer for reading the backbone, if it fits
    wants_embedding: bool = False  # the whole table, if a GPU's host has memory to spare

    def __add__(self, other: "Demand") -> "Demand":
        assert self.weights is NO_WEIGHTS or other.weights is NO_WEIGHTS, "A plan is for one model's weights."
        return Demand(
            weights=other.weights if self.weights is NO_WEIGHTS else self.weights,
            host_bytes=self.host_bytes + other.host_bytes,
            result_bytes=self.result_bytes + other.result_bytes,
            state_bytes=self.state_bytes + other.state_bytes,
            workspace_bytes=self.workspace_bytes + other.workspace_bytes,
            row_bytes=self.row_bytes + other.row_bytes,
            stream_bytes=self.stream_bytes + other.stream_bytes,
            transit_bytes=self.transit_bytes + other.transit_bytes,
            rows=max(self.rows, other.rows),
            least_rows=max(self.least_rows, other.least_rows),
            early_copies=max(self.early_copies, other.early_copies),
            saved=self.saved or other.saved,
            wants_spare_slot=self.wants_spare_slot or other.wants_spare_slot,
            wants_embedding=self.wants_embedding or other.wants_embedding,
        )


NO_DEMAND = Demand()


def weights_demand(index: WeightIndex, machine: Machine) -> Demand:
    """Of a model's weights. Every demand that is fitted includes it."""
    config = index.config
    layers_for_cpu = index.moe_layers if machine.cpu_share.shared and config.moe.shared_experts else ()
    # Stacks are loaded whole, so not if the experts would have to be fetched.
    can_stack = machine.backend.apply_stack and index.moe_layers and machine.ranks == 1 and not index.fetch_bytes
    prompt = pass_demand(index, machine, config.moe.top_k)
    sizes = WeightSizes(
        block_bytes=tuple(block.capacity for block in index.backbone),
        expert_bytes=index.expert_capacity,
        experts=config.moe.experts,
        moe_layers=len(index.moe_layers),
        embedding_bytes=index.embedding.nbytes,
        blocks_for_cpu=frozenset(2 * layer + 1 for layer in layers_for_cpu),
        stacking_room_bytes=prompt.workspace_bytes + prompt.rows * prompt.row_bytes if can_stack else None,
    )
    return Demand(weights=sizes)


def pass_demand(index: WeightIndex, machine: Machine, top_k: int, is_decoding: bool = False) -> Demand:
    """Of the plain model's stages, and of the rows of one chunk. Work that has more adds their number."""
    config = index.config
    on_gpu = machine.gpu is not None
    group_rows = 1 if is_decoding else machine.packing().sizes[-1]
    workspace_bytes = machine.backend.workspace_bytes(config, group_rows, top_k, index.expert_capacity, on_gpu)
    if is_decoding:
        return Demand(workspace_bytes=workspace_bytes, row_bytes=footprint.token_bytes(config, top_k, machine.ranks))
    stream_bytes = footprint.stream_bytes(config, 1) if machine.can_offload else 0
    return Demand(
        workspace_bytes=workspace_bytes,
        row_bytes=footprint.row_bytes(config, top_k, machine.ranks),
        stream_bytes=stream_bytes,
        transit_bytes=transit_bytes(machine, stream_bytes),
        rows=machine.chunk_rows,
        least_rows=machine.chunk_rows,
    )


def transit_bytes(machine: Machine, stream_bytes: int) -> int:
    """Of the groups' streams that are leaving a GPU, the one that computes and the one that arrives."""
    return (footprint.LEAVING_GROUPS + 2) * machine.packing().sizes[-1] * stream_bytes
