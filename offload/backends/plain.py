"""Plain JAX: the reference, and the back end that runs on any device."""

from collections.abc import Hashable

from kimi_k3.config import Config
from kimi_k3.kernels import PLAIN, target
from kimi_k3.offload.backends.plain_experts import DecodedToken, PooledRows
from kimi_k3.offload.machine.backend import DECODING_STACKS, Backend, ExpertBatch, ExpertWork
from kimi_k3.offload.machine.packing import Packing
from kimi_k3.offload.memory import footprint


class PlainBackend(Backend):
    """XLA rounds a row differently in arrays of different shapes, so every program here has a fixed shape."""

    def packing(self, chunk_rows: int, most_rows: int) -> Packing:
        """On an NVIDIA GPU many decoded rows cost about what one does, so every group of them is a full stack."""
        if chunk_rows == 1 and stacks_tokens():
            return Packing(DECODING_STACKS[-1:])
        return super().packing(chunk_rows, most_rows)

    def pool_of(self, work: ExpertWork, place: int) -> Hashable:
        return place if work.rows == 1 else work.options

    def batch(self, config: Config, works: list[ExpertWork], piece_rows: int) -> ExpertBatch:
        rows = works[0].rows
        return DecodedToken(config, works[0]) if rows == 1 else PooledRows(config, works, min(rows, piece_rows))

    def workspace_bytes(self, config: Config, rows: int, top_k: int, expert_bytes: int, on_gpu: bool) -> int:
        if not on_gpu:
            return footprint.workspace_bytes(config, rows)
        padding_bytes = DECODING_STACKS[-1] * footprint.token_bytes(config, top_k) if rows == 1 else 0
        of_xla = footprint.workspace_bytes(config, max(rows, DECODING_STACKS[-1]))
        return of_xla + padding_bytes + footprint.decoded_bytes(config)


def stacks_tokens() -> bool:
    return target.platform() == "gpu"


PLAIN_JAX = PlainBackend(PLAIN, PLAIN)
