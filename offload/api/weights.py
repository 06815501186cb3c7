"""Reading one of a model's weights, by its name."""

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.changes import changed, in_floats
from kimi_k3.kernels import with_kernels
from kimi_k3.offload.api.runtime import Runtime
from kimi_k3.offload.checkpoint.reach import require_matrix
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.weight_names import named


def read_weight(runtime: Runtime, name: str) -> NDArray[np.float32]:
    index = runtime.checkpoint.index
    stored_spec = index.spec_named(name)
    if not (matrix := named(runtime.config, name)):
        return index.locate(stored_spec).read().astype(np.float32)
    require_matrix(index, f"The weight {matrix.name}", matrix.layer)
    spec = runtime.spec.with_edits(runtime.config, (), runtime.settings.chunk_rows)
    with runtime.turn(), jax.default_device(runtime.settings.device):
        stored = with_kernels(index.read_matrix(stored_spec), spec.backend.decoding_kernels)
        return np.array(alone(in_floats, changed(alone, stored, spec.changes.of(matrix))))
