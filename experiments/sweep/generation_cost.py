"""What generating will read, move and compute, in batches as large as the memory holds. No weight is needed."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.estimate import Cost, Costs, Phase, Work, product_rate
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.generation.budget import Budget, Workload
from kimi_k3.offload.generation.openings import with_openings
from kimi_k3.offload.generation.request import Request
from kimi_k3.offload.machine.backend import DECODING_STACKS
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.plan import Plan

# On a CPU. Decoding a weight takes as long as multiplying it by some rows.
BACKBONE_DECODING_ROWS = 4
EXPERT_DECODING_ROWS = 2
GROUP_SECONDS = 0.0008  # to call a layer's stages for a group
SEQUENCE_SECONDS = 0.000025  # and for each of its states, spare ones too
STATE_RATE = 2e9  # the bytes of state that one core attends to in a second
TOKEN_SECONDS = 0.00006  # to take a token, and to read it
NUCLEUS_SECONDS = 1.8e-7  # to sort the vocabulary, for each of its tokens
# Beside an NVIDIA GPU, as measured on an H200 with 16 cores.
GPU_GROUP_SECONDS = 0.0043  # for a group and a layer, where nothing has to cross the link
LINK_IDLE_SECONDS = 0.0019  # likewise, of the time in which the link stands still
LINK_SLOWNESS = 1.05
CPU_IDLE_SECONDS = 0.008  # for a layer, beside its groups' time, in which the CPU's share waits for the routes
CORE_FLOPS = 53e9


class GenerationCost(NamedTuple):
    batch: int  # the most sequences at once
    in_host: int  # of those, whose state waits in host memory
    steps: int
    tokens: int
    link_bytes: int  # weights, and states in both directions
    step: Cost  # of a full batch
    whole: Cost


class _Step(NamedTuple):
    phases: tuple[Phase, ...]
    link_bytes: float


def generation_cost(runtime: Runtime, budget: Budget, requests: list[Request], expected_tokens: int) -> GenerationCost:
    """If each request comes to `expected_tokens`, or to its limit. Routes are taken to be even and unrelated."""
    costs = _GenerationCosts(runtime, budget, requests, expected_tokens)
    queue = with_openings([replace(request) for request in requests], runtime.settings.chunk_rows)
    batches = list(costs.batches())
    phases = list(costs.of_prompts(queue, batches).phases)
    steps = link_bytes = 0.0
    for batch in batches:
        # A step has the sequences that have not ended. The first token comes with the prompt.
        lengths = sorted({0, *(costs.new_tokens(request) - 1 for request in batch)})
        ends = np.quantile(lengths, np.linspace(0, 1, min(len(lengths), 9)), method="nearest").tolist()
        for start, stop in pairwise(ends):
            step = costs.of_step([request for request in batch if costs.new_tokens(request) > (start + stop + 1) / 2])
            count = stop - start
            phases += [Phase(count * phase.disk_bytes, count * phase.compute_seconds) for phase in step.phases]
            steps += count
            link_bytes += count * step.link_bytes
    fullest = max(batches, key=len)
    return GenerationCost(
        batch=len(fullest),
        in_host=costs.workload(fullest).in_host,
        steps=int(steps) + len(batches),
        tokens=sum(map(costs.new_tokens, requests)),
        link_bytes=round(link_bytes),
        step=Cost(0, costs.of_step(fullest).phases, 1.0),
        whole=Cost(0, tuple(phases), 1.0),
    )


class _GenerationCosts:
    def __init__(self, runtime: Runtime, budget: Budget, requests: list[Request], expected_tokens: int) -> None:
        self._runtime = runtime
        self._budget = budget
        self._requests = requests
        self._expected_tokens = expected_tokens
        self._specs = list({id(request.spec): request.spec for request in requests}.values())
        self._arms = {id(spec): number for number, spec in enumerate(self._specs)}
        self._top_k = max(spec.top_k for spec in self._specs)
        config = runtime.config
        self._costs = Costs(runtime.runner, [Arm("", spec.layered(config)) for spec in self._specs])

    def new_tokens(self, request: Request) -> int:
        return max(1, min(request.max_tokens, self._expected_tokens) - len(request.token_ids))

    def workload(self, batch: list[Request]) -> Workload:
        return self._budget.decoding(self._capacities(batch), self._top_k)

    def batches(self) -> Iterator[list[Request]]:
        """Each as large as fits when its sequences are at their longest."""
        left = self._requests

        def is_too_many(count: int) -> bool:
            return not self._budget.admit(self._budget.reading(self._capacities(left[:count]), 1, self._top_k))

        while left:
            count = 1 + bisect.bisect_left(range(2, len(left) + 1), True, key=is_too_many)
            yield left[:count]
            left = left[count:]

    def of_prompts(self, queue: list[Request], batches: list[list[Request]]) -> Cost:
        """With any stored tokens. A batch's prompts share their passes, of which each opening may add one."""
        lengths: list[list[int]] = [[] for _ in self._specs]
        for request in queue:
            if tokens := request.length - (request.opening.length if request.opening else 0):
                lengths[self._arms[id(request.spec)]].append(tokens)
        layers = list(range(self._runtime.config.layers))
        rows = sum(map(sum, lengths))
        half_full = self._capacities(batches[0][: (len(batches[0]) + 1) // 2])
        plan = self._budget.require_fit(self._budget.reading(half_full, max(2, rows // len(batches)), self._top_k))
        passes = max(len(batches), math.ceil(rows / plan.rows_per_pass)) + any(request.opens for request in queue)
        arithmetic = self._costs.of(Work(of_arm, {arm: layers}, 1) for arm, of_arm in enumerate(lengths) if of_arm)
        chosen = self._costs.experts_chosen(np.array(list(map(sum, lengths))) @ self._costs.ks / passes)
        sizes = np.array(self._off_host(plan, chosen), float)
        if sizes.size > len(arithmetic.phases):
            sizes = sizes.sum(keepdims=True)
        reading = zip((passes * sizes).tolist(), arithmetic.phases, strict=True)
        crossing = passes * self._off_gpu(plan, chosen) / self._link_rate
        phases = [Phase(round(size), max(phase.compute_seconds, crossing)) for size, phase in reading]
        return Cost(0, (Phase(self._loaded_bytes(plan), 0.0), *phases), 1.0)

    def of_step(self, batch: list[Request]) -> _Step:
        work = self.workload(batch)
        plan = self._budget.require_fit(work)
        choices = self._costs.ks[[self._arms[id(request.spec)] for request in batch]].sum(axis=0)
        chosen = self._costs.experts_chosen(choices)
        backbone_bytes, expert_bytes = map(round, self._off_host(plan, chosen))
        groups = math.ceil(len(batch) / DECODING_STACKS[-1])
        if self._runtime.settings.runs_ahead:
            seconds, link_bytes = self._on_gpu(batch, work, plan, choices)
            return _Step((Phase(backbone_bytes + expert_bytes, seconds),), link_bytes)
        config, settings = self._runtime.config, self._runtime.settings
        spec = batch[0].spec
        rate = product_rate(settings, spec.backend.decoding_kernels, spec.dtype.name, DECODING_STACKS[-1])
        of_backbone = 2 * (len(batch) + BACKBONE_DECODING_ROWS * groups) * self._costs.backbone_weights / rate
        rows = spec.backend.packing(1, 1).rows_for([1] * len(batch))
        calls = config.layers * (groups * GROUP_SECONDS + rows * SEQUENCE_SECONDS)
        attending = self._states_bytes(batch) / STATE_RATE / settings.threads
        nuclei = sum(request.sampling.temperature > 0 and request.sampling.top_p < 1 for request in batch)
        sampling = len(batch) * TOKEN_SECONDS + nuclei * config.vocabulary * NUCLEUS_SECONDS
        first = Phase(backbone_bytes, of_backbone + calls + attending + sampling)
        return _Step((first, Phase(expert_bytes, self._expert_flops(choices, chosen) / rate)), 0)

    def _on_gpu(self, batch: list[Request], work: Workload, plan: Plan, choices: np.ndarray) -> tuple[float, float]:
        """The seconds of the slowest of the host's thread, the link and the CPU's share; and the link's bytes."""
        config, share = self._runtime.config, batch[0].spec.cpu_in_decoding
        turns = config.layers * math.ceil(len(batch) / DECODING_STACKS[-1])
        for_gpu = (1 - share.experts) * self._costs.experts_chosen(choices)
        for_cpu = share.experts * self._costs.experts_chosen(choices)
        if not share.is_by_number:  # each engine needs nearly every expert of a large batch
            for_gpu, for_cpu = (
                self._costs.experts_chosen(part * choices) for part in (1 - share.experts, share.experts)
            )
        weight_bytes = self._off_gpu(plan, for_gpu)
        waiting = batch[work.on_device :]
        coming_bytes = self._states_bytes(waiting)
        leaving_bytes = len(waiting) * footprint.state_bytes(config, 0)
        of_host = turns * GPU_GROUP_SECONDS
        of_link = LINK_SLOWNESS * (weight_bytes + coming_bytes) / self._link_rate + turns * LINK_IDLE_SECONDS
        of_cpu = 0.0
        if share.experts:
            idle = max(of_host, coming_bytes / self._link_rate + turns * LINK_IDLE_SECONDS / 2)
            arithmetic = self._expert_flops(share.experts * choices, for_cpu) / (
                CORE_FLOPS * self._runtime.settings.threads
            )
            of_cpu = idle + len(config.moe_layers) * CPU_IDLE_SECONDS + arithmetic
        return max(of_host, of_link, of_cpu), weight_bytes + coming_bytes + leaving_bytes

    def _expert_flops(self, choices: np.ndarray, chosen: np.ndarray) -> float:
        """On the CPU, with the decoding of their weights."""
        return 2 * float((choices + EXPERT_DECODING_ROWS * chosen) @ self._costs.expert_weights)

    @property
    def _link_rate(self) -> float:
        gpu = self._runtime.settings.gpu
        return gpu.link_rate if gpu and self._runtime.settings.runs_ahead else math.inf

    def _capacities(self, batch: list[Request]) -> list[int]:
        longest = (min(r.most_positions, r.length + self.new_tokens(r) + r.headroom // 2) for r in batch)
        return list(map(footprint.capacity_for, longest))

    def _states_bytes(self, batch: list[Request]) -> int:
        """Halfway through."""
        positions = sum(request.length + self.new_tokens(request) // 2 for request in batch)
        config = self._runtime.config
        return footprint.state_bytes(config, positions) + (len(batch) - 1) * footprint.state_bytes(config, 0)

    def _off_host(self, plan: Plan, chosen: np.ndarray) -> tuple[float, float]:
        """The bytes of the backbone and of these experts that a pass reads from the disk."""
        blocks = self._runtime.index.backbone
        paged = sum(
            block.nbytes for n, block in enumerate(blocks) if not any(n in tier.resident for tier in plan.tiers)
        )
        cached = min(1.0, max(tier.cache_slots for tier in plan.tiers) / max(1, plan.needs.experts))
        return paged, (1 - cached) * float(chosen @ self._costs.expert_bytes)

    def _off_gpu(self, plan: Plan, chosen: np.ndarray) -> float:
        """Likewise of those that cross the link."""
        if not plan.gpu:
            return 0.0
        paged = sum(block.nbytes for n, block in enumerate(self._runtime.index.backbone) if n not in plan.gpu.resident)
        cached = plan.gpu.cache_slots / max(1, plan.needs.experts)
        return paged + (1 - cached) * float(chosen @ self._costs.expert_bytes)

    def _loaded_bytes(self, plan: Plan) -> int:
        """The weights that are read once, and stay."""
        return sum(tier.resident_bytes for tier in plan.tiers) + max(tier.cache_bytes for tier in plan.tiers)
