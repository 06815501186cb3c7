"""Where the time of a pass goes, by compiled stage."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax

from kimi_k3.offload.runner import fused_stages, stages
from kimi_k3.offload.runner.experts import gpu_stages


@dataclass
class StageTime:
    calls: int = 0
    seconds: float = 0.0


@contextlib.contextmanager
def profiling() -> Iterator[dict[str, StageTime]]:
    """Wait for every stage, and add up its time. Those waits make a pass of small stages a little slower."""
    profile: dict[str, StageTime] = defaultdict(StageTime)

    def timed(name: str, stage: Any) -> Callable[..., Any]:
        @functools.wraps(stage)
        def call(*arguments: Any, **sites: Any) -> Any:
            start = time.perf_counter()
            result = jax.block_until_ready(stage(*arguments, **sites))
            profile[name].calls += 1
            profile[name].seconds += time.perf_counter() - start
            return result

        return call

    with contextlib.ExitStack() as patches:
        for module in map(vars, (stages, gpu_stages, fused_stages)):
            compiled = {name: stage for name, stage in module.items() if isinstance(stage, jax.stages.Wrapped)}
            patches.enter_context(mock.patch.dict(module, {name: timed(name, own) for name, own in compiled.items()}))
        yield profile
