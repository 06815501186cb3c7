"""How near the products come to the machine's limits: memory for one row, arithmetic for many."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kimi_k3.experiments.bench import noise
from kimi_k3.experiments.bench.rates import memory_reader
from kimi_k3.kernels import MXFP4, Dense, Int8, Kernels, Matrix, Window, matmul
from kimi_k3.offload.disk.buffers import allocate, share
from kimi_k3.offload.machine.backend import Backend

COLUMNS = 7168
STREAMED_BYTES = 1 << 30  # far more than any CPU's cache
BLOCKED_ROWS = 6144
MANY = 256
MISALIGNMENT = 8  # all that the release's shards promise
ROUNDS = 9


@dataclass(frozen=True)
class MatmulResult:
    format: str
    one_row_bytes_per_second: float
    one_row_share_of_memory_rate: float
    many_rows_flops: float
    many_rows_share_of_xla: float
    one_row_approx_share_of_memory_rate: float
    many_rows_approx_flops: float


def bench_matmul(backend: Backend) -> list[MatmulResult]:
    """Time each format on random weights, turn about with its yardstick so that both meet the same noise."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return _time_formats(backend)


def _time_formats(backend: Backend) -> list[MatmulResult]:
    product = jax.jit(matmul)
    xla = jax.jit(lambda x, weights: jnp.dot(x, weights, precision="highest"))
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((MANY, COLUMNS), np.float32))
    floats = jnp.asarray(rng.standard_normal((COLUMNS, BLOCKED_ROWS), np.float32))
    read_memory = memory_reader(STREAMED_BYTES)
    results, inputs = [], (x, x.astype(jnp.bfloat16))
    for name, row_bytes in {"int8": COLUMNS + 4, "bf16": 2 * COLUMNS, "mxfp4": COLUMNS * 17 // 32}.items():
        rows = STREAMED_BYTES // row_bytes
        matrix = _matrix(name, rows, backend.decoding_kernels)
        one, one_approx, memory = _race(*(partial(product, own[:1], matrix) for own in inputs), read_memory)
        matrix = _matrix(name, BLOCKED_ROWS, backend.kernels)
        many, many_approx, dot = _race(*(partial(product, own, matrix) for own in inputs), partial(xla, x, floats))
        flops = 2 * MANY * COLUMNS * BLOCKED_ROWS
        exact = rows * row_bytes / one, memory / one, flops / many, dot / many
        results.append(MatmulResult(name, *exact, memory / one_approx, flops / many_approx))
    return results


def product_rate(kernels: Kernels, dtype: np.dtype[Any], rows: int) -> float:
    """The operations a second of one large int8 product, on the CPU."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        x = jnp.asarray(np.random.default_rng(0).standard_normal((rows, COLUMNS), np.float32), dtype)
        [seconds] = _race(partial(jax.jit(matmul), x, _matrix("int8", 2 * BLOCKED_ROWS, kernels)))
    return 2 * rows * COLUMNS * 2 * BLOCKED_ROWS / seconds


def expert_rate(backend: Backend) -> float:
    """The bytes a second of MXFP4 that the CPU multiplies by one row."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        matrix = _matrix("mxfp4", STREAMED_BYTES // (COLUMNS * 17 // 32), backend.decoding_kernels)
        [seconds] = _race(partial(jax.jit(matmul), jnp.ones((1, COLUMNS)), matrix))
    return STREAMED_BYTES / seconds


def _race(*runs: Callable[[], Array]) -> list[float]:
    """The median seconds of each run, after a round that compiles."""

    def seconds(run: Callable[[], Array]) -> float:
        start = time.perf_counter()
        run().block_until_ready()
        return time.perf_counter() - start

    rounds = [[seconds(run) for run in runs] for _ in range(1 + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _matrix(name: str, rows: int, kernels: Kernels) -> Matrix:
    def window(kind: noise.Kind, *shape: int) -> Window:
        sample = noise.sample(kind)
        size = int(np.prod(shape)) * sample.itemsize
        buffer = allocate(MISALIGNMENT + size)
        buffer[MISALIGNMENT:] = np.resize(sample.view(np.uint8), size)
        return Window(share(buffer), jnp.int32(MISALIGNMENT), shape, sample.dtype)

    if name == "int8":
        return Int8(window("int8", rows, COLUMNS), window("row_scales", rows), kernels)
    if name == "mxfp4":
        return MXFP4(window("codes", rows, COLUMNS // 2), window("group_scales", rows, COLUMNS // 32), kernels)
    return Dense(window("bf16", rows, COLUMNS), kernels)
