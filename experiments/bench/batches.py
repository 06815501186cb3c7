"""A step of a large batch on K3's first layers, and its projection to all of them."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import matmul
from kimi_k3.experiments.bench.paths.floors import moved_by_call, traffic_since
from kimi_k3.experiments.bench.paths.subject import FULL_SIZE_LAYERS, Subject, choose_model, open_subject
from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.experiments.sweep.generation_cost import generation_cost
from kimi_k3.experiments.sweep.terms import make_arm
from kimi_k3.offload.api.model import CHAT_TEMPERATURE, CHAT_TOP_P
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.machine.backend import DECODING_STACKS
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.machine.progress import Terminal
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner.spec import RunSpec, Variant

LEAST_LAYERS = 5
SPARE_TOKENS = 64  # for the sequences that begin first, if the prompts take several passes


@dataclass(frozen=True)
class BatchTime:
    sequences: int
    cpu_experts: float
    in_host: int  # whose state waits in host memory
    step_seconds: float  # the median, after one step that compiles
    projected_tokens_per_second: float  # of all the sequences together, for all of K3's layers
    planned_seconds: float  # of a step, by `eval --plan`'s method
    experts_a_layer: float  # that a step uses
    disk_bytes: float  # in a step
    link_bytes: float  # of weights
    state_link_bytes: float  # in both directions
    bytes_floor_seconds: float
    arithmetic_floor_seconds: float | None  # on a CPU


@dataclass(frozen=True)
class BatchBenchmark:
    hardware: dict[str, Any]
    model: str
    variant: Variant
    arms: list[str]
    bytes_per_second: dict[str, float]
    batches: list[BatchTime]


class LayerClock(Terminal):
    """Notes when each layer of each pass begins."""

    def __init__(self) -> None:
        super().__init__(quiet=True)
        self._times: dict[int, list[float]] = defaultdict(list)

    def report(self, task: str, done: int, total: int) -> None:
        if task == "Decoding":
            self._times[done].append(time.perf_counter())

    def missing_seconds(self, config: Config) -> float:
        """Of K3's other layers, by their kind of attention. The last layer's time has the head's, and is left out."""
        by_mixer = defaultdict(list)
        for layer in config.moe_layers[:-1]:
            by_mixer[config.mixers[layer]].append(np.median(np.subtract(self._times[layer + 1], self._times[layer])))
        return sum(statistics.mean(by_mixer[mixer]) for mixer in K3.mixers[config.layers :])


def bench_batches(
    sizes: Sequence[int],
    *,
    arms: Sequence[str] = (),
    shares: Sequence[float] = (),
    steps: int = 4,
    layers: int | None = None,
    from_memory: bool = False,
    numerics: str = "exact",
    backbone: str = "int8",
    **machine: Any,
) -> BatchBenchmark:
    """With `arms`, the sequences are shared among those and the baseline, and their tokens are sampled.

    Each batch is timed with each of `shares` for the CPU, by number, in the place of `cpu_experts`.
    """
    if shares:
        if not all(0 <= share <= 1 for share in shares) or not any(shares) or machine.get("cpu_experts"):
            raise K3Error("--shares are from 0 to 1, and not all 0. They take the place of --cpu_experts.")
        machine |= {"cpu_experts": max(shares), "cpu_split": "number"}
    if not sizes or min(sizes) < 1 or steps < 1:
        raise K3Error("A batch has 1 or more sequences, and is timed for 1 or more steps.")
    chosen = choose_model(None, FULL_SIZE_LAYERS if layers is None else layers, from_memory, is_slice=False)
    if chosen.config.layers < LEAST_LAYERS:
        raise K3Error(f"A projection needs a layer of each kind. Give --layers {LEAST_LAYERS} or more.")
    settings = make_settings(**machine)
    options = machine | {"numerics": numerics, "backbone": backbone, "progress": False}
    with open_subject(chosen, [backbone], settings, options) as subject:
        subject.rates.probe()
        runtime = subject.model().runtime
        specs = [runtime.spec, *(make_arm(terms, [terms], runtime.spec, runtime).spec for terms in arms)]
        shares = shares or [runtime.spec.cpu.experts]
        batches: list[BatchTime] = []
        for size in sizes:
            requests = list(_requests(runtime, specs, size, 1 + len(shares) * (1 + steps)))
            batches += _time_batch(subject, requests, shares, steps)
    variant = runtime.variant(runtime.spec)
    return BatchBenchmark(hardware(settings.device), chosen.title, variant, list(arms), subject.rates.measured, batches)


