"""Sweeps by one process and by two, with each process's reads of experts throttled; and the time of a collective.

A benchmark: `python -P THIS_FILE`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from cluster import free_address, together

THROTTLED = """
import time
from kimi_k3.offload.paging import reader

start = reader.Reader.start
def slow(self, block, buffer, urgency):
    begun = start(self, block, buffer, urgency)
    if "expert" in block.name:
        begun.pieces[self._lane("throttle", 1).submit(urgency, lambda: time.sleep(%f))] = "throttle", 0
    return begun
reader.Reader.start = slow
"""
COLLECTIVE = """
import statistics, sys, time
import jax.numpy as jnp
from kimi_k3.offload.machine import collective
from kimi_k3.offload.api.settings import make_settings

parallel = make_settings(coordinator=sys.argv[1], num_processes=int(sys.argv[2]), process_id=int(sys.argv[3])).parallel
seconds, row = [], jnp.ones((1, 3584))
for _ in range(300):
    start = time.perf_counter()
    parallel.run_collective(collective.total, [row])
    seconds.append(time.perf_counter() - start)
print(statistics.median(seconds))
"""
EXPERTS = 8 * 80  # of k3-nano


def sweep(processes, seconds_per_expert):
    with tempfile.TemporaryDirectory() as out:
        command = ["ablate", "--top_k", 8, "--max_tokens", 6000, "--out", out, "--json"]
        return json.loads(together([command] * processes, THROTTLED % seconds_per_expert)[0].out)


def collective_seconds(processes):
    start = [sys.executable, "-P", "-c", COLLECTIVE, free_address(), str(processes)]
    running = [subprocess.Popen([*start, str(index)], stdout=subprocess.PIPE) for index in range(processes)]
    return max(float(process.communicate()[0]) for process in running)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    for count in (1, 2):
        sweep(count, 0)  # compiles
    delay = 9 * sweep(1, 0)["seconds"] / EXPERTS
    one, two = sweep(1, delay), sweep(2, delay)
    print(f"one process: {one['seconds']:.1f} s, {delay * EXPERTS / one['seconds']:.2f} of it reading experts")
    print(f"two processes: {two['seconds']:.1f} s, {one['seconds'] / two['seconds']:.2f} times as fast")
    print("expert bytes:", one["expert_bytes_by_process"], two["expert_bytes_by_process"])
    for count in (2, 4):
        print(f"a token's collective between {count} processes: {1000 * collective_seconds(count):.1f} ms")
