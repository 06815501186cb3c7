"""From the size of a batch to the memory that it needs, and so to a plan for the host and any GPU."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.limits import HEADROOM
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.claims import Bytes
from kimi_k3.offload.memory.plan import COPIES_AHEAD, GPU_BACKBONE_SLOTS, Needs, Plan, plan_memory

Spend = Callable[[Needs, int, int | None], Plan]


@dataclass(frozen=True)
class Workload:
    capacities: tuple[int, ...]  # of each sequence
    chunks: int
    chunk_rows: int
    top_k: int
    result_bytes: int = 0  # in host memory
    held_bytes: int = 0  # on the device, beside the sequences' state
    decoding_rows: int = 1
    row_bytes: int = 0  # that captures add to each row of a chunk


class Planner:
    def __init__(self, index: WeightIndex, settings: Settings) -> None:
        self.index, self.settings = index, settings
        self.reserved: dict[str, int] = {}  # host memory that other parts of this model take, by their names
        self.other_models = Bytes()  # what the other open models have planned

    def needs(self, work: Workload) -> Needs:
        config, settings = self.index.config, self.settings
        workspace = settings.backend.workspace_bytes(
            config, work.chunk_rows, work.top_k, self.index.expert_capacity, bool(settings.gpu)
        )
        is_movable = settings.runs_ahead and len(settings.devices) == 1 and work.chunk_rows > 1
        stream_bytes = footprint.stream_bytes(config, work.chunk_rows) * is_movable
        for_cpu = config.moe_layers if settings.cpu_share.shared and config.moe.shared_experts else ()
        return Needs(
            process_bytes=settings.process_bytes + sum(self.reserved.values()),
            state_bytes=sum(footprint.state_bytes(config, capacity) for capacity in work.capacities) + work.held_bytes,
            result_bytes=work.result_bytes,
            workspace_bytes=workspace,
            chunk_bytes=footprint.chunk_bytes(config, work.chunk_rows, work.top_k, settings.parallel.count)
            + work.chunk_rows * work.row_bytes,
            chunks=work.chunks,
            block_bytes=tuple(block.capacity for block in self.index.backbone),
            expert_bytes=self.index.expert_capacity * len(settings.devices),
            experts=-(-config.moe.experts // settings.parallel.count),
            moe_layers=len(config.moe_layers),
            stream_bytes=stream_bytes,
            transit_bytes=(footprint.LEAVING_GROUPS + 2) * stream_bytes,
            required=frozenset(2 * layer + 1 for layer in for_cpu),
        )

    def plan(self, work: Workload) -> Plan:
        """Several decoding rows get one more read slot if it fits, or the disk would idle while they attend."""
        needs = self.needs(work)
        if work.decoding_rows > 1:
            with contextlib.suppress(K3Error):
                return self._with_embedding(self.spend(replace(needs, backbone_slots=needs.backbone_slots + 1)))
        return self._with_embedding(self.spend(needs))

    def spend(self, needs: Needs, how: Spend = plan_memory) -> Plan:
        """Plan within what the other models leave. A default budget is the same share of that as of a free machine."""
        settings, (host_bytes, gpu_bytes), gpu = self.settings, self.other_models, self.settings.gpu
        if not (host_bytes or gpu_bytes):
            return plan_tiers(needs, settings, how)
        taken = int(host_bytes * (1 - HEADROOM * settings.is_default_budget))
        if gpu and gpu.budget_bytes is not None:
            gpu = replace(gpu, budget_bytes=max(0, gpu.budget_bytes - gpu_bytes))
        try:
            left = max(0, settings.budget_bytes - taken)
            return plan_tiers(needs, replace(settings, budget_bytes=left, gpu=gpu), how)
        except K3Error as error:
            sizes = format_size(host_bytes) + f", and {format_size(gpu_bytes)} on the GPU" * bool(gpu_bytes)
            raise K3Error(
                f"{error} That is beside what other open models have planned: {sizes}. Close them."
            ) from error

    def claim(self, plan: Plan) -> Bytes:
        """What a plan takes beyond the process itself, which all models share."""
        process_bytes, gpu = self.settings.process_bytes, plan.gpu
        if gpu and gpu.needs.on_gpu:
            return Bytes(plan.total_bytes - process_bytes, gpu.total_bytes - gpu.needs.process_bytes)
        return Bytes((gpu or plan).total_bytes - process_bytes)

    def _with_embedding(self, plan: Plan) -> Plan:
        """Where a GPU has every other weight, reading a token's row from the disk would be much of its time."""
        if not stacks_experts(plan, self.index, self.settings):
            return plan
        slots = plan.cache_slots if self.settings.cpu_share else 0  # only the CPU would use the host's cache
        lean = replace(plan, cache_slots=slots, embedding_bytes=self.index.embedding.nbytes)
        return lean if lean.total_bytes <= plan.budget_bytes else plan


