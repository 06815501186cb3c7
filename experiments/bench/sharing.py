"""What is gained by carrying more than one token in a pass: several requests at once, and a draft that is all right."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3, Pool, first_layers
from kimi_k3.offload import load
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.generation.drafts import MAX_DRAFT_TOKENS, PRIOR
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hardware import hardware

PASSES = 2  # that are timed, with a draft and with several requests


@dataclass(frozen=True)
class SharingBenchmark:
    hardware: dict[str, Any]
    together: int
    seconds_per_token: dict[str, float]  # "alone", "requests" and "draft"
    passes: dict[str, int]
    same_tokens: bool
    peak_rss_bytes: int


@dataclass
class _Foresight:
    tokens: list[int]
    free = True

    def streak(self, tokens: list[int]) -> int:
        return len(PRIOR)

    def propose(self, tokens: list[int], count: int) -> list[int]:
        return self.tokens[len(tokens) :][:count]


def bench_sharing(
    together: int, *, layers: int | None = None, backbone: str = "int8", **options: Any
) -> SharingBenchmark:
    """Time a synthetic K3. Tokens are drawn almost uniformly, so their routes are unrelated."""
    if not 1 <= together <= MAX_DRAFT_TOKENS:
        raise K3Error(f"together must be from 1 to {MAX_DRAFT_TOKENS}, not {together}.")
    pool, seconds, passes = Pool(first_layers(K3, layers), backbone), {}, {}
    runtime: Runtime

    def run(name: str, count: int, steps: int) -> list[int]:
        prompts = [Prompt(np.array([number], np.int32)) for number in range(count)]
        requests = [Request(p, runtime.spec, 1 + steps, Sampling(100, 1, n)) for n, p in enumerate(prompts)]
        passes[name] = runtime.run(requests).passes
        if name == "requests" and passes[name] > 1 + steps:
            raise K3Error(f"The budget does not hold {count} requests at once. Raise --memory.")
        seconds[name] = statistics.median(runtime.engine.timing.step_seconds) / count
        return requests[0].tokens

    with load(pool.checkpoint, backbone=backbone, **options) as model, pool.filled(home()):
        runtime = model.runtime
        alone = run("alone", 1, PASSES * (1 + together))
        shared = run("requests", together, PASSES)
        runtime.engine.drafter, runtime.engine.draft_tokens = lambda _: _Foresight(alone), together
        same = run("draft", 1, PASSES * (1 + together)) == alone and shared == alone[: len(shared)]
    described = hardware(runtime.settings.device)
    return SharingBenchmark(described, together, seconds, passes, same, limits.peak_resident_bytes())
