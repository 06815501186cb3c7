"""Plain JAX: the reference, and the back end that runs on any device."""

from collections.abc import Hashable

from kimi_k3.config import Config
from kimi_k3.kernels import PLAIN
from kimi_k3.offload.backends.plain_experts import DecodedToken, PromptChunks
from kimi_k3.offload.machine.backend import Backend, ExpertBatch, ExpertWork
from kimi_k3.offload.memory import footprint


class PlainBackend(Backend):
    """XLA rounds a row differently in arrays of different shapes, so every program here has a fixed shape."""

    def pool_of(self, work: ExpertWork, place: int) -> Hashable:
        return place if work.is_decoding else work.options

    def batch(self, config: Config, works: list[ExpertWork], piece_rows: int) -> ExpertBatch:
        return DecodedToken(config, works[0]) if works[0].is_decoding else PromptChunks(config, works, piece_rows)

    def workspace_bytes(self, config: Config, rows: int, top_k: int, expert_bytes: int, on_gpu: bool) -> int:
        return footprint.workspace_bytes(config, rows) + on_gpu * footprint.decoded_bytes(config)


PLAIN_JAX = PlainBackend(PLAIN, PLAIN)
