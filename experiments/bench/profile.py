"""Where the time of a pass goes, by compiled stage."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from unittest import mock

import jax

from kimi_k3.offload.runner import fused_stages, stages
from kimi_k3.offload.runner.experts import gpu_stages, in_plain_jax, on_cpu


@dataclass
class StageTime:
    calls: int = 0
    seconds: float = 0.0


def compiled_stages() -> list[tuple[ModuleType, str, Any]]:
    """Each with its module and its name there."""
    modules = stages, fused_stages, gpu_stages, on_cpu, in_plain_jax
    every = ((module, name, value) for module in modules for name, value in vars(module).items())
    # A stage's class has the methods of the protocol too.
    return [found for found in every if isinstance(found[2], jax.stages.Wrapped) and not isinstance(found[2], type)]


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
        for module, name, stage in compiled_stages():
            patches.enter_context(mock.patch.object(module, name, timed(name, stage)))
        yield profile
