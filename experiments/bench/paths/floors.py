"""The least time in which this machine could move a call's weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax

from kimi_k3.experiments.bench import rates
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.machine.settings import Settings
from kimi_k3.offload.paging.traffic import Traffic

DISK_PROBE_SECONDS = 1.0


@dataclass(frozen=True)
class Moved:
    """The bytes of weights that had to pass each way. A weight counts once, however often a call brought it in."""

    memory: float
    link: float
    disk: float

    def times(self, count: int) -> "Moved":
        return Moved(count * self.memory, count * self.link, count * self.disk)


class Floor(NamedTuple):
    seconds: float
    bound: str  # a field of `Moved`


def moved_by_call(index: WeightIndex, traffic: Traffic, steps: int = 1) -> Moved:
    """For each of the call's `steps`, which need a pass each."""
    used = (traffic.expert_hits + traffic.expert_demand_reads + traffic.expert_read_ahead) / steps
    distinct = min(used, _experts(index))
    repeated_bytes = (used - distinct) * index.expert_bytes
    wasted_bytes = traffic.expert_read_ahead_wasted * index.expert_bytes
    once_bytes = _backbone_bytes(index) + distinct * index.expert_bytes
    link_bytes = (traffic.link_bytes - traffic.link_wasted_bytes) / steps - repeated_bytes
    disk_bytes = (traffic.backbone_bytes + traffic.expert_bytes - wasted_bytes) / steps - repeated_bytes
    return Moved(once_bytes, min(once_bytes, max(0, link_bytes)), min(once_bytes, max(0, disk_bytes)))


def traffic_since(earlier: Traffic, later: Traffic) -> Traffic:
    counts = {name: value for name, value in vars(earlier).items() if isinstance(value, int)}
    return Traffic(**{name: getattr(later, name) - count for name, count in counts.items()})


def moved_by_study(index: WeightIndex, read_bytes: int, on_gpu: bool) -> Moved:
    """A study starts with no weight in memory."""
    once_bytes = min(read_bytes, _backbone_bytes(index) + _experts(index) * index.expert_bytes)
    return Moved(once_bytes, once_bytes * on_gpu, once_bytes)


def _backbone_bytes(index: WeightIndex) -> int:
    return sum(block.nbytes for block in index.backbone)


def _experts(index: WeightIndex) -> int:
    return sum(map(index.config.moe.experts_in, index.config.moe_layers))


class Rates:
    """The best that have been measured, in bytes a second."""

    def __init__(self, settings: Settings, files: Callable[[], set[File]]) -> None:
        self._settings = settings
        self._files = files
        self.measured: dict[str, float] = {}

    def probe(self) -> None:
        """Of the memory and the link. No model may be open, since the probes take memory."""
        gpu = self._settings.gpu
        with jax.default_device(self._settings.device):
            found = {"memory": rates.memory_rate(rates.MEMORY_PROBE_BYTES)}
            if gpu and gpu.driver:
                found["link"] = rates.link_rate(gpu.driver)
        self.measured |= {bound: max(rate, self.measured.get(bound, 0)) for bound, rate in found.items()}

    @functools.cached_property
    def disk(self) -> float:
        """Its probe takes seconds, so it waits until a path has read something."""
        self.measured["disk"] = rates.disk_rate(self._files(), DISK_PROBE_SECONDS)
        return self.measured["disk"]

    def floor(self, moved: Moved) -> Floor:
        known = self.measured | ({"disk": self.disk} if moved.disk else {})
        return max(Floor(getattr(moved, bound) / rate, bound) for bound, rate in known.items())
