"""How fast K3 would run on this machine, against the floor that its disk, memory and link set."""

import contextlib
import copy
import math
import re
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import pooled, rates
from kimi_k3.experiments.bench.synthetic import K3, Pool, first_layers
from kimi_k3.experiments.bench.ways import Way, measure_ways, shared_bytes
from kimi_k3.offload import load
from kimi_k3.offload.api.settings import join_first
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.disk.files import File, home
from kimi_k3.offload.disk.mounts import is_in_memory
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, TeacherForcing
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner.spec import RunSpec, Variant


@dataclass(frozen=True)
class Benchmark:
    """Figures for a token are over the timed steps. One more step comes before them, to compile."""

    hardware: dict[str, Any]
    variant: Variant
    synthetic: bool
    layers: int
    prompt_tokens: int
    tokens: int
    prefill_seconds: float
    floor_prefill_seconds: float  # of the bytes that the prompt read, at the disk's rate; 0 if it read none
    seconds_per_token: float
    seconds_per_token_range: tuple[float, float]
    floor_seconds_per_token: float
    disk_bytes_per_token: int
    necessary_disk_bytes_per_token: int
    weight_bytes_per_token: int
    link_bytes_per_token: int
    necessary_link_bytes_per_token: int
    disk_bytes_per_second: float | None  # None if no weight had to come from the disk
    memory_bytes_per_second: float  # of the memory that the device computes in
    link_bytes_per_second: float | None
    budget_bytes: int
    peak_rss_bytes: int
    device_budget_bytes: int | None
    peak_device_bytes: int | None
    traffic: Traffic
    ways: list[Way]  # with an NVIDIA GPU


def bench(
    model: ModelName | None = None,
    *,
    layers: int | None = None,
    tokens: int = 4,
    prompt_tokens: int = 4,
    backbone: str = "int8",
    from_memory: bool = False,
    **options: Any,
) -> Benchmark:
    """Decode a synthetic K3, or a real `model`, as `generate` does. `options` are those of `load`.

    The ids are random and distinct: a random model's own output can loop, which would flatter the cache.
    `from_memory` serves the synthetic experts from host memory, as a machine with room for them all would.
    """
    if tokens < 1 or prompt_tokens < 1:
        raise K3Error("tokens and prompt_tokens must be 1 or more.")
    if from_memory and model is not None:
        raise K3Error("Only the synthetic experts can be served from memory. Leave out --model.")
    join_first(options)
    pool = Pool(first_layers(K3, layers), backbone) if model is None else None
    checkpoint = pool.checkpoint if pool else _first_layers_of(open_checkpoint(model or ""), layers)
    config, length = checkpoint.config, prompt_tokens + tokens + 1
    if length > config.max_positions:
        raise K3Error(f"tokens and prompt_tokens exceed the model's limit of {config.max_positions:,} positions.")
    ids = np.resize(np.random.default_rng(0).permutation(config.vocabulary), length).astype(np.int32)
    with load(checkpoint, backbone=backbone, **options) as loaded, contextlib.ExitStack() as stack:
        runtime, settings = loaded.runtime, loaded.runtime.settings
        settings.hosts.agree({"the benchmark": [pool is None, config.layers, from_memory]})
        if from_memory:
            pooled.serve_from_memory(runtime)
        # One token more than is run, so that the last timed step also reads ahead, as one in a long run does.
        most = min(tokens + 3, config.max_positions - prompt_tokens + 1)
        request = Request(Prompt(ids[:prompt_tokens]), runtime.spec, most, TeacherForcing(text=tuple(ids.tolist())))
        with runtime.submitted([request]) as step:
            index, plan = runtime.runner.weights.index, runtime.engine.outlook([request])[1]
            files = _files(index) if not from_memory or _backbone_bytes(index, plan)[0] else set()
            if files:
                _warn_if_in_memory(checkpoint.folder)
            stack.enter_context(pool.filled(home()) if pool else contextlib.nullcontext())
            before = _probe(settings, files)
            while not request.token_ids:
                step()
            prompt_bytes = runtime.runner.traffic.total_bytes - _resident_bytes(index, runtime.engine.plan)
            step()
            runtime.runner.traffic.reset()
            plan = runtime.engine.plan
            for _ in range(tokens):
                step()
            traffic, timing = copy.deepcopy(runtime.runner.traffic), runtime.engine.timing
        steps = timing.step_seconds[1:]
        necessary, crossing, weights = _bytes_per_token(index, plan, traffic, tokens, runtime.spec)
        _, peak_device_bytes = settings.peak_bytes()
        del runtime, step
        loaded.close()  # the second probe needs its memory
        disk, memory, link = map(max, before, _probe(settings, files))
        ways = measure_ways(index, settings, loaded.variant.top_k)
        # The disk has a rate of at least what the run itself drew from it, even if the probes met a slow spell.
        disk = disk and max(disk, traffic.total_bytes / sum(steps))

    return Benchmark(
        hardware=hardware(settings.device) | {"uncached_reads": all(file.uncached for file in _files(index))},
        variant=loaded.variant,
        synthetic=pool is not None,
        layers=config.layers,
        prompt_tokens=prompt_tokens,
        tokens=tokens,
        prefill_seconds=timing.prefill_seconds,
        floor_prefill_seconds=prompt_bytes / (disk or math.inf),
        seconds_per_token=statistics.median(steps),
        seconds_per_token_range=(min(steps), max(steps)),
        floor_seconds_per_token=max(necessary / (disk or math.inf), weights / memory, crossing / (link or math.inf)),
        disk_bytes_per_token=traffic.total_bytes // tokens,
        necessary_disk_bytes_per_token=necessary,
        weight_bytes_per_token=weights,
        link_bytes_per_token=traffic.link_bytes // tokens,
        necessary_link_bytes_per_token=crossing,
        disk_bytes_per_second=disk or None,
        link_bytes_per_second=link or None,
        memory_bytes_per_second=memory,
        budget_bytes=settings.budget_bytes,
        peak_rss_bytes=limits.peak_resident_bytes(),
        device_budget_bytes=settings.gpu.budget_bytes if settings.gpu else None,
        peak_device_bytes=peak_device_bytes,
        traffic=traffic,
        ways=ways,
    )


