"""How fast K3 would run on this machine, against the floor that its disk and memory set."""

import contextlib
import gc
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from absl import logging

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.experiments import rates
from kimi_k3.experiments.hardware import hardware
from kimi_k3.experiments.synthetic import K3, Pool
from kimi_k3.offload import machine
from kimi_k3.offload.checkpoint import Checkpoint, ModelName, open_checkpoint
from kimi_k3.offload.files import File, home
from kimi_k3.offload.generation import Job
from kimi_k3.offload.inventory import Inventory
from kimi_k3.offload.runtime import Model
from kimi_k3.offload.settings import make_settings
from kimi_k3.offload.stats import Traffic
from kimi_k3.offload.variant import Variant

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
    disk_bytes_per_second: float
    memory_bytes_per_second: float
    budget_bytes: int
    peak_rss_bytes: int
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
    progress: bool = True,
    **settings: Any,
) -> Benchmark:
    """Decode a synthetic K3, or a real `model`, through the ordinary scheduler. `settings` are those of `load`.

    The ids are random and distinct: a random model's own output can loop, which would flatter the cache.
    """
    if tokens < 1 or prompt_tokens < 1:
        raise K3Error("tokens and prompt_tokens must be 1 or more.")
    pool = None
    if model is None:
        pool = Pool(config := _first_layers(K3, layers), backbone)
        checkpoint = Checkpoint(home(), config, pool.source, None, frozenset())
    else:
        checkpoint = open_checkpoint(model)
        Inventory(checkpoint.config, checkpoint.tensors).check()
        config = _first_layers(checkpoint.config, layers)
    if prompt_tokens + tokens + 1 > config.max_positions:
        raise K3Error(f"tokens and prompt_tokens exceed the model's limit of {config.max_positions:,} positions.")
    chosen = make_settings(**settings)
    loaded = Model(checkpoint, Inventory(config, checkpoint.tensors), chosen, numerics, backbone, top_k, progress)
    ids = np.resize(np.random.default_rng(0).permutation(config.vocabulary), prompt_tokens + tokens + 1).tolist()
    job = loaded.start([ids[:prompt_tokens]], tokens + 1)
    files = _files(job.scheduler.inventory)
    _warn_if_in_memory(checkpoint.folder)

    with pool.filled(home()) if pool else contextlib.nullcontext():
        probe_bytes = min(MEMORY_PROBE_BYTES, chosen.budget_bytes - chosen.process_bytes)
        before = rates.disk_rate(files), rates.memory_rate(probe_bytes)
        traffic = _decode(job, ids[prompt_tokens:])
        necessary, weights = _bytes_per_token(job, traffic, tokens)
        variant, prefill_seconds, steps = job.variant, job.prefill_seconds, job.step_seconds[1:]
        del job, loaded  # the second probe needs their memory
        gc.collect()
        # The disk has a rate of at least what the run itself drew from it, even if the probes met a slow spell.
        disk = max(before[0], rates.disk_rate(files), traffic.total_bytes / sum(steps))
        memory = max(before[1], rates.memory_rate(probe_bytes))

    return Benchmark(
        hardware=hardware() | {"uncached_reads": all(file.uncached for file in files)},
        variant=variant,
        synthetic=pool is not None,
        layers=config.layers,
        prompt_tokens=prompt_tokens,
        tokens=tokens,
        prefill_seconds=prefill_seconds,
        seconds_per_token=statistics.median(steps),
        seconds_per_token_range=(min(steps), max(steps)),
        floor_seconds_per_token=max(necessary / disk, weights / memory),
        disk_bytes_per_token=traffic.total_bytes // tokens,
        necessary_disk_bytes_per_token=necessary,
        weight_bytes_per_token=weights,
        disk_bytes_per_second=disk,
        memory_bytes_per_second=memory,
        budget_bytes=chosen.budget_bytes,
        peak_rss_bytes=machine.peak_resident_bytes(),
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


def _bytes_per_token(job: Job, traffic: Traffic, tokens: int) -> tuple[int, int]:
    """What had to come from the disk (unpinned backbone, experts not cached), and all the weights used."""
    inventory, config = job.scheduler.inventory, job.scheduler.config
    expert = inventory.expert(config.moe_layers[0], 0).nbytes if config.moe_layers else 0
    sizes = [block.nbytes for block in inventory.backbone]
    paged = sum(size for index, size in enumerate(sizes) if index not in job.decoding_plan.pinned)
    missed = traffic.expert_demand_reads + traffic.expert_read_ahead
    return paged + missed * expert // tokens, sum(sizes) + (missed + traffic.expert_hits) * expert // tokens


def _first_layers(config: Config, layers: int | None) -> Config:
    if layers is None:
        return config
    if not 1 <= layers <= config.layers:
        raise K3Error(f"layers must be from 1 to {config.layers}, not {layers}.")
    kda, moe = (tuple(layer for layer in kind if layer < layers) for kind in (config.kda_layers, config.moe_layers))
    return replace(config, layers=layers, kda_layers=kda, moe_layers=moe)


def _files(inventory: Inventory) -> set[File]:
    blocks = inventory.backbone + [inventory.expert(layer, 0) for layer in inventory.config.moe_layers]
    return {extent.file for block in blocks for extent in block.extents}


def _warn_if_in_memory(folder: Path) -> None:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    if mounts and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs"):
        logging.warning("%s is a file system in memory, so this measures no disk.", folder)
