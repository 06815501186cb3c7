"""The model's own head, applied to the final hidden states of another engine."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from kimi_k3.experiments.sweep.collector import Place
from kimi_k3.experiments.verification.outside import ReadRows, laid_out
from kimi_k3.kernels import Matrix
from kimi_k3.model import unembed
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.index import HEAD_ROWS
from kimi_k3.offload.machine.compiled import compiled
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.memory.footprint import FLOAT

CAVEAT = "The file has final hidden states. Its logits are made from them by the reference's head."


class HeadLogits:
    """The logits of a group's positions, a slice of the vocabulary at a time.

    The pass does not lend its slice of the head, so this reads a copy, and holds one slice at a time.
    """

    def __init__(self, read: ReadRows, runtime: Runtime) -> None:
        self._read = read
        self._head = runtime.index.locate(runtime.index.schema.head)
        self._slices: dict[int, Matrix] = {}  # by their first token
        runtime.make_room_for(self._demand(runtime))

    def __call__(self, starts: dict[Place, int], first_token: int, shape: tuple[int, ...]) -> Any:
        if first_token not in self._slices:
            self._slices.clear()
            self._slices[first_token] = jax.tree.map(
                lambda tensor: jax.device_put(tensor.rows(first_token, first_token + HEAD_ROWS).read()), self._head
            )
        hidden = laid_out(self._read, starts, shape[0]).astype(np.float32)
        return jax.block_until_ready(_unembed_theirs(self._slices[first_token], hidden))

    def _demand(self, runtime: Runtime) -> Demand:
        config = runtime.config
        tokens = min(HEAD_ROWS, config.vocabulary)
        slice_bytes = sum(tensor.rows(0, tokens).nbytes for tensor in jax.tree.leaves(self._head))
        rows = runtime.machine.packing().sizes[-1]
        # The CPU widens a matrix in small bands, and a GPU whole.
        widened_bytes = FLOAT * tokens * config.width if runtime.machine.gpu else 0
        hidden_bytes = 2 * FLOAT * rows * config.width
        return Demand(
            host_bytes=slice_bytes + hidden_bytes,
            workspace_bytes=slice_bytes + widened_bytes + hidden_bytes + 2 * FLOAT * rows * tokens,
        )


@compiled()
def _unembed_theirs(head: Matrix, hidden: Float[Array, "rows width"]) -> Float[Array, "rows tokens"]:
    return unembed(head, hidden)
