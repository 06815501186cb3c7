"""What is gained by carrying more than one token in a pass: several requests at once, and a draft that is all right."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimi_k3.errors import K3Error
from kimi_k3.experiments.bench.synthetic import K3, Pool, first_layers
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.files import home
from kimi_k3.offload.generation.drafts import MAX_DRAFT_TOKENS, PRIOR
from kimi_k3.offload.generation.engine import Engine
from kimi_k3.offload.generation.prompts import Prompt
from kimi_k3.offload.generation.request import Request, Sampling
from kimi_k3.offload.machine import limits as machine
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

    def guess(self, tokens: list[int], count: int) -> list[int]:
        return self.tokens[len(tokens) :][:count]


def bench_sharing(
    together: int,
    *,
    layers: int | None = None,
    numerics: str = "exact",
    backbone: str = "int8",
    top_k: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> SharingBenchmark:
    """On a synthetic K3, through the ordinary engine. Tokens are drawn almost evenly, so their routes are unrelated."""
    if not 1 <= together <= MAX_DRAFT_TOKENS:
        raise K3Error(f"together must be from 1 to {MAX_DRAFT_TOKENS}, not {together}.")
    pool = Pool(config := first_layers(K3, layers), backbone)
    index = WeightIndex(config, pool.source)
    model = Model(pool.checkpoint, index, make_settings(**settings), numerics, backbone, top_k, progress)
    seconds, passes = {}, {}

    def run(name: str, count: int, steps: int) -> list[int]:
        prompts = [Prompt(np.array([number], np.int32)) for number in range(count)]
        requests = [Request(p, model.variant, 1 + steps, Sampling(100, 1, n)) for n, p in enumerate(prompts)]
        passes[name] = model.run(requests).passes
        if name == "requests" and passes[name] > 1 + steps:
            raise K3Error(f"The budget does not hold {count} requests at once. Raise --memory.")
        seconds[name] = statistics.median(model.engine.timing.step_seconds) / count
        return requests[0].tokens

    with pool.filled(home()):
        alone = run("alone", 1, PASSES * (1 + together))
        shared = run("requests", together, PASSES)
        model.engine = Engine(model.scheduler, lambda _: _Foresight(alone), together)
        same = run("draft", 1, PASSES * (1 + together)) == alone and shared == alone[: len(shared)]
    described = hardware(model.scheduler.settings.device)
    return SharingBenchmark(described, together, seconds, passes, same, machine.peak_resident_bytes())
