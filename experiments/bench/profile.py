"""Where the time of a pass goes, by compiled program."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from kimi_k3.offload.machine.compiled import Program, calling


@dataclass
class StageTime:
    calls: int = 0
    seconds: float = 0.0


@contextlib.contextmanager
def profiling() -> Iterator[dict[str, StageTime]]:
    """Wait for every program, and add up its time. Those waits make a pass of small stages a little slower."""
    profile: dict[str, StageTime] = defaultdict(StageTime)

    def timed(program: Program, *arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(program.jitted(*arguments, **keywords))
        profile[program.name].calls += 1
        profile[program.name].seconds += time.perf_counter() - start
        return result

    with calling(timed):
        yield profile
