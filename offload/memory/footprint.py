"""Upper estimates of the memory that a batch needs beside the weights."""

import math
from collections.abc import Sequence

from kimi_k3.config import Config
from kimi_k3.kda import SCAN_CHUNK
from kimi_k3.kernels.plain import BAND_WEIGHTS
from kimi_k3.mla import GPU_KEY_BLOCK, KEY_BLOCK
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.generation.prompts import PlacedImage
from kimi_k3.offload.runner.batch import CHUNK_ROWS, padded_patches
from kimi_k3.vision import BAND

FLOAT = 4  # `approx` is planned as `exact` is
COMPILER_BYTES = 400_000_000  # the compiler at work, its programs, the threads' stacks and the heap's slack
CUDA_BYTES = 2_000_000_000  # in host memory: cuBLAS, the GPU compiler, and JAX's own resident buffers


def layer_state_bytes(config: Config, capacity: int) -> tuple[int, int]:
    """Of a KDA layer and of an MLA layer."""
    kda, mla = config.kda, config.mla
    memory = kda.heads * kda.head_size * (kda.head_size + 3 * (kda.taps - 1) + 5)
    return FLOAT * memory, FLOAT * capacity * (mla.latent_size + mla.shared_key_size)


def state_bytes(config: Config, capacity: int) -> int:
    kda, mla = layer_state_bytes(config, capacity)
    return len(config.kda_layers) * kda + (config.layers - len(config.kda_layers)) * mla


def tape_bytes(config: Config, rows: int) -> int:
    """What lets `rows` tokens be taken back."""
    kda = config.kda
    step = FLOAT * kda.heads * kda.head_size * (3 * (kda.taps - 1) + 5)
    return state_bytes(config, 0) + rows * len(config.kda_layers) * step


def tower_bytes(config: Config, images: Sequence[PlacedImage]) -> int:
    """Two of the tower's largest blocks, every image's patches and vectors, and the work on the largest image."""
    if not images:
        return 0
    vision = images[0].vision
    counts, joined = (
        [padded_patches(math.prod(p.image.grid(vision))) for p in images],
        vision.width * vision.merge**2,
    )
    block = vision.width * (4 * vision.attention_width + 2 * vision.inner_size)
    weights = 2 * max(block, joined * (joined + config.width), 2 * math.prod(vision.position_grid) * vision.width)
    held = sum(counts) * (vision.width + 2 * config.width // vision.merge**2)
    work = max(counts) * (
        9 * vision.attention_width + 5 * vision.width + 3 * BAND * vision.heads + 12 * vision.patch**2
    )
    return FLOAT * (weights + held + work + 3 * max(math.prod(p.image.size) for p in images))


def chunk_bytes(config: Config, rows: int, top_k: int, shares: int = 1) -> int:
    """The stream, the experts' input and sum (in pools of up to twice the size) or their outputs, and the routes.

    With several shares, a device holds the experts' input and sum for as many rows of each of the others.
    """
    widths = (config.bank_size + 3) * config.width + (top_k + 2 if rows == 1 else 4) * config.expert_width
    meeting = shares * ((top_k + 4 if rows == 1 else 6) * config.expert_width + 12 * top_k) if shares > 1 else 0
    return FLOAT * rows * (widths + 2 * config.moe.experts + 12 * top_k + meeting)


def decoded_bytes(config: Config) -> int:
    """Off the CPU, a stage's matrices are decoded whole, and a product's three terms are kept apart."""
    channels = max(config.kda.heads * config.kda.head_size, config.mla.heads * config.mla.value_size)
    return FLOAT * config.width * max(config.dense_inner_size, 3 * channels, min(HEAD_ROWS, config.vocabulary))


def workspace_bytes(config: Config, rows: int) -> int:
    """What XLA needs inside the largest stage. A test holds this above the compiler's own figures."""
    kda, mla, moe = config.kda, config.mla, config.moe
    channels, entry = kda.heads * kda.head_size, mla.latent_size + mla.shared_key_size
    mixing = 3 * (config.bank_size + 2) * rows * config.width
    delta_rule = channels * (14 * rows + 3 * kda.head_size + (3 * SCAN_CHUNK**2 if rows > 1 else 0))
    attention = rows * mla.heads * (5 * entry + 3 * (GPU_KEY_BLOCK if rows > CHUNK_ROWS else KEY_BLOCK))
    inner = max(config.dense_inner_size, moe.inner_size * max(1, moe.shared_experts), min(HEAD_ROWS, config.vocabulary))
    return FLOAT * (mixing + max(delta_rule, attention, 5 * rows * inner) + 8 * BAND_WEIGHTS)
