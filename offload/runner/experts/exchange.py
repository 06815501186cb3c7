"""A layer's routed experts on several devices, and the collectives that bring their inputs and outputs together."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.backends.pools import get_columns, put_columns
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine import collective
from kimi_k3.offload.machine.backend import ExpertWork, Sum, backend_named
from kimi_k3.offload.machine.expert_parallel import ExpertParallel
from kimi_k3.offload.memory.footprint import round_up
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.experts.batches import ExpertBatches, OneDevice
from kimi_k3.router import Routes


def spread(
    config: Config, parallel: ExpertParallel, works: list[ExpertWork], devices: list[Any] | None, piece_rows: int
) -> "OneDevice | ExpertExchange":
    """Give each device its share of the work. `devices` has each group's, unless every process has all the groups."""
    if parallel.is_one_device:
        return OneDevice(config, works, piece_rows)
    homes = None if devices is None else list(map(parallel.placements.index, devices))
    return ExpertExchange(config, parallel, works, homes, piece_rows)


def apply_arriving(source: LayerSource, layer: int, by_device: list[ExpertBatches]) -> None:
    """Apply the experts as they arrive. The devices are given theirs in turn, and compute at the same time."""
    turns = [map(batches.apply, cache.take(layer)) for batches, cache in zip(by_device, source.experts, strict=True)]
    while results := [result for _, turn in source.on_each_device(turns) if (result := next(turn, None))]:
        if not source.settings.runs_ahead and any(cache.is_reading for cache in source.experts):
            jax.block_until_ready(results)


class ExpertExchange:
    """Each device applies its own experts to every row, and the partial sums are added.

    Either every process has the same groups, or each group is only on the device that `homes` names for it.
    Then routes and inputs go to all the devices first, and each device gets back the sums of its own rows.
    """

    def __init__(
        self,
        config: Config,
        parallel: ExpertParallel,
        works: list[ExpertWork],
        homes: list[int] | None,
        piece_rows: int,
    ) -> None:
        self._parallel = parallel
        self._homes = homes
        self._config = config
        by_home = [works] if homes is None else self._exchange(works, homes)
        self.works = [work for of_home in by_home for work in of_home]
        self._given, self._result = map(max, zip((1, 1), *(work.widths(config) for work in self.works), strict=True))
        self._rows = round_up(max(sum(work.rows for work in of_home) for of_home in by_home))
        starts = [np.cumsum([0, *(work.rows for work in of_home)])[:-1].tolist() for of_home in by_home]
        self._starts = [home * self._rows + start for home, of_home in enumerate(starts) for start in of_home]
        self._local = list(zip(works, self._local_starts(starts), strict=True))
        self._dtype = np.float64 if any(work.dtype == "float64" for work in self.works) else np.float32
        self.batches = []
        for rank, device in zip(parallel.ranks, parallel.devices, strict=True):
            share = [work.rerouted(work.ids, work.weights * (parallel.owner(work.ids) == rank)) for work in self.works]
            with jax.default_device(device):
                self.batches.append(ExpertBatches(config, share, piece_rows))

    def put_inputs(self, inputs: Iterable[Float[Array, "rows latent"]]) -> None:
        """Bring the inputs of this process's groups to every device."""
        if self._homes is None:
            for place, z in enumerate(inputs):
                for device, batches in zip(self._parallel.placements, self.batches, strict=True):
                    batches.put_input(place, jax.device_put(z, device))
            return
        pools = [self._zeros(self._rows, self._given, device) for device in self._parallel.devices]
        for z, home, (_, start) in zip(inputs, self._homes, self._local, strict=True):
            pools[home] = put_columns(pools[home], [z], integers(start))
        for pool, batches in zip(self._parallel.run_collective(collective.gather, pools), self.batches, strict=True):
            for place, (work, start) in enumerate(zip(self.works, self._starts, strict=True)):
                columns, _ = work.widths(self._config)
                batches.put_input(place, get_columns(pool, integers(start), work.rows, columns, work.dtype))

    def sums(self) -> Iterator[Sum]:
        """The sums for this process's groups. The norms, where they are wanted, travel beside the sums."""
        norm_columns = max((work.ids.shape[1] for work in self.works if work.with_norms), default=0)
        rows = self._rows * (1 if self._homes is None else self._parallel.count)
        pools = []
        for device in self._parallel.devices:
            pools.append(self._zeros(rows, self._result + norm_columns, device))
            for start, (total, norms) in zip(self._starts, self.batches.pop(0).sums(), strict=True):
                beside = [] if norms is None else [np.pad(norms, ((0, len(total) - len(norms)), (0, 0)))]
                pools[-1] = put_columns(pools[-1], [total, *beside], integers(start))
        pools = self._parallel.run_collective(collective.total if self._homes is None else collective.own_total, pools)
        return self._local_sums(pools)

    def _local_sums(self, pools: list[Array]) -> Iterator[Sum]:
        for home, (work, start) in zip(self._homes or [0] * len(self._local), self._local, strict=True):
            wide = "float64" if work.dtype == "float64" else "float32"
            norms = None
            _, columns = work.widths(self._config)
            if work.with_norms:
                tokens, k = work.ids.shape
                norms = np.asarray(pools[home])[start:, columns:][:tokens, :k].astype(np.float32)
            yield Sum(get_columns(pools[home], integers(start), work.rows, columns, wide), norms)

    def _exchange(self, works: list[ExpertWork], homes: list[int]) -> list[list[ExpertWork]]:
        """The work of every rank's groups."""
        ranks = self._parallel.ranks
        about = [(ranks[home], work.backend.name, *work.options) for work, home in zip(works, homes, strict=True)]
        arrays: dict[str, NDArray[Any]] = {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}
        for n, work in enumerate(works):
            arrays |= {f"ids{n}": np.ascontiguousarray(work.ids), f"weights{n}": np.ascontiguousarray(work.weights)}
        by_home: list[list[ExpertWork]] = [[] for _ in range(self._parallel.count)]
        for theirs in map(safetensors.numpy.load, self._parallel.hosts.exchange(safetensors.numpy.save(arrays))):
            for n, (home, backend, *options) in enumerate(json.loads(theirs["about"].tobytes())):
                routes = Routes(theirs[f"ids{n}"], theirs[f"weights{n}"])
                by_home[home].append(ExpertWork.with_options(routes, backend_named(backend), options))
        return by_home

    def _local_starts(self, starts: list[list[int]]) -> list[int]:
        if self._homes is None:
            return starts[0]
        left = [iter(starts[rank]) for rank in self._parallel.ranks]
        return [next(left[home]) for home in self._homes]

    def _zeros(self, rows: int, columns: int, device: Any) -> Array:
        return jax.numpy.zeros((rows, columns), self._dtype, device=device)
