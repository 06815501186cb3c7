"""A block of the backbone that is in use, in each form that the chunks of a pass ask for."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.kda import KDAWeights
from kimi_k3.kernels import Dense, Int8, Matrix, Window, with_kernels
from kimi_k3.kernels.quantize import quantize_int8
from kimi_k3.model import AttentionWeights
from kimi_k3.moe import MoEWeights
from kimi_k3.offload.disk.buffers import allocate
from kimi_k3.ops import MLPWeights

TENSOR_CLASSES = ("kda", "mla", "dense", "shared", "latent", "head")
PIECE_WEIGHTS = 1 << 19


class LeasedBlock:
    """A matrix is rounded to int8 when a run first needs that, to the bits that the stored int8 copy has."""

    def __init__(self, weights: Any, kernels: str, int8: frozenset[str]) -> None:
        """`kernels` and `int8` describe `weights` as they were read."""
        self._weights = weights
        self._forms: dict[tuple[str, frozenset[str], Any], Any] = {(kernels, int8, None): weights}
        self._rounded: dict[int, Int8] = {}

    def weights(self, kernels: str, int8: frozenset[str], device: Any = None) -> Any:
        """For those kernels, with the classes of tensors in `int8` rounded, on `device` or the default one."""

        def convert(path: Any, node: Any) -> Any:
            if not isinstance(node, Dense) or self._class_of(path) not in int8:
                return node
            if id(node) not in self._rounded:
                self._rounded[id(node)] = _round(node)
            return self._rounded[id(node)]

        if (form := (kernels, int8, device)) not in self._forms and device:
            self._forms[form] = jax.tree.map(partial(_move, device), self.weights(kernels, int8))
        elif form not in self._forms:
            weights = jax.tree_util.tree_map_with_path(convert, self._weights, is_leaf=lambda n: isinstance(n, Matrix))
            self._forms[form] = with_kernels(weights, kernels)
        return self._forms[form]

    def clear(self) -> None:
        self._weights, self._forms, self._rounded = None, {}, {}

    def _class_of(self, path: Any) -> str:
        match self._weights:
            case AttentionWeights(mixer=mixer):
                return "kda" if isinstance(mixer, KDAWeights) else "mla"
            case MoEWeights():
                return path[0].name if path[0].name in ("router", "shared") else "latent"
            case MLPWeights():
                return "dense"
        return "head"


def _move(device: Any, array: Any) -> Any:
    """CPU devices share a buffer that they are given as NumPy's."""
    return jax.device_put(np.asarray(array) if device.platform == "cpu" else array, device)


def _round(matrix: Dense) -> Int8:
    stored, (rows, columns) = matrix.values, matrix.shape
    if isinstance(stored, Window):
        raw = np.asarray(stored.buffer)[int(stored.offset) :][: rows * columns * stored.dtype.itemsize]
        values = raw.view(stored.dtype).reshape(rows, columns)
    else:
        values = np.asarray(jnp.copy(stored))  # a GPU's array would keep its host copy for as long as it lives
    codes, scales = allocate(rows * columns).view(np.int8).reshape(rows, columns), np.empty(rows, np.float32)
    step = max(1, PIECE_WEIGHTS // columns)
    for piece in (slice(start, start + step) for start in range(0, rows, step)):
        codes[piece], scales[piece] = quantize_int8(values[piece])
    return Int8(jax.device_put(codes), jax.device_put(scales))