def _first_layers_of(checkpoint: Checkpoint, layers: int | None) -> Checkpoint:
    config = first_layers(checkpoint.config, layers)
    numbers = ((name, re.search(r"\.layers\.(\d+)\.", name)) for name in checkpoint.tensors)
    kept = {name: checkpoint.tensors[name] for name, number in numbers if not number or int(number[1]) < config.layers}
    return replace(checkpoint, config=config, tensors=kept)


def _probe(settings: Settings, files: set[File]) -> tuple[float, float, float]:
    """The rates of the disk, the memory and the link; 0 for one that plays no part."""
    size = min(rates.MEMORY_PROBE_BYTES, settings.budget_bytes - settings.process_bytes)
    driver = settings.gpu.driver if settings.gpu else None
    with jax.default_device(settings.device):
        memory, link = rates.memory_rate(size), rates.link_rate(driver) if driver else 0
    return rates.disk_rate(files) if files else 0, memory, link


def _resident_bytes(index: WeightIndex, plan: Plan) -> int:
    """These are read before the first pass, and outside its time."""
    return sum(index.backbone[number].nbytes for number in plan.resident | (plan.gpu or plan).resident)


def _backbone_bytes(index: WeightIndex, plan: Plan) -> tuple[int, int, int]:
    """What each token needs from the disk, over the link, and in all."""
    sizes = {number: block.nbytes for number, block in enumerate(index.backbone)}
    off_gpu = sizes.keys() - (plan.gpu.resident if plan.gpu else set())
    return sum(sizes[n] for n in off_gpu - plan.resident), sum(sizes[n] for n in off_gpu), sum(sizes.values())


def _bytes_per_token(
    index: WeightIndex, plan: Plan, traffic: Traffic, tokens: int, spec: RunSpec
) -> tuple[int, int, int]:
    """What had to come from the disk, what had to cross the link, and all the weights used."""
    missed, expert = traffic.expert_demand_reads + traffic.expert_read_ahead, index.expert_bytes
    used, (paged, off_gpu, backbone) = missed + traffic.expert_hits, _backbone_bytes(index, plan)
    each = spec.cpu.experts * spec.top_k
    on_cpu = round(tokens * len(index.config.moe_layers) * (each if spec.cpu.is_by_number else round(each)))
    off_gpu -= shared_bytes(index) * spec.cpu.shared
    crossing = off_gpu + (used - on_cpu - traffic.expert_card_hits) * expert // tokens if plan.gpu else 0
    return paged + missed * expert // tokens, crossing, backbone + used * expert // tokens


def _files(index: WeightIndex) -> set[File]:
    blocks = index.backbone + [index.expert(layer, 0) for layer in index.config.moe_layers]
    files = {index.embedding.file, *(extent.file for block in blocks for extent in block.extents)}
    return {file for file in files if not file.connections}  # a probe of a partial shard would fetch


def _warn_if_in_memory(folder: Path) -> None:
    if is_in_memory(folder):
        logging.warning("%s is a file system in memory, so this measures no disk.", folder)
