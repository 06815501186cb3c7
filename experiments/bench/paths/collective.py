"""One of the processes of the path `collective`. It prints the median seconds in which they add up a token's sums."""

import statistics
import sys
import time

import jax.numpy as jnp

from kimi_k3.experiments.bench.synthetic import K3
from kimi_k3.offload.api.settings import make_settings
from kimi_k3.offload.machine import collective

ROUNDS = 300


def collective_seconds(coordinator: str, processes: int, rank: int) -> float:
    parallel = make_settings(coordinator=coordinator, num_processes=processes, process_id=rank).parallel
    row = jnp.ones((1, K3.expert_width))
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        parallel.run_collective(collective.total, [row])
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


if __name__ == "__main__":
    print(collective_seconds(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
