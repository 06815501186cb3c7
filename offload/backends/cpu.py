"""Our C++ kernels, on one of the CPU's instruction sets."""

import functools

from kimi_k3.config import Config
from kimi_k3.kernels import library
from kimi_k3.kernels.cpu import kernels_on
from kimi_k3.kernels.cpu.direct import HostExpert, WeightedSum
from kimi_k3.mixers import mixers_in
from kimi_k3.offload.backends.cpu_experts import GroupedExperts
from kimi_k3.offload.machine.backend import DECODING_STACKS, Backend, ExpertBatch, ExpertWork
from kimi_k3.offload.machine.settings import CHUNK_ROWS
from kimi_k3.offload.memory import footprint

# `HostExpert` and `WeightedSum` are for the CPU's share of a GPU's work.
__all__ = ["DECODES_ON", "CPUBackend", "HostExpert", "WeightedSum", "backend_on"]

# Each instruction set, with the one that it decodes on: bf16 instructions gain nothing where memory is the limit.
DECODES_ON = {"amx": "avx512", "avx512bf16": "avx512", "avx512": "avx512", "avx2": "avx2", "neon": "neon"}


class CPUBackend(Backend):
    prompt_stacks = (8, 32, 128, 256, 384, 512)
    decoding_stacks = DECODING_STACKS
    cut_step = 1
    rounds_experts = True
    rounded_copies = 0.25  # a band for each thread

    def joins_stages(self, is_decoding: bool) -> bool:
        return True

    def alternatives(self) -> list[Backend]:
        names = {DECODES_ON[name] for name in library.instruction_sets()} - {self.decoding_kernels.name}
        return [backend_on(name) for name in sorted(names)]

    def batch(self, config: Config, works: list[ExpertWork], piece_rows: int) -> ExpertBatch:
        return GroupedExperts(config, works)

    def workspace_bytes(self, config: Config, rows: int, top_k: int, expert_bytes: int, on_gpu: bool) -> int:
        in_plain_jax = footprint.workspace_bytes(config, min(rows, CHUNK_ROWS))  # which some arm of a study may run
        return max(
            in_plain_jax, self.stacked_workspace_bytes(config, DECODING_STACKS[-1] if rows == 1 else rows, top_k)
        )

    def stacked_workspace_bytes(self, config: Config, rows: int, top_k: int) -> int:
        """With the kernels' own memory and a decoding group's padding."""
        mixers = [mixer.workspace(config, self.kernels, rows, 0) for mixer in mixers_in(config)]
        softmaxes = 32 * (256 + config.mla.heads + 32) * (config.mla.latent_size + 2)  # as in kernels/native/rows.cc
        attending = rows * max(m.projected for m in mixers) + max(m.attending for m in mixers) + softmaxes
        expert_row = 3 * (config.expert_width + config.moe.inner_size)
        experts = min(1024, rows * top_k) * expert_row  # as in kernels/native/products.cc
        largest = max(attending, rows * 4 * footprint.inner_size(config), experts) + 3 * rows * config.width
        return footprint.FLOAT * largest + DECODING_STACKS[-1] * footprint.token_bytes(config, top_k)


@functools.cache
def backend_on(instruction_set: str) -> CPUBackend:
    return CPUBackend(kernels_on(instruction_set), kernels_on(DECODES_ON[instruction_set]))
