"""Expert parallelism: which device of which process applies which experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from kimi_k3.offload.machine import collective
from kimi_k3.offload.machine.hosts import Facts, Hosts, connecting


@dataclass(frozen=True)
class ExpertParallel:
    """Each device of each process has a rank. A process's experts do not depend on its number of devices."""

    hosts: Hosts
    devices: tuple[Any, ...]  # of this process

    @property
    def count(self) -> int:
        return self.hosts.count * len(self.devices)

    @property
    def is_one_device(self) -> bool:
        """Whether one device of one process applies every expert."""
        return self.count == 1

    @property
    def ranks(self) -> range:
        """The ranks of this process's devices."""
        return range(self.hosts.index * len(self.devices), (self.hosts.index + 1) * len(self.devices))

    @property
    def placements(self) -> tuple[Any, ...]:
        """The devices as `jax.device_put` should get them: None stands for the first, which is the default."""
        return (None, *self.devices[1:])

    def owner(self, expert: Any) -> Any:
        """The rank that applies an expert."""
        return self.hosts.owner(expert) * len(self.devices) + expert // self.hosts.count % len(self.devices)

    def owned_by(self, device: int, experts: list[int]) -> list[int]:
        """Those of `experts` that one of this process's devices applies."""
        return experts if self.is_one_device else [e for e in experts if self.owner(e) == self.ranks[device]]

    def connect(self, facts: Callable[[], Facts]) -> None:
        """Call this while all processes are ready, since a first collective has a short timeout. They must agree."""
        if self.hosts.count == 1:
            return
        with connecting():
            self.hosts.agree(facts)
            self.run_collective(collective.gather, [np.zeros(1, np.int32)] * len(self.devices))

    def run_collective(self, how: Any, arrays: list[Any]) -> list[Array]:
        platform = self.devices[0].platform
        first, *others = collective.run(how, self.hosts.devices(platform, len(self.devices)), arrays)
        if platform == "cpu":  # no copy; every stage would compile again for an array that is committed to its device
            first = jax.device_put(np.asarray(first))
        return [first, *others]
