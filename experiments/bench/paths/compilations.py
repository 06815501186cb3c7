"""Counting the programs that JAX compiles, or finds in its cache on the disk, on any thread."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax.monitoring

STAGES = "/jax/core/compile/"  # tracing, lowering and compiling
LAST_STAGE = f"{STAGES}backend_compile_duration"


@dataclass(eq=False)
class Compiled:
    programs: int = 0
    seconds: float = 0.0  # too many, if anything: a function that is traced inside another counts twice


_counters: list[Compiled] = []


@contextlib.contextmanager
def counting_compilations() -> Iterator[Compiled]:
    _listen()
    counter = Compiled()
    _counters.append(counter)
    try:
        yield counter
    finally:
        _counters.remove(counter)


@functools.cache
def _listen() -> None:
    """Once, since older versions of JAX cannot remove a listener."""

    def count(event: str, duration_secs: float, **_: str | int) -> None:
        for counter in _counters if event.startswith(STAGES) else ():
            counter.programs += event == LAST_STAGE
            counter.seconds += duration_secs

    jax.monitoring.register_event_duration_secs_listener(count)
