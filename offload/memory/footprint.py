"""Upper estimates of the memory that a batch needs beside the weights."""

import math
from collections.abc import Sequence

from kimi_k3.config import Config
from kimi_k3.images import PlacedImage
from kimi_k3.kernels import PLAIN, Kernels
from kimi_k3.kernels.plain import BAND_WEIGHTS
from kimi_k3.mixers import mixers_in
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.machine.packing import MOST_MEMBERS
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.vision import BAND

FLOAT = 4  # `approx` is planned as `exact` is, but for the activations of a sweep on a GPU
COMPILER_BYTES = 400_000_000  # the compiler at work, its programs, the threads' stacks and the heap's slack
CUDA_BYTES = 2_000_000_000  # in host memory: cuBLAS, the GPU compiler, and JAX's own pinned buffers
THREAD_BYTES = 3_500_000  # what each thread of the CPU's kernels keeps
CHUNK_OVERHEAD_BYTES = 30_000  # the Python and XLA objects of a chunk
LEAVING_GROUPS = 2  # whose activations are on their way to host memory, while one computes and another arrives
TURN_SIZES = (1, 8, MOST_MEMBERS)  # of sequences that attend in one call; few, so that few programs compile
TURN_BYTES = 256_000_000  # the most that their states may take
LOADS_AHEAD = 3  # of states that are on their way from host memory to a GPU. A load is at most a turn's
LOADS_BEHIND = 6  # that are on their way back, which is slower and may go on while the layer routes


def power_of_two(count: int) -> int:
    """The least that is not below it."""
    return 1 << (count - 1).bit_length()


