"""How fast K3 would run on this machine, against the floor that its disk, memory and link set."""

import contextlib
import gc
import math
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from absl import logging

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import pooled, rates
from kimi_k3.experiments.bench.synthetic import K3, Pool, first_layers
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.settings import Settings, join_first, make_settings
from kimi_k3.offload.checkpoint.folder import open_checkpoint
from kimi_k3.offload.checkpoint.identity import require_one_model
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.disk.files import File, home
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.machine import limits as machine
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner.job import Job
from kimi_k3.offload.runner.scheduler import Scheduler
from kimi_k3.offload.runner.spec import Variant

MEMORY_PROBE_BYTES = 1 << 30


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


def bench(
    model: ModelName | None = None,
    *,
    layers: int | None = None,
    tokens: int = 4,
    prompt_tokens: int = 4,
    numerics: str = "exact",
    backbone: str = "int8",
    top_k: int | None = None,
    from_memory: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Benchmark:
    """Decode a synthetic K3, or a real `model`, through the ordinary scheduler. `settings` are those of `load`.

    The ids are random and distinct: a random model's own output can loop, which would flatter the cache.
    `from_memory` serves the synthetic experts from host memory, as a machine with room for them all would.
    """
    if tokens < 1 or prompt_tokens < 1:
        raise K3Error("tokens and prompt_tokens must be 1 or more.")
    if from_memory and model is not None:
        raise K3Error("Only the synthetic experts can be served from memory. Leave out --model.")
    join_first(settings)
    pool = None
    if model is None:
        pool = Pool(config := first_layers(K3, layers), backbone)
        checkpoint = pool.checkpoint
    else:
        checkpoint = open_checkpoint(model)
        WeightIndex(checkpoint.config, checkpoint.tensors).check()
        config = first_layers(checkpoint.config, layers)
    if prompt_tokens + tokens + 1 > config.max_positions:
        raise K3Error(f"tokens and prompt_tokens exceed the model's limit of {config.max_positions:,} positions.")
    chosen = make_settings(**settings)
    chosen.hosts.agree({"the benchmark": [pool is None, config.layers, from_memory]})
    if pool is None:
        require_one_model(chosen.hosts, checkpoint, WeightIndex(config, checkpoint.tensors))
    chosen = replace(chosen, process_bytes=chosen.process_bytes + from_memory * pooled.HELD_BYTES)
    loaded = Model(checkpoint, WeightIndex(config, checkpoint.tensors), chosen, numerics, backbone, top_k, progress)
    if from_memory:
        observers = loaded.scheduler.observers
        loaded.engine = Engine(Scheduler(loaded.scheduler.index, chosen, pooled.PooledExperts))
        loaded.scheduler.observers = observers
    ids = np.resize(np.random.default_rng(0).permutation(config.vocabulary), prompt_tokens + tokens + 1).tolist()
    job = loaded.start([ids[:prompt_tokens]], tokens + 1)
    files = _files(job.scheduler.index)
    uses_disk = not from_memory or _backbone_bytes(job)[0] > 0
    if uses_disk:
        _warn_if_in_memory(checkpoint.folder)

    with pool.filled(home()) if pool else contextlib.nullcontext():
        before = _probe(chosen, files if uses_disk else set())
        traffic = _decode(job, ids[prompt_tokens:])
        necessary, crossing, weights = _bytes_per_token(job, traffic, tokens)
        variant, prefill_seconds, steps = job.variant, job.timing.prefill_seconds, job.timing.step_seconds[1:]
        peak_device_bytes = chosen.gpu.peak_bytes(chosen.device) if chosen.gpu else None
        del job, loaded  # the second probe needs their memory
        gc.collect()
        disk, memory, link = map(max, before, _probe(chosen, files if uses_disk else set()))
        # The disk has a rate of at least what the run itself drew from it, even if the probes met a slow spell.
        disk = disk and max(disk, traffic.total_bytes / sum(steps))

    return Benchmark(
        hardware=hardware(chosen.device) | {"uncached_reads": all(file.uncached for file in files)},
        variant=variant,
        synthetic=pool is not None,
        layers=config.layers,
        prompt_tokens=prompt_tokens,
        tokens=tokens,
        prefill_seconds=prefill_seconds,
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
        budget_bytes=chosen.budget_bytes,
        peak_rss_bytes=machine.peak_resident_bytes(),
        device_budget_bytes=chosen.gpu.budget_bytes if chosen.gpu else None,
        peak_device_bytes=peak_device_bytes,
        traffic=traffic,
    )


def _decode(job: Job, ids: list[int]) -> Traffic:
    """Every timed step reads ahead into the next, as one in the middle of a long run does."""
    job.prefill()
    try:
        job.step({0: ids[0]}, again=True)
        job.scheduler.reset_traffic()
        for token in ids[1:]:
            job.step({0: token}, again=True)
        return replace(job.scheduler.traffic)
    finally:
        job.scheduler.stop()


def _probe(settings: Settings, files: set[File]) -> tuple[float, float, float]:
    """The rates of the disk, the memory and the link; 0 for one that plays no part."""
    size = min(MEMORY_PROBE_BYTES, settings.budget_bytes - settings.process_bytes)
    driver = settings.gpu.driver if settings.gpu else None
    with jax.default_device(settings.device):
        memory, link = rates.memory_rate(size), rates.link_rate(driver) if driver else 0
    return rates.disk_rate(files) if files else 0, memory, link


def _backbone_bytes(job: Job) -> tuple[int, int, int]:
    """What each token needs from the disk, over the link, and in all."""
    plan, sizes = job.decoding_plan, dict(enumerate(block.nbytes for block in job.scheduler.index.backbone))
    off_gpu = sizes.keys() - (plan.gpu.resident if plan.gpu else set())
    return (
        sum(map(sizes.__getitem__, off_gpu - plan.resident)),
        sum(map(sizes.__getitem__, off_gpu)),
        sum(sizes.values()),
    )


def _bytes_per_token(job: Job, traffic: Traffic, tokens: int) -> tuple[int, int, int]:
    """What had to come from the disk, what had to cross the link, and all the weights used."""
    index, config = job.scheduler.index, job.scheduler.config
    expert = index.expert(config.moe_layers[0], 0).nbytes if config.moe_layers else 0
    missed = traffic.expert_demand_reads + traffic.expert_read_ahead
    used, (paged, off_gpu, backbone) = missed + traffic.expert_hits, _backbone_bytes(job)
    crossing = off_gpu + (used - traffic.expert_card_hits) * expert // tokens if job.decoding_plan.gpu else 0
    return paged + missed * expert // tokens, crossing, backbone + used * expert // tokens


def _files(index: WeightIndex) -> set[File]:
    blocks = index.backbone + [index.expert(layer, 0) for layer in index.config.moe_layers]
    files = {index.embedding.file, *(extent.file for block in blocks for extent in block.extents)}
    return {file for file in files if not file.connections}  # a probe of a partial shard would fetch


def _warn_if_in_memory(folder: Path) -> None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    if mounts and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs"):
        logging.warning("%s is a file system in memory, so this measures no disk.", folder)
