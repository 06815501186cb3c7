"""The best rates at which this machine reads its disk and its memory, and copies to its GPU."""

import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kimi_k3.kernels import library, target
from kimi_k3.offload.disk.buffers import PAGE, Buffer, allocate
from kimi_k3.offload.disk.files import File
from kimi_k3.offload.machine.cuda import Driver

# Threads, and the bytes that each reads at a time.
DISK_SETTINGS = [(2, 4 << 20), (8, 4 << 20), (32, 4 << 20), (2, 32 << 20), (4, 32 << 20), (8, 32 << 20)]
SUSTAINED_SECONDS = 4.0
MEMORY_PROBE_BYTES = 1 << 30  # far more than any processor's cache
MEMORY_ROUNDS = 12
LINK_BYTES = 256 << 20


def disk_rate(files: Iterable[File], most_seconds: float = SUSTAINED_SECONDS) -> float:
    """Bytes a second of uncached reads at random places: a short trial of each setting, then a long one of the best."""
    sizes = {file: file.path.stat().st_size for file in files}
    seconds = min(most_seconds, max(0.1, sum(sizes.values()) / 1e9))
    memory = allocate(max(threads * size for threads, size in DISK_SETTINGS))
    memory[::PAGE] = 0

    def read_until(deadline: float, buffer: Buffer) -> int:
        total = 0
        while time.perf_counter() < deadline:
            [file] = random.choices(list(sizes), list(sizes.values()))
            size = min(len(buffer), sizes[file])
            start = PAGE * random.randint(0, (sizes[file] - size) // PAGE)
            file.read(start, start + size, buffer)
            total += size
        return total

    def trial(setting: tuple[int, int], seconds: float) -> float:
        (threads, size), start = setting, time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            total = sum(pool.map(partial(read_until, start + seconds), np.split(memory[: threads * size], threads)))
        return total / (time.perf_counter() - start)

    return trial(max(DISK_SETTINGS, key=partial(trial, seconds=seconds / 8)), seconds)


def memory_reader(size: int) -> Callable[[], Array]:
    """A function that reads `size` bytes of the current device's memory once."""
    if target.platform() != "cpu":
        return partial(jax.jit(jnp.sum), jnp.ones(size // 4))
    values = allocate(size).view(np.float32)
    values[:] = 1
    try:
        library.instruction_sets()
    except library.UnavailableError:
        read = jax.jit(jnp.sum)
    else:
        read = jax.jit(library.sum_squares)
    return partial(read, jax.device_put(values))


def memory_rate(size: int) -> float:
    read, seconds = memory_reader(size - size % PAGE), []
    for _ in range(MEMORY_ROUNDS):
        start = time.perf_counter()
        read().block_until_ready()
        seconds.append(time.perf_counter() - start)
    return size / min(seconds)


def link_rate(driver: Driver) -> float:
    """The rate of the driver's own large copies from pinned memory, without JAX."""
    source, target = allocate(LINK_BYTES), jnp.zeros(LINK_BYTES, jnp.uint8).block_until_ready()
    return LINK_BYTES / min(driver.copy_seconds(source, target.unsafe_buffer_pointer()) for _ in range(MEMORY_ROUNDS))
