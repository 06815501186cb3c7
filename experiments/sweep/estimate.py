"""What a sweep will read, and roughly how long it will take."""

import datetime
import time

import jax
import numpy as np

from kimi_k3.experiments.sweep.sweep import Sweep
from kimi_k3.kernels import Dense, Matrix, matmul
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.runner.stages import stage

PROBE_WIDTH, GPU_PROBE_WIDTH = 1024, 8192
PROBE_SHARE = 0.005  # of the bytes to be read, and at most PROBE_BYTES
PROBE_BYTES = 64 << 20
CHUNK_LAYER_SECONDS = 0.006  # dispatch and elementwise work, which is most of a small model's time
EXPERT_CALL_SECONDS = 0.0003


def estimate(sweep: Sweep, waves: list[range]) -> str:
    """The plan and the estimate as text. The bytes are this process's, and at most: a wave may skip some experts."""
    index, config = sweep.runner.weights.index, sweep.runner.config
    experts = [index.expert(layer, 0) for layer in config.moe_layers]
    backbone_weights, expert_weights = (sum(map(_weights, blocks)) for blocks in (index.backbone, experts))
    lengths = [[len(sweep.documents[document].ids) for document in wave] for wave in waves]
    ks, tokens = [arm.spec.top_k for arm in sweep.arms], sum(map(sum, lengths))
    routed = sum(min(config.moe.experts, sum(ks) * sum(wave)) for wave in lengths)
    size = len(waves) * sum(block.nbytes for block in index.backbone) + routed * sum(block.nbytes for block in experts)

    settings = sweep.runner.settings
    size -= routed * sum(block.nbytes for block in experts) * (settings.hosts.count - 1) // settings.hosts.count
    rows, width = settings.chunk_rows, GPU_PROBE_WIDTH if settings.gpu else PROBE_WIDTH
    with jax.default_device(settings.device):
        rates = {kernels: _flops(kernels, rows, width) for kernels in {arm.spec.kernels for arm in sweep.arms}}
    compute = 0.0
    for arm, k in zip(sweep.arms, ks, strict=True):
        slowness = 10 if arm.decoding else 2 if arm.spec.numerics == "float64" else 1
        compute += slowness * 2 * tokens * (backbone_weights + k * expert_weights) / rates[arm.spec.kernels]
        if arm.decoding:
            compute += tokens * config.layers * k * EXPERT_CALL_SECONDS
        else:
            chunks = sum(-(-length // rows) for wave in lengths for length in wave)
            compute += chunks * config.layers * CHUNK_LAYER_SECONDS
    disk_rate = _disk_rate(index.embedding, min(PROBE_BYTES, int(PROBE_SHARE * size)))
    seconds = max(compute / settings.parallel.count, size / disk_rate)
    return (
        f"{sweep.plan}\n{tokens:,} tokens under {len(sweep.arms)} arm(s), in {len(waves)} wave(s): "
        f"at most {format_size(size)} to read, roughly {datetime.timedelta(seconds=round(seconds))} after compiling."
    )


def _weights(block: Block) -> int:
    nodes = jax.tree.leaves(block.tree, is_leaf=lambda node: isinstance(node, Matrix))
    return sum(int(np.prod(node.shape)) for node in nodes)


def _flops(kernels: str, rows: int, width: int) -> float:
    x, product = jax.device_put(np.ones((rows, width), np.float32)), stage(matmul)
    matrix = Dense(jax.device_put(np.ones((width, width), DTYPES["BF16"])), kernels)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        product(x, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * rows * width**2 / min(seconds)


def _disk_rate(table: Tensor, size: int) -> float:
    rows, start = table.rows(0, max(1, size * table.shape[0] // table.nbytes)), time.perf_counter()
    rows.read()
    return rows.nbytes / (time.perf_counter() - start)
