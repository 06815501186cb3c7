"""Each kind of pass with every weight in memory, where the loop and the kernels are the limit."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench import rates
from kimi_k3.experiments.bench.matmul import product_rate
from kimi_k3.experiments.bench.profile import StageTime, profiling
from kimi_k3.experiments.bench.synthetic import SLICE, Pool
from kimi_k3.experiments.corpus.documents import Document
from kimi_k3.experiments.sweep.arms import Arm
from kimi_k3.experiments.sweep.divergence import Divergence
from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.offload import load
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.places import ModelName
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, TeacherForcing
from kimi_k3.offload.machine.hardware import hardware
from kimi_k3.offload.memory.fit import require_fit
from kimi_k3.offload.memory.plan import Plan
from kimi_k3.offload.runner.spec import RunSpec, Variant

SECONDS, MOST_ROUNDS = 3.0, 24  # a pass is repeated until either is reached
CONTEXT_TOKENS = 8  # before decoding
ARM_SIXTEENTHS = (16, 12, 8, 4, 2, 1)  # of the model's k
DOCUMENT_TOKENS = 512

Rounds = Generator[float, None, None]  # each `next` runs one pass, and gives its seconds


@dataclass(frozen=True)
class Work:
    title: str
    numerics: str
    requests: int = 0  # that decode
    prompt_tokens: int = 0
    sweep_tokens: int = 0


WORKS = {
    "token": Work("a token", "exact", requests=1),
    "step": Work("a step of 8 requests", "exact", requests=8),
    "short": Work("a prompt of 5 tokens", "exact", prompt_tokens=5),
    "prompt": Work("a prompt of 512 tokens", "exact", prompt_tokens=512),
    "approx": Work("a prompt of 512 tokens", "approx", prompt_tokens=512),
    "sweep": Work("six arms over 2,048 tokens", "approx", sweep_tokens=2048),
}


@dataclass(frozen=True)
class PassTime:
    title: str
    numerics: str
    seconds: float  # the median
    rounds: int
    floor_seconds: float | None  # a token's bytes at the memory's rate, or a long prompt's products at the kernels'
    profile: dict[str, StageTime]  # of one more pass. `host` is the time between the stages


@dataclass(frozen=True)
class PassesBenchmark:
    hardware: dict[str, Any]
    variant: Variant
    synthetic: bool
    threads: int
    memory_bytes_per_second: float
    passes: dict[str, PassTime]


def bench_passes(
    model: ModelName | None = None, works: Sequence[str] = tuple(WORKS), *, backbone: str = "int8", **options: Any
) -> PassesBenchmark:
    """Time a synthetic slice of K3, or a `model` that fits in memory. `options` are those of `load`."""
    if unknown := [name for name in works if name not in WORKS]:
        raise K3Error(f"{unknown[0]!r:.40} is not a kind of pass. Choose from {', '.join(WORKS)}.")
    pool = Pool(SLICE, backbone) if model is None else None
    with (
        load(pool.checkpoint if pool else model or "", backbone=backbone, **options) as loaded,
        contextlib.ExitStack() as stack,
    ):
        runtime, config, settings = loaded.runtime, loaded.config, loaded.runtime.settings
        plan, index = runtime.outlook()[1], runtime.runner.weights.index
        _require_in_memory(plan)
        stack.enter_context(pool.filled(home()) if pool else contextlib.nullcontext())
        runtime.runner.weights.preferred = {n: list(range(config.moe.experts_in(n))) for n in config.moe_layers}
        runtime.get_ready(runtime.spec, plan, plan, [1], 0)
        passes, memory_rate = {}, 0.0
        for name, work in ((name, WORKS[name]) for name in works):
            spec = runtime.spec.changed(config, work.numerics)
            with jax.default_device(settings.device):
                memory_rate = max(memory_rate, rates.memory_rate(rates.MEMORY_PROBE_BYTES))
            with contextlib.closing(_rounds(runtime, spec, work)) as rounds:
                seconds, profile = _measure(rounds)
            floor = None
            if work.requests == 1:
                floor = _token_bytes(index, spec.top_k) / memory_rate
            elif work.prompt_tokens >= settings.chunk_rows and not settings.gpu:
                flops = 2 * work.prompt_tokens * token_weights(index, spec.top_k)
                floor = flops / product_rate(spec.backend.kernels, spec.dtype, work.prompt_tokens)
            passes[name] = PassTime(work.title, work.numerics, statistics.median(seconds), len(seconds), floor, profile)
    return PassesBenchmark(hardware(settings.device), loaded.variant, bool(pool), settings.threads, memory_rate, passes)


def _measure(rounds: Rounds) -> tuple[list[float], dict[str, StageTime]]:
    """The first pass compiles. A long pass is timed only with its profile, which then costs nothing."""
    next(rounds)
    with profiling() as profile:
        profiled = next(rounds)
    profile["host"] = StageTime(0, profiled - sum(stage.seconds for stage in profile.values()))
    seconds = list(itertools.islice(rounds, min(MOST_ROUNDS, int(SECONDS / profiled))))
    return seconds or [profiled], dict(sorted(profile.items(), key=lambda item: -item[1].seconds))


def _rounds(runtime: Runtime, spec: RunSpec, work: Work) -> Rounds:
    rng = np.random.default_rng(0)

    def ids(count: int) -> Any:
        return rng.integers(runtime.config.vocabulary, size=min(count, runtime.config.max_positions), dtype=np.int32)

    if work.requests:
        texts = [ids(CONTEXT_TOKENS + MOST_ROUNDS + 4) for _ in range(work.requests)]
        forced = [(text[:CONTEXT_TOKENS], TeacherForcing(text=tuple(text.tolist()))) for text in texts]
        requests = [Request(Prompt(prompt), spec, MOST_ROUNDS + 4, sampling) for prompt, sampling in forced]
        with runtime.submitted(requests) as step:
            while not all(request.token_ids for request in requests):
                step()
            while True:
                step()
                _require_in_memory(runtime.engine.plan)
                yield runtime.engine.timing.step_seconds[-1]
    while work.prompt_tokens:
        yield runtime.run([Request(Prompt(ids(work.prompt_tokens)), spec, 1)]).prefill_seconds
    for tokens in itertools.chain([DOCUMENT_TOKENS // 4], itertools.repeat(work.sweep_tokens)):
        documents = [Document(ids(min(tokens, DOCUMENT_TOKENS)), "", "") for _ in range(0, tokens, DOCUMENT_TOKENS)]
        yield _sweep_seconds(runtime, spec, documents)


def _sweep_seconds(runtime: Runtime, spec: RunSpec, documents: list[Document]) -> float:
    ks = (math.ceil(spec.top_k * share / 16) for share in ARM_SIXTEENTHS)
    arms = [Arm(str(k), spec.changed(runtime.config, top_k=k)) for k in ks]
    sweep = Sweep(runtime, documents, arms, [Divergence(len(arms))])
    wave = sweep.waves.whole()
    plan = require_fit(sweep.waves.demand(wave.arms, wave.documents), runtime.machine)
    _require_in_memory(plan)
    runtime.runner.arrange(plan)
    start = time.perf_counter()
    sweep.run_wave(wave, lambda *_: None)
    return time.perf_counter() - start


def _require_in_memory(plan: Plan) -> None:
    tier = plan.gpu or plan
    needs = tier.needs
    if len(tier.resident) < len(needs.block_bytes) or (needs.moe_layers and tier.cache_slots < needs.experts):
        whole = replace(tier, resident=frozenset(range(len(needs.block_bytes))), cache_slots=needs.experts)
        raise K3Error(
            f"These passes are timed with every weight in memory, which takes {format_size(whole.total_bytes)}; the "
            f"budget is {format_size(tier.budget_bytes)}. Raise --memory, and set no --expert_cache."
        )


def _token_bytes(index: WeightIndex, top_k: int) -> int:
    return sum(block.nbytes for block in index.backbone) + top_k * len(index.config.moe_layers) * index.expert_bytes


def token_weights(index: WeightIndex, top_k: int) -> int:
    """Without the head, which only a prompt's last token meets."""
    experts = sum(index.expert(layer, 0).count_weights() for layer in index.config.moe_layers)
    return sum(block.count_weights() for block in index.backbone[: 2 * index.config.layers]) + top_k * experts