def round_up(count: int, least_step: int = 1) -> int:
    """To one of a few sizes, so that few programs compile. Beyond the least step, at most a quarter is wasted."""
    return count + -count % max(least_step, power_of_two(count) // 8)


def pool_rows(rows: int) -> int:
    """Likewise, with fewer sizes among the small ones."""
    return round_up(rows) if rows > 4096 else power_of_two(rows)


def capacity_for(length: int) -> int:
    """The capacity of a state, from a short list so that few programs compile. A long one wastes up to 25%."""
    return pool_rows(max(4 * CHUNK_ROWS, length))


def padded_patches(count: int) -> int:
    """The rows that an image's patches are padded to, also from a short list."""
    return round_up(count, BAND)


def state_bytes(config: Config, capacity: int) -> int:
    """Of a sequence, in all layers."""
    return FLOAT * sum(layers * mixer.state_floats(config, capacity) for mixer, layers in mixers_in(config).items())


def layer_state_bytes(config: Config, capacity: int) -> int:
    """In the layer where it is largest."""
    return FLOAT * max(mixer.state_floats(config, capacity) for mixer in mixers_in(config))


def growing_bytes(config: Config, capacity: int) -> int:
    """The most of a layer's state that follows its capacity."""
    return FLOAT * max(m.state_floats(config, capacity) - m.state_floats(config, 0) for m in mixers_in(config))


def rollback_bytes(config: Config, rows: int) -> int:
    """The memory that it takes to be able to take back `rows` draft tokens."""
    step = FLOAT * sum(layers * mixer.step_floats(config) for mixer, layers in mixers_in(config).items())
    return state_bytes(config, 0) + rows * step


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


def stream_bytes(config: Config, rows: int, itemsize: int = FLOAT) -> int:
    """The part of some rows that can wait in host memory: the stream, `mlp_in` and the shared experts' output."""
    return itemsize * rows * (config.bank_size + 3) * config.width


def row_bytes(config: Config, top_k: int, ranks: int = 1, itemsize: int = FLOAT) -> int:
    """Of a prompt's row in a pass: the stream, the experts' input and sum in pools of up to twice the size, the routes.

    With several ranks, a device holds the experts' input and sum for as many rows of each of the others.
    """
    exchanged = ranks * (6 * config.expert_width + 12 * top_k) if ranks > 1 else 0
    routes = FLOAT * (2 * config.moe.experts + 12 * top_k + exchanged)
    return stream_bytes(config, 1, itemsize) + 2 * (itemsize + FLOAT) * config.expert_width + routes


def token_bytes(config: Config, top_k: int, ranks: int = 1, itemsize: int = FLOAT) -> int:
    """Likewise of a decoded token, whose experts' outputs are kept apart."""
    devices = ranks + 1 if ranks > 1 else 1
    return row_bytes(config, top_k, ranks, itemsize) + devices * FLOAT * top_k * config.expert_width


def turn_size(sequences: int) -> int:
    """With the empty segments that fill it up."""
    return next((size for size in TURN_SIZES if size >= sequences), TURN_SIZES[-1])


def turn_bytes(config: Config, capacity: int, sequences: int) -> int:
    """Where several sequences attend in one call: the spare states that fill it up, and two copies of them all.

    Sparse attention makes one more copy, even of a single state, in the form that it multiplies.
    """
    size = turn_size(sequences)
    one = layer_state_bytes(config, capacity)
    together = 0 if size == 1 else min(TURN_BYTES, size * one)
    return 3 * together + (max(one, together) if config.indexer else 0)


def most_in_a_turn(state_bytes: int) -> int:
    return max(size for size in TURN_SIZES if size == 1 or size * state_bytes <= TURN_BYTES)


def visiting_bytes(config: Config, capacity: int, sequences: int) -> int:
    """What a GPU holds of states that wait in host memory: two groups', and the loads that come and go.

    Beside those that are under way, one is empty and one may still be computing.
    """
    one = layer_state_bytes(config, capacity)
    group = one * turn_size(sequences)
    return 2 * group + (LOADS_AHEAD + LOADS_BEHIND + 2) * min(group, max(one, TURN_BYTES))


def decoded_bytes(config: Config) -> int:
    """Off the CPU, a stage's matrices are decoded whole, and a product's three terms are kept apart."""
    channels = head_channels(config)
    return FLOAT * config.width * max(config.dense_inner_size, 3 * channels, min(HEAD_ROWS, config.vocabulary))


def workspace_bytes(config: Config, rows: int) -> int:
    """What XLA needs inside the largest stage. A test holds this above the compiler's own figures."""
    mixing = 3 * (config.bank_size + 2) * rows * config.width
    attending = max(mixer.workspace(config, PLAIN, rows, 0).attending for mixer in mixers_in(config))
    inner = max(inner_size(config), config.moe.inner_size)
    return FLOAT * (mixing + max(attending, 5 * rows * inner) + 8 * BAND_WEIGHTS)


def kept_bytes(config: Config, top_k: int, itemsize: int = FLOAT) -> int:
    """What the host keeps of a row for the reverse pass: each layer's running sum, its experts' sum and its routes."""
    return itemsize * config.layers * config.width + FLOAT * len(config.moe_layers) * (config.expert_width + 2 * top_k)


def reverse_row_bytes(config: Config, itemsize: int = FLOAT) -> int:
    """Beside `row_bytes`: the stream's gradient, attention's inside, the head's input and the experts' pools."""
    narrow = (config.bank_size + 7) * config.width + 7 * head_channels(config)
    return itemsize * narrow + FLOAT * (2 * config.width + 12 * config.expert_width + 3 * config.moe.experts)


def logit_rows(rows: int) -> int:
    """That a batch of logits is padded to in the reverse pass."""
    return pool_rows(max(8, rows))


def reverse_workspace_bytes(config: Config, rows: int, capacity: int, kernels: Kernels) -> int:
    """What XLA needs inside the largest stage of the reverse pass. A test holds this above its own figures too."""
    attending = max(mixer.workspace(config, kernels, rows, capacity).reversing for mixer in mixers_in(config))
    rowwise = rows * max(8 * inner_size(config), 7 * (config.bank_size + 2) * config.width)
    return FLOAT * (max(attending + 16 * rows * head_channels(config), rowwise) + 8 * BAND_WEIGHTS)


def inner_size(config: Config) -> int:
    """The widest product of the dense layer, the shared experts or a slice of the head."""
    shared = config.moe.inner_size * config.moe.shared_experts
    return max(config.dense_inner_size, shared, min(HEAD_ROWS, config.vocabulary))


def head_channels(config: Config) -> int:
    return max(math.prod(mixer.head_shape(config)) for mixer in mixers_in(config))
