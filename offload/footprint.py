"""Upper estimates of the memory that a batch needs beside the weights."""

from kimi_k3.config import Config
from kimi_k3.kda import CHUNK
from kimi_k3.kernels.plain import BAND_WEIGHTS
from kimi_k3.mla import KEY_BLOCK
from kimi_k3.offload.inventory import HEAD_ROWS

FLOAT = 4  # `approx` is planned as `exact` is
COMPILER_BYTES = 400_000_000  # the compiler at work, its programs, the threads' stacks and the heap's slack
CUDA_BYTES = 2_000_000_000  # in host memory: cuBLAS, the GPU compiler, and JAX's own pinned buffers


def layer_state_bytes(config: Config, capacity: int) -> tuple[int, int]:
    """Of a KDA layer and of an MLA layer."""
    kda, mla = config.kda, config.mla
    memory = kda.heads * kda.head_size * (kda.head_size + 3 * (kda.taps - 1))
    return FLOAT * memory, FLOAT * capacity * (mla.latent_size + mla.shared_key_size)


def state_bytes(config: Config, capacity: int) -> int:
    kda, mla = layer_state_bytes(config, capacity)
    return len(config.kda_layers) * kda + (config.layers - len(config.kda_layers)) * mla


def tile_bytes(config: Config, rows: int, top_k: int) -> int:
    """The stream, the experts' input and sum (in pools of up to twice the size) or their outputs, and the routes."""
    widths = (config.bank_size + 3) * config.width + (top_k + 2 if rows == 1 else 4) * config.expert_width
    return FLOAT * rows * (widths + 2 * config.moe.experts + 12 * top_k)


def decoded_bytes(config: Config) -> int:
    """Off the CPU, a stage's matrices are decoded whole, and a product's three terms are kept apart."""
    channels = max(config.kda.heads * config.kda.head_size, config.mla.heads * config.mla.value_size)
    return FLOAT * config.width * max(config.dense_inner_size, 3 * channels, min(HEAD_ROWS, config.vocabulary))


def workspace_bytes(config: Config, rows: int) -> int:
    """What XLA needs inside the largest stage. A test holds this above the compiler's own figures."""
    kda, mla, moe = config.kda, config.mla, config.moe
    channels, entry = kda.heads * kda.head_size, mla.latent_size + mla.shared_key_size
    mixing = 3 * (config.bank_size + 2) * rows * config.width
    delta_rule = channels * (14 * rows + 3 * kda.head_size + (3 * CHUNK**2 if rows > 1 else 0))
    attention = rows * mla.heads * (5 * entry + 3 * KEY_BLOCK)
    inner = max(config.dense_inner_size, moe.inner_size * max(1, moe.shared_experts), min(HEAD_ROWS, config.vocabulary))
    return FLOAT * (mixing + max(delta_rule, attention, 5 * rows * inner) + 8 * BAND_WEIGHTS)
