"""A block of the backbone that is in use, in each form that the chunks of a pass ask for."""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from kimi_k3.attention import AttentionWeights
from kimi_k3.config import Config
from kimi_k3.kernels import Dense, Kernels, Matrix, with_kernels
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.quantize import quantize, rounding_for
from kimi_k3.kernels.simulated import Grid, Weights, apply_registered, grid_named, simulate
from kimi_k3.mixers import MIXERS, mixer_of
from kimi_k3.moe import MoEWeights
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.ops import MLPWeights

MIXER_CLASSES = tuple(dict.fromkeys(mixer.tensor_class for mixer in MIXERS.values()))
TENSOR_CLASSES = (*MIXER_CLASSES, "dense", "shared", "latent", "head")

Rounded = frozenset[tuple[str, str]]  # classes of tensors, each with the format that it is rounded to


class Simulated(NamedTuple):
    """A class of tensors whose quantisation is simulated in some layers. The head is the layer after the last."""

    kind: str  # one of TENSOR_CLASSES, or "experts"
    layers: frozenset[int]
    format: str


def classes_in(config: Config, layer: int) -> list[str]:
    if layer == config.layers:
        return ["head"]
    routed = ["experts", *["shared"] * bool(config.moe.shared_experts), *["latent"] * bool(config.moe.latent_size)]
    return [mixer_of(config, layer).tensor_class, *(routed if layer in config.moe_layers else ["dense"])]


def formats_in(simulated: tuple[Simulated, ...], layer: int) -> dict[str, str]:
    """By class. A later one wins."""
    return {own.kind: own.format for own in simulated if layer in own.layers}


def simulated_expert(expert: Packed, name: str) -> Packed:
    """In float32."""
    shapes = [matrix.shape for matrix in jax.eval_shape(_matrices_in, expert)]
    if grid := grid_named(name):
        buffer = _simulate_expert(expert, grid)
    else:
        arrays = [_on_host(matrix, name).ravel() for matrix in _matrices_in(expert)]
        buffer = jax.device_put(np.concatenate(arrays).view(np.uint8))
    floats = np.dtype(np.float32)
    placeholders: list[Any] = [0] * len(shapes)
    layout = jax.tree.structure(MLPWeights(*map(Dense, placeholders))), tuple((shape, floats) for shape in shapes)
    sizes = [floats.itemsize * rows * columns for rows, columns in shapes]
    return Packed(buffer, integers(tuple(accumulate(sizes[:-1], initial=0))), layout, expert.kernels)


class LeasedBlock:
    """A matrix is rounded when a run first needs that, to the bits that the stored copy has."""

    def __init__(self, weights: Any, kernels: Kernels, rounded: Rounded, layer: int) -> None:
        """`kernels` and `rounded` describe `weights` as they were read."""
        self._weights, self._layer = weights, layer
        self._forms: dict[tuple[Any, ...], Any] = {(kernels, rounded, None): weights}
        self._matrices: dict[tuple[int, str], Matrix] = {}

    def weights(
        self, kernels: Kernels, rounded: Rounded, device: Any = None, simulated: tuple[Simulated, ...] = ()
    ) -> Any:
        """For those kernels, with each class of tensors in its format, on `device` or the default one."""
        formats, imitated = dict(rounded), formats_in(simulated, self._layer)

        def convert(path: Any, node: Any) -> Any:
            if isinstance(node, Matrix) and (name := imitated.get(class_of(self._weights, path))):
                if (key := (id(node), f"simulated {name}")) not in self._matrices:
                    self._matrices[key] = Dense(_simulated(node, name))
                return self._matrices[key]
            if not isinstance(node, Dense) or (kind := class_of(self._weights, path)) not in formats:
                return node
            rounding = rounding_for(formats[kind], node.shape[1])
            if (key := (id(node), rounding.name)) not in self._matrices:
                self._matrices[key] = _quantize(node, rounding)
            return self._matrices[key]

        if (form := (kernels, rounded, device, *imitated.items())) not in self._forms and device:
            self._forms[form] = jax.tree.map(partial(_move, device), self.weights(kernels, rounded, None, simulated))
        elif form not in self._forms:
            weights = jax.tree_util.tree_map_with_path(convert, self._weights, is_leaf=lambda n: isinstance(n, Matrix))
            self._forms[form] = with_kernels(weights, kernels)
        return self._forms[form]

    def clear(self) -> None:
        self._weights, self._forms, self._matrices = None, {}, {}


def class_of(weights: Any, path: Any) -> str:
    """Of the matrix at that path in a block. The router and the indexer are in none of TENSOR_CLASSES."""
    match weights:
        case AttentionWeights(mixer=mixer):
            return "indexer" if path[1].name == "indexer" else mixer.tensor_class
        case MoEWeights():
            return path[0].name if path[0].name in ("router", "shared") else "latent"
        case MLPWeights():
            return "dense"
    return "head"


def _move(device: Any, array: Any) -> Any:
    """CPU devices share a buffer that they are given as NumPy's."""
    return jax.device_put(np.asarray(array) if device.platform == "cpu" else array, device)


_quantize = Program(quantize, static_argnames="rounding")
_simulate = Program(simulate, static_argnames="grid")
_dequantize = Program(dequantize)


def _simulated(matrix: Matrix, name: str) -> Float[Array, "rows columns"]:
    grid = grid_named(name)
    return _simulate(matrix, grid) if grid else jax.device_put(_on_host(matrix, name))


def _on_host(matrix: Matrix, name: str) -> Weights:
    """The result is a copy, since a user's function may keep its array and write to it again."""
    return np.array(apply_registered(name, np.array(_dequantize(matrix), np.float32)), order="C")


@compiled(static_argnames="grid")
def _simulate_expert(expert: Packed, grid: Grid) -> UInt8[Array, "bytes"]:
    values = jnp.concatenate([simulate(matrix, grid).ravel() for matrix in _matrices_in(expert)])
    return jax.lax.bitcast_convert_type(values, jnp.uint8).ravel()


def _matrices_in(expert: Packed) -> list[Matrix]:
    weights = expert.unpack()
    return [weights.gate, weights.up, weights.down]
