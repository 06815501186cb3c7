"""Which device has which experts, and the collective in which their outputs meet."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine import collective
from kimi_k3.offload.machine.hosts import Hosts
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.expert_batches import Mixtures, Route, Sum


@dataclass(frozen=True)
class ExpertParallel:
    """Each device of each process has a share. A process's experts do not depend on its number of devices."""

    hosts: Hosts
    devices: tuple[Any, ...]  # of this process

    @property
    def count(self) -> int:
        return self.hosts.count * len(self.devices)

    @property
    def own(self) -> range:
        return range(self.hosts.index * len(self.devices), (self.hosts.index + 1) * len(self.devices))

    @property
    def placements(self) -> tuple[Any, ...]:
        """For `jax.device_put`. The first device is the default."""
        return (None, *self.devices[1:])

    def owner(self, expert: Any) -> Any:
        return self.hosts.owner(expert) * len(self.devices) + expert // self.hosts.count % len(self.devices)

    def among(self, experts: list[int], device: int) -> list[int]:
        """Those that one of this process's devices has."""
        return experts if self.count == 1 else [e for e in experts if self.owner(e) == self.own[device]]

    def meet(self, how: Any, arrays: list[Any]) -> list[Array]:
        platform = self.devices[0].platform
        first, *others = collective.meet(how, self.hosts.devices(platform, len(self.devices)), arrays)
        if platform == "cpu":  # no copy; every stage would compile again for an array that is committed to its device
            first = jax.device_put(np.asarray(first))
        return [first, *others]


class Meeting:
    """A layer's experts on several devices. Each applies its own to every row, and the partial sums are added.

    Either every process has the same chunks, or, with `homes`, each chunk is on one device alone. Then routes and
    inputs go to all the devices first, and each gets back the sums of its own rows.
    """

    def __init__(
        self,
        config: Config,
        shares: ExpertParallel,
        routes: list[Route],
        homes: list[int] | None,
        piece_rows: int,
        group: int,
    ) -> None:
        self._shares, self._homes, self._latent = shares, homes, config.expert_width
        by_home = [routes] if homes is None else self._exchange(routes, homes)
        self._routes = [route for own in by_home for route in own]
        self._rows = _pool_rows(max(sum(route.rows for route in own) for own in by_home))
        starts = [np.cumsum([0, *(route.rows for route in own)])[:-1].tolist() for own in by_home]
        self._starts = [home * self._rows + start for home, own in enumerate(starts) for start in own]
        self._own = list(zip(routes, self._own_starts(starts), strict=True))
        self._dtype = np.result_type(np.float32, *{r.dtype for r in self._routes if r.dtype == "float64"})
        self.mixtures = []
        for share, device in zip(shares.own, shares.devices, strict=True):
            kept = [r._replace(shares=r.shares * (shares.owner(r.ids) == share), on_device=None) for r in self._routes]
            with jax.default_device(device):
                self.mixtures.append(Mixtures(config, kept, piece_rows, group))

    def put_inputs(self, inputs: Iterator[Float[Array, "rows latent"]]) -> None:
        """Of this process's chunks."""
        if self._homes is None:
            for place, z in enumerate(inputs):
                for device, mixtures in zip(self._shares.placements, self.mixtures, strict=True):
                    mixtures.put_input(place, jax.device_put(z, device))
            return
        pools = [self._zeros(self._rows, self._latent, device) for device in self._shares.devices]
        for z, home, (_, start) in zip(inputs, self._homes, self._own, strict=True):
            pools[home] = stages.put_columns(pools[home], [z], integers(start))
        for pool, mixtures in zip(self._shares.meet(collective.gather, pools), self.mixtures, strict=True):
            for place, (route, start) in enumerate(zip(self._routes, self._starts, strict=True)):
                mixtures.put_input(
                    place, stages.get_columns(pool, integers(start), route.rows, self._latent, route.dtype)
                )

    def sums(self) -> Iterator[Sum]:
        """Of this process's chunks. A traced chunk's norms travel beside its sums."""
        norms = max((route.ids.shape[1] for route in self._routes if route.traced), default=0)
        rows, pools = self._rows * (1 if self._homes is None else self._shares.count), []
        for device in self._shares.devices:
            pools.append(self._zeros(rows, self._latent + norms, device))
            for start, (y, lengths) in zip(self._starts, self.mixtures.pop(0).sums(), strict=True):
                beside = [] if lengths is None else [np.pad(lengths, ((0, len(y) - len(lengths)), (0, 0)))]
                pools[-1] = stages.put_columns(pools[-1], [y, *beside], integers(start))
        pools = self._shares.meet(collective.total if self._homes is None else collective.own_total, pools)
        for home, (route, start) in zip(self._homes or [0] * len(self._own), self._own, strict=True):
            wide = "float64" if route.dtype == "float64" else "float32"
            lengths = None
            if route.traced:
                tokens, k = route.ids.shape
                lengths = np.asarray(pools[home])[start:, self._latent :][:tokens, :k].astype(np.float32)
            yield Sum(stages.get_columns(pools[home], integers(start), route.rows, self._latent, wide), lengths)

    def _exchange(self, routes: list[Route], homes: list[int]) -> list[list[Route]]:
        """The routes of every share's chunks."""
        about = [(self._shares.own[home], *route[2:-1]) for route, home in zip(routes, homes, strict=True)]
        arrays: dict[str, NDArray[Any]] = {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}
        for n, route in enumerate(routes):
            arrays |= {f"ids{n}": np.ascontiguousarray(route.ids), f"shares{n}": np.ascontiguousarray(route.shares)}
        by_home: list[list[Route]] = [[] for _ in range(self._shares.count)]
        for theirs in map(safetensors.numpy.load, self._shares.hosts.exchange(safetensors.numpy.save(arrays))):
            for n, (home, *rest) in enumerate(json.loads(theirs["about"].tobytes())):
                by_home[home].append(Route(theirs[f"ids{n}"], theirs[f"shares{n}"], *rest))
        return by_home

    def _own_starts(self, starts: list[list[int]]) -> list[int]:
        if self._homes is None:
            return starts[0]
        left = [iter(starts[share]) for share in self._shares.own]
        return [next(left[home]) for home in self._homes]

    def _zeros(self, rows: int, columns: int, device: Any) -> Array:
        return jax.numpy.zeros((rows, columns), self._dtype, device=device)


def _pool_rows(rows: int) -> int:
    """Few sizes, so few compilations; a quarter is wasted at most."""
    return rows + -rows % max(1, (1 << (rows - 1).bit_length()) // 8)
