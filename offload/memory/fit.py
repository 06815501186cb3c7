"""Whether a demand fits a machine, and how: the GPU keeps what it can, and the host what it can of the rest."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from kimi_k3.errors import K3Error
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.machine.limits import HEADROOM
from kimi_k3.offload.memory.demand import Demand, WeightSizes
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.memory.plan import COPIES_AHEAD, GPU_BACKBONE_SLOTS, Needs, Plan, plan_least, plan_memory

# Spends the budget of the host or of a GPU, within a limit on the expert cache. None if the budget is too small.
Spend = Callable[[Needs, int, int | None], Plan | None]
# Makes the error for a demand that does not fit, from the sentences that give the minimum and the flag.
Refuse = Callable[[str], K3Error]


def fit(demand: Demand, machine: Machine, spend: Spend = plan_memory) -> Plan | None:
    """The plan, or None if the demand does not fit."""
    outcome = _attempt(demand, machine, spend)
    return outcome if isinstance(outcome, Plan) else None


def require_fit(demand: Demand, machine: Machine, spend: Spend = plan_memory, refuse: Refuse = K3Error) -> Plan:
    """The plan, or an error that says which budget to raise, and how far."""
    outcome = _attempt(demand, machine, spend)
    if isinstance(outcome, Plan):
        return outcome
    # A little more than the minimum, since the process's own size varies between runs.
    gigabytes = math.ceil(outcome.needs.minimum_bytes / 1e7 + 2) / 100
    place, flag = ("on the GPU ", "--device_memory") if outcome.needs.on_gpu else ("", "--memory")
    message = (
        f"A memory budget of {format_size(outcome.budget_bytes)} {place}is too small for this model and input: "
        f"the minimum is {gigabytes:.2f}GB. Raise {flag}."
    )
    others = machine.other_models
    if others.host or others.gpu:
        on_gpu = f", and {format_size(others.gpu)} on the GPU" if others.gpu else ""
        message += f" That is beside what other open models have planned: {format_size(others.host)}{on_gpu}."
        message += " Close them."
    raise refuse(message)


def needs_of(demand: Demand, machine: Machine) -> Needs:
    """As if the host did all the work."""
    weights = demand.weights
    return Needs(
        process_bytes=machine.process_bytes + demand.host_bytes,
        state_bytes=demand.state_bytes,
        result_bytes=demand.result_bytes,
        workspace_bytes=demand.workspace_bytes,
        row_bytes=demand.row_bytes,
        rows=demand.rows,
        least_rows=demand.least_rows,
        early_copies=demand.early_copies,
        saved=demand.saved,
        block_bytes=weights.block_bytes,
        expert_bytes=weights.expert_bytes * machine.devices,
        experts=math.ceil(weights.experts / machine.ranks),
        moe_layers=weights.moe_layers,
        stream_bytes=demand.stream_bytes,
        transit_bytes=demand.transit_bytes,
        required=weights.blocks_for_cpu,
    )


@dataclass(frozen=True)
class _Shortfall:
    """The budget that is too small, and what it would have to hold."""

    needs: Needs
    budget_bytes: int


# Each wave of a large corpus asks about the same few demands, and so does each step of a batch.
@functools.lru_cache(maxsize=4096)
def _attempt(demand: Demand, machine: Machine, spend: Spend) -> Plan | _Shortfall:
    needs = needs_of(demand, machine)
    machine = _left_by_other_models(machine)
    outcome = None
    if demand.wants_spare_slot:
        outcome = _plan_tiers(replace(needs, backbone_slots=needs.backbone_slots + 1), machine, spend)
    if not isinstance(outcome, Plan):
        outcome = _plan_tiers(needs, machine, spend)
    if not (isinstance(outcome, Plan) and outcome.gpu):
        return outcome
    plan = replace(outcome, stacks_experts=_has_room_for_stacks(outcome.gpu, demand.weights))
    has_two_pools = outcome.gpu.needs.on_gpu
    return _with_embedding(plan, demand.weights, machine) if demand.wants_embedding and has_two_pools else plan


def _left_by_other_models(machine: Machine) -> Machine:
    """A default budget is the same share of what they leave as of a free machine."""
    others = machine.other_models
    if not (others.host or others.gpu):
        return machine
    taken_bytes = int(others.host * (1 - HEADROOM)) if machine.is_default_budget else others.host
    gpu = machine.gpu
    if gpu and gpu.budget_bytes is not None:
        gpu = gpu._replace(budget_bytes=max(0, gpu.budget_bytes - others.gpu))
    return replace(machine, budget_bytes=max(0, machine.budget_bytes - taken_bytes), gpu=gpu)


def _has_room_for_stacks(gpu: Plan, weights: WeightSizes) -> bool:
    """There must be room for a prompt too, or the experts would be dropped and loaded again for each request."""
    if weights.stacking_room_bytes is None or gpu.cache_slots < weights.experts:
        return False
    at_rest_bytes = gpu.total_bytes - gpu.needs.workspace_bytes - gpu.needs.least_rows * gpu.needs.row_bytes
    return at_rest_bytes + weights.stacking_room_bytes <= gpu.budget_bytes


def _with_embedding(plan: Plan, weights: WeightSizes, machine: Machine) -> Plan:
    """If nothing else wants the memory. A GPU and its link are idle while rows are read from the disk."""
    is_cache_unused = plan.stacks_experts and not machine.cpu_share
    slots = 0 if is_cache_unused else plan.cache_slots
    with_table = replace(plan, cache_slots=slots, embedding_bytes=weights.embedding_bytes)
    return with_table if with_table.total_bytes <= plan.budget_bytes else plan


def _plan_tier(needs: Needs, budget_bytes: int, cache_limit_bytes: int | None, spend: Spend) -> Plan | _Shortfall:
    return spend(needs, budget_bytes, cache_limit_bytes) or _Shortfall(needs, budget_bytes)


def _plan_tiers(needs: Needs, machine: Machine, spend: Spend) -> Plan | _Shortfall:
    gpu = machine.gpu
    if gpu is None:
        return _plan_tier(needs, machine.budget_bytes, machine.cache_limit_bytes, spend)
    on_gpu = replace(
        needs,
        backbone_slots=GPU_BACKBONE_SLOTS,
        expert_buffers=2 * COPIES_AHEAD + 1,
        expert_bytes=needs.expert_bytes // machine.devices,
        result_bytes=0,
        required=frozenset(),
        barred=needs.required,
    )
    on_host = replace(
        needs,
        state_bytes=0,
        early_copies=needs.early_copies if needs.rows > 1 else 0,  # in decoding they come only from host memory
        workspace_bytes=max(needs.block_bytes) if needs.saved else 0,  # a matrix in a user's own format
        # Embeddings and routes; and for tokens that are decoded again, the terms of the CPU's share.
        row_bytes=needs.row_bytes // (1 if needs.saved else 2 if machine.cpu_share.experts else 8),
    )
    if gpu.budget_bytes is None:
        return _plan_one_pool(on_gpu, on_host, machine, spend)

    on_gpu = replace(on_gpu, process_bytes=gpu.reserved_bytes, on_gpu=True)
    in_place = _plan_tier(on_gpu, gpu.budget_bytes, machine.cache_limit_bytes, spend)
    if isinstance(in_place, Plan):
        in_place = _with_host(in_place, on_host, machine, spend)
    rows_in_place = in_place.rows_per_pass if isinstance(in_place, Plan) else 0
    if rows_in_place == needs.rows or not needs.stream_bytes:
        return in_place
    offloading = _plan_offloading(on_gpu, on_host, gpu.budget_bytes, machine, spend)
    return offloading if offloading and offloading.rows_per_pass > rows_in_place else in_place


def _plan_one_pool(on_gpu: Needs, on_host: Needs, machine: Machine, spend: Spend) -> Plan | _Shortfall:
    """The GPU shares the host's memory. A second copy of anything would be wasted, so the host only reads."""
    largest = max(on_host.block_bytes)
    reading = Plan(machine.budget_bytes, replace(on_host, least_slot_bytes=largest), 0, frozenset(), 0)
    both = replace(on_gpu, process_bytes=reading.total_bytes + largest, row_bytes=on_gpu.row_bytes + on_host.row_bytes)
    pooled = _plan_tier(both, machine.budget_bytes, machine.cache_limit_bytes, spend)
    if not isinstance(pooled, Plan):
        return pooled
    return replace(reading, rows_per_pass=pooled.rows_per_pass, gpu=pooled)


