"""Which way of dividing a token between a GPU and the CPU is fastest here, from the rates of the link and the cores."""

from dataclasses import dataclass, replace

from kimi_k3.experiments.bench import matmul, rates
from kimi_k3.offload.backends import choose_backend
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.machine.cpu_share import CPUShare
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand, pass_demand, weights_demand
from kimi_k3.offload.memory.fit import fit
from kimi_k3.offload.memory.machine import Machine
from kimi_k3.offload.memory.plan import Plan


@dataclass(frozen=True)
class Way:
    flags: str  # none for the GPU alone
    floor_seconds: float  # of a token whose weights are all in host memory, or on the GPU


def measure_ways(index: WeightIndex, settings: Settings, top_k: int) -> list[Way]:
    """The fastest first. There are none unless one NVIDIA GPU and the CPU both have their kernels."""
    if not (settings.gpu and settings.gpu.driver and settings.parallel.is_one_device and settings.backend.is_tuned):
        return []
    if not (on_cpu := choose_backend("cpu")).is_tuned:
        return []
    link_rate = rates.link_rate(settings.gpu.driver)
    return compare_ways(index, Machine.of(settings), top_k, link_rate, matmul.expert_rate(on_cpu))


def compare_ways(index: WeightIndex, machine: Machine, top_k: int, link_rate: float, cpu_rate: float) -> list[Way]:
    """The link and the cores work at the same time, so the slower sets the floor. A way must fit the budgets."""
    config, sizes = index.config, [block.nbytes for block in index.backbone]
    routed = top_k * len(config.moe_layers) * index.expert_bytes
    shared = shared_bytes(index)

    def floors(plan: Plan, with_shared: bool) -> list[Way]:
        paged = sum(size for block, size in enumerate(sizes) if block not in plan.resident) - shared * with_shared
        missed, ways = routed * (1 - plan.cache_slots / config.moe.experts), []
        for share in (count / top_k for count in range(top_k + 1)):
            seconds = (paged + (1 - share) * missed) / link_rate, (share * routed + shared * with_shared) / cpu_rate
            flags = [f"--cpu_experts {share:.3g}"] * bool(share) + ["--cpu_shared_experts"] * with_shared
            ways.append(Way(" ".join(flags), max(seconds)))
        return ways

    ways = [Way("--device cpu", (sum(sizes) + routed) / cpu_rate)]
    for with_shared in {False, bool(shared)}:
        plan = _fit_a_token(index, replace(machine, cpu_share=CPUShare(shared=with_shared)), top_k)
        if plan and plan.gpu:
            each = floors(plan.gpu, with_shared)
            ways += [min(each, key=lambda way: way.floor_seconds), *each[: not with_shared]]
    return sorted(set(ways), key=lambda way: (way.floor_seconds, len(way.flags)))


def _fit_a_token(index: WeightIndex, machine: Machine, top_k: int) -> Plan | None:
    state = Demand(state_bytes=footprint.state_bytes(index.config, footprint.capacity_for(1)))
    return fit(weights_demand(index, machine) + pass_demand(index, machine, top_k, is_decoding=True) + state, machine)


def shared_bytes(index: WeightIndex) -> int:
    """Of all the shared experts."""
    blocks = (index.backbone[2 * layer + 1] for layer in index.config.moe_layers)
    return sum(block.nbytes - block.without_shared.nbytes for block in blocks)


def describe_ways(ways: list[Way]) -> str:
    return "; ".join(f"{way.flags or 'the GPU alone'}: {way.floor_seconds:.2g} s" for way in ways)
