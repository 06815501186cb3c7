"""Upper estimates of the memory that a batch needs beside the weights."""

import math
from collections.abc import Sequence

from kimi_k3.config import Config
from kimi_k3.images import PlacedImage
from kimi_k3.kda import SCAN_CHUNK
from kimi_k3.kernels.plain import BAND_WEIGHTS
from kimi_k3.mla import GPU_KEY_BLOCK, KEY_BLOCK
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.vision import BAND

FLOAT = 4  # `approx` is planned as `exact` is
COMPILER_BYTES = 400_000_000  # the compiler at work, its programs, the threads' stacks and the heap's slack
CUDA_BYTES = 2_000_000_000  # in host memory: cuBLAS, the GPU compiler, and JAX's own pinned buffers
CHUNK_OVERHEAD_BYTES = 30_000  # the Python and XLA objects of a chunk


def capacity_for(length: int) -> int:
    """The capacity of MLA's cache, from a short list so that few programs compile. A long one wastes up to 25%."""
    power = max(4 * CHUNK_ROWS, 1 << (length - 1).bit_length())
    return length + -length % (power // 8) if power > 4096 else power


def padded_patches(count: int) -> int:
    """The rows that an image's patches are padded to, also from a short list."""
    return count + -count % max(BAND, (1 << (count - 1).bit_length()) // 8)


def layer_state_bytes(config: Config, capacity: int) -> tuple[int, int]:
    """The size of a KDA layer's state, and of an MLA layer's."""
    kda, mla = config.kda, config.mla
    memory = kda.heads * kda.head_size * (kda.head_size + 3 * (kda.taps - 1) + 5)
    return FLOAT * memory, FLOAT * capacity * (mla.latent_size + mla.shared_key_size)


def state_bytes(config: Config, capacity: int) -> int:
    kda, mla = layer_state_bytes(config, capacity)
    return len(config.kda_layers) * kda + (config.layers - len(config.kda_layers)) * mla


def rollback_bytes(config: Config, rows: int) -> int:
    """The memory that it takes to be able to take back `rows` draft tokens."""
    kda = config.kda
    step = FLOAT * kda.heads * kda.head_size * (3 * (kda.taps - 1) + 5)
    return state_bytes(config, 0) + rows * len(config.kda_layers) * step


def tower_bytes(config: Config, images: Sequence[PlacedImage]) -> int:
    """Two of the tower's largest blocks, every image's patches and vectors, and the work on the largest image."""
    if not images:
        return 0
    vision = images[0].vision
    counts = [padded_patches(math.prod(placed.image.grid(vision))) for placed in images]
    joined = vision.width * vision.merge**2
    block = vision.width * (4 * vision.attention_width + 2 * vision.inner_size)
    weights = 2 * max(block, joined * (joined + config.width), 2 * math.prod(vision.position_grid) * vision.width)
    held = sum(counts) * (vision.width + 2 * config.width // vision.merge**2)
    per_patch = 9 * vision.attention_width + 5 * vision.width + 3 * BAND * vision.heads + 12 * vision.patch**2
    work = max(counts) * per_patch
    return FLOAT * (weights + held + work + 3 * max(math.prod(p.image.size) for p in images))


def chunk_bytes(config: Config, rows: int, top_k: int, ranks: int = 1) -> int:
    """The stream, the experts' input and sum (in pools of up to twice the size) or their outputs, and the routes.

    With several ranks, a device holds the experts' input and sum for as many rows of each of the others.
    """
    widths = (config.bank_size + 3) * config.width + (top_k + 2 if rows == 1 else 4) * config.expert_width
    exchanged = ranks * ((top_k + 4 if rows == 1 else 6) * config.expert_width + 12 * top_k) if ranks > 1 else 0
    return FLOAT * rows * (widths + 2 * config.moe.experts + 12 * top_k + exchanged)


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