def stacks_experts(plan: Plan, index: WeightIndex, settings: Settings) -> bool:
    """If one GPU has room for every expert, they are all loaded at once, unless they would have to be fetched."""
    config, gpu = index.config, plan.gpu
    if not settings.backend.apply_stack:
        return False
    if not (gpu and config.moe_layers and gpu.cache_slots == config.moe.experts) or index.fetch_bytes:
        return False
    # There must be room for a prompt too, or they would be dropped and loaded again for each request.
    prompt = Planner(index, settings).needs(Workload((), 1, settings.chunk_rows, config.moe.top_k))
    extra = prompt.workspace_bytes + prompt.chunk_bytes - gpu.needs.workspace_bytes - gpu.needs.chunk_bytes
    return gpu.total_bytes + extra <= gpu.budget_bytes and settings.parallel.count == 1


def plan_tiers(needs: Needs, settings: Settings, spend: Spend = plan_memory) -> Plan:
    """The GPU keeps what it can, the host what it can of the rest, and the disk has all."""
    budget, cache_limit, gpu = settings.budget_bytes, settings.cache_limit_bytes, settings.gpu
    if gpu is None:
        return spend(needs, budget, cache_limit)
    largest = max(needs.block_bytes)
    on_gpu = replace(needs, backbone_slots=GPU_BACKBONE_SLOTS, expert_buffers=2 * COPIES_AHEAD + 1, result_bytes=0)
    on_gpu = replace(
        on_gpu, expert_bytes=needs.expert_bytes // len(settings.devices), required=frozenset(), barred=needs.required
    )
    on_host = replace(
        needs,
        state_bytes=0,
        workspace_bytes=largest if needs.saved else 0,  # a matrix being rounded
        chunk_bytes=needs.chunk_bytes if needs.saved else needs.chunk_bytes // 8,  # embeddings and routes
    )
    if gpu.budget_bytes is None:  # one pool: a second copy of anything would be wasted
        reading = Plan(budget, replace(on_host, least_slot_bytes=largest), 0, frozenset(), 0)
        process_bytes, chunk_bytes = reading.total_bytes + largest, needs.chunk_bytes + on_host.chunk_bytes
        pooled = spend(replace(on_gpu, process_bytes=process_bytes, chunk_bytes=chunk_bytes), budget, cache_limit)
        return replace(reading, chunks_per_pass=pooled.chunks_per_pass, gpu=pooled)

    on_gpu = replace(on_gpu, process_bytes=gpu.reserved_bytes, on_gpu=True)

    def in_place() -> Plan:
        return _with_host(spend(on_gpu, gpu.budget_bytes or 0, cache_limit), on_host, settings, spend)

    plan = None
    with contextlib.suppress(K3Error):
        if (plan := in_place()).chunks_per_pass == needs.chunks:
            return plan
    with contextlib.suppress(K3Error):
        offloaded = _offloading(on_gpu, on_host, settings, spend) if needs.stream_bytes else None
        if offloaded and (not plan or offloaded.chunks_per_pass > plan.chunks_per_pass):
            return offloaded
    return plan or in_place()


def _with_host(kept: Plan, on_host: Needs, settings: Settings, spend: Spend) -> Plan:
    """Given the GPU's part of a plan."""
    sizes = on_host.block_bytes
    on_host = replace(
        on_host,
        chunks=kept.chunks_per_pass,
        block_bytes=tuple(0 if block in kept.resident else size for block, size in enumerate(sizes)),
        least_slot_bytes=max((sizes[block] for block in kept.resident), default=0),
    )
    plan = spend(on_host, settings.budget_bytes, settings.cache_limit_bytes)
    return replace(
        plan, resident=plan.resident - kept.resident, gpu=replace(kept, chunks_per_pass=plan.chunks_per_pass)
    )


def _offloading(on_gpu: Needs, on_host: Needs, settings: Settings, spend: Spend) -> Plan:
    """The GPU keeps the fewest weights, and as many streams as it then has room for. The others wait in host memory."""
    assert settings.gpu and settings.gpu.budget_bytes is not None
    staying, workspace = on_gpu.chunk_bytes - on_gpu.stream_bytes, on_gpu.workspace_bytes + on_gpu.transit_bytes
    on_gpu = replace(on_gpu, chunk_bytes=staying, workspace_bytes=workspace)
    most = spend(on_gpu, settings.gpu.budget_bytes, 0)
    lean = replace(plan_memory(on_gpu, on_gpu.minimum_bytes, 0), chunks_per_pass=most.chunks_per_pass)
    on_host = replace(on_host, chunk_bytes=on_host.chunk_bytes + on_host.stream_bytes * (not on_host.saved))
    plan = _with_host(lean, on_host, settings, spend)
    assert plan.gpu
    room = most.budget_bytes - plan.gpu.total_bytes
    return replace(plan, gpu=replace(plan.gpu, budget_bytes=most.budget_bytes, stream_room=room))
