"""Our Pallas kernels, on an NVIDIA GPU."""

from kimi_k3.config import Config
from kimi_k3.kernels import target
from kimi_k3.kernels.cuda import attention, delta_rule, latents, products, sets, tiles
from kimi_k3.offload.backends import cuda_stages
from kimi_k3.offload.backends.cuda_experts import (
    DECODING_EXPERTS,
    PROMPT_EXPERTS,
    ROUNDED_EXPERTS,
    WINDOW_TILES,
    SortedExperts,
)
from kimi_k3.offload.machine.backend import DECODING_STACKS, Backend, ExpertBatch, ExpertWork
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.footprint import FLOAT

LEAST_CAPABILITY = (8, 0)


class CUDABackend(Backend):
    prompt_stacks = (128, 512, 1024, 1536, 2048)
    decoding_stacks = DECODING_STACKS
    row_step = cut_step = delta_rule.TOKENS
    decoding_copies = DECODING_STACKS[-1]
    rounds_experts = True
    rounded_copies = 2.75 * ROUNDED_EXPERTS  # at most: as they came, in float32, and in three bf16
    apply_stack = staticmethod(cuda_stages.apply_stack)

    def joins_stages(self, is_decoding: bool) -> bool:
        """A decoded token's stage takes less time than its call. A prompt's take long to compile for each variant."""
        return is_decoding

    def batch(self, config: Config, works: list[ExpertWork], piece_rows: int) -> ExpertBatch:
        return SortedExperts(config, works)

    def reverse_batch(self, config: Config, works: list[ExpertWork]) -> ExpertBatch:
        return SortedExperts(config, works)

    def workspace_bytes(self, config: Config, rows: int, top_k: int, expert_bytes: int, on_gpu: bool) -> int:
        """XLA's; and a stack of experts with a window of rows, or a block of MLA's keys, or a widened matrix."""
        of_xla = footprint.workspace_bytes(config, rows)
        expert_row = FLOAT * 5 * (config.expert_width + config.moe.inner_size)
        if rows == 1:
            row = products.DECODING.rows * top_k * expert_row + footprint.token_bytes(config, top_k)
            row += 16 * FLOAT * footprint.inner_size(config)
            row += FLOAT * latents.MOST_RUNS * config.mla.heads * config.mla.latent_size
            return of_xla + DECODING_EXPERTS[-1] * expert_bytes + DECODING_STACKS[-1] * row
        stack = PROMPT_EXPERTS * max(3 * 2 * config.expert_width * config.moe.inner_size, 2 * expert_bytes)
        window = WINDOW_TILES * products.PROMPT.rows * expert_row
        head_size = tiles.side(max(config.mla.key_size, config.mla.value_size))
        keys = FLOAT * (attention.EXPANDED_KEYS + 4 * rows) * config.mla.heads * 2 * head_size
        return of_xla + max(stack + window, keys, on_gpu * footprint.decoded_bytes(config))


CUDA = CUDABackend(sets.FOR_PROMPTS, sets.FOR_DECODING)


def problem() -> str | None:
    """A warning, if the current GPU cannot run these kernels."""
    if target.capability() < LEAST_CAPABILITY:
        return "Using plain JAX, since the GPU kernels need an NVIDIA GPU that multiplies bf16 (Ampere or later)."
    if not tiles.CAN_LAUNCH:
        return "Using plain JAX, which is many times slower. The GPU kernels need the `cuda` extra's jax."
    return None