def _time_batch(subject: Subject, requests: list[Request], shares: Sequence[float], steps: int) -> Iterator[BatchTime]:
    runtime = subject.model().runtime
    with runtime.submitted(requests, _of_missing_layers(runtime, requests)) as step:
        _require_room(runtime, requests)
        while not all(request.token_ids for request in requests):
            step()
        for share in shares:
            _give_cpu(runtime, share)
            step()  # which compiles
            yield _time_steps(subject, requests, step, steps)


def _require_room(runtime: Runtime, requests: list[Request]) -> None:
    budget = runtime.engine.budget
    if not budget.admit(budget.reading([footprint.capacity_for(1)] * len(requests), 1, runtime.spec.top_k)):
        raise K3Error(f"The budget does not hold {len(requests):,} sequences at once. Raise --memory.")


def _give_cpu(runtime: Runtime, share: float) -> None:
    """The same sequences go on, since making their states takes as long as many steps."""
    specs = {id(running.spec): running.spec for running in runtime.engine.running}
    changed = {key: replace(spec, cpu=replace(spec.cpu, experts=share)) for key, spec in specs.items()}
    for running in runtime.engine.running:
        running.spec = running.request.spec = changed[id(running.spec)]


def _time_steps(subject: Subject, requests: list[Request], step: Callable[[], None], steps: int) -> BatchTime:
    runtime = subject.model().runtime
    engine, traffic = runtime.engine, runtime.runner.traffic
    planned = generation_cost(runtime, engine.budget, requests, len(requests[0].token_ids) + steps).step
    in_host = sum(bool(running.host_state) for running in engine.running)
    before = replace(traffic)
    engine.timing.step_seconds.clear()
    runtime.runner.terminal = clock = LayerClock()
    for _ in range(steps):
        step()
    moved = traffic_since(before, traffic)
    seconds = statistics.median(engine.timing.step_seconds)
    weights = moved_by_call(runtime.index, moved, moved.passes)
    crossing = replace(weights, link=weights.link + moved.state_link_bytes / 2 / moved.passes)
    return BatchTime(
        sequences=len(requests),
        cpu_experts=requests[0].spec.cpu.experts,
        in_host=in_host,
        step_seconds=seconds,
        projected_tokens_per_second=len(requests) / (seconds + clock.missing_seconds(runtime.config)),
        planned_seconds=planned.seconds(subject.rates.disk if moved.expert_bytes else math.inf),
        experts_a_layer=_experts_used(moved) / moved.passes / len(runtime.config.moe_layers),
        disk_bytes=moved.total_bytes / moved.passes,
        link_bytes=moved.link_bytes / moved.passes,
        state_link_bytes=moved.state_link_bytes / moved.passes,
        bytes_floor_seconds=subject.rates.floor(crossing).seconds,
        arithmetic_floor_seconds=None if subject.on_gpu else _arithmetic_seconds(runtime, requests),
    )


def _requests(runtime: Runtime, specs: list[RunSpec], size: int, tokens: int) -> Iterator[Request]:
    """Each prompt is a token of its own."""
    for number, token in enumerate(np.resize(np.random.default_rng(size).permutation(runtime.config.vocabulary), size)):
        sampling = Sampling(CHAT_TEMPERATURE, CHAT_TOP_P, number) if specs[1:] else Sampling()
        yield Request(Prompt(np.array([token], np.int32)), specs[number % len(specs)], tokens + SPARE_TOKENS, sampling)


def _of_missing_layers(runtime: Runtime, requests: list[Request]) -> Demand:
    """The part of a GPU that K3's other layers would take. Weights and states then cross the link as at full depth."""
    if not runtime.machine.can_offload:
        return Demand()
    budget = runtime.engine.budget
    work = budget.decoding([footprint.capacity_for(1)] * len(requests), runtime.spec.top_k)
    head_bytes = sum(block.capacity for block in runtime.index.backbone[2 * runtime.config.layers :])
    spare_bytes = max(0, budget.spare_on_gpu(work) - head_bytes)
    return Demand(state_bytes=int(spare_bytes * (1 - runtime.config.layers / K3.layers)))


def _experts_used(traffic: Traffic) -> int:
    return traffic.expert_hits + traffic.expert_demand_reads + traffic.expert_read_ahead


def _arithmetic_seconds(runtime: Runtime, requests: list[Request]) -> float:
    """Its products, at the rate that the decoding kernels reach on one large matrix."""
    index, spec = runtime.index, runtime.spec
    of_backbone = sum(block.count_weights() for block in index.backbone)
    of_expert = index.expert(index.moe_layers[0], 0).count_weights()
    weights = sum(of_backbone + request.spec.top_k * len(index.moe_layers) * of_expert for request in requests)
    return 2 * weights / matmul.product_rate(spec.backend.decoding_kernels, spec.dtype, DECODING_STACKS[-1])