def _with_host(gpu_plan: Plan, on_host: Needs, machine: Machine, spend: Spend) -> Plan | _Shortfall:
    sizes = on_host.block_bytes
    on_host = replace(
        on_host,
        rows=gpu_plan.rows_per_pass,
        block_bytes=tuple(0 if block in gpu_plan.resident else size for block, size in enumerate(sizes)),
        least_slot_bytes=max((sizes[block] for block in gpu_plan.resident), default=0),
    )
    plan = _plan_tier(on_host, machine.budget_bytes, machine.cache_limit_bytes, spend)
    if not isinstance(plan, Plan):
        return plan
    gpu_plan = replace(gpu_plan, rows_per_pass=plan.rows_per_pass)
    return replace(plan, resident=plan.resident - gpu_plan.resident, gpu=gpu_plan)


def _plan_offloading(on_gpu: Needs, on_host: Needs, gpu_bytes: int, machine: Machine, spend: Spend) -> Plan | None:
    """The GPU keeps the fewest weights, and as many streams as it then has room for. The others wait in host memory."""
    on_gpu = replace(
        on_gpu,
        row_bytes=on_gpu.row_bytes - on_gpu.stream_bytes,
        workspace_bytes=on_gpu.workspace_bytes + on_gpu.transit_bytes,
    )
    fullest = spend(on_gpu, gpu_bytes, 0)
    if fullest is None:
        return None
    leanest = replace(plan_least(on_gpu, on_gpu.least_rows), rows_per_pass=fullest.rows_per_pass)
    if not on_host.saved:  # or the host has room for them already
        on_host = replace(on_host, row_bytes=on_host.row_bytes + on_host.stream_bytes)
    plan = _with_host(leanest, on_host, machine, spend)
    if not isinstance(plan, Plan):
        return None
    assert plan.gpu
    stream_room = fullest.budget_bytes - plan.gpu.total_bytes
    return replace(plan, gpu=replace(plan.gpu, budget_bytes=fullest.budget_bytes, stream_room=stream_room))
