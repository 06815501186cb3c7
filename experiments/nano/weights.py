"""Weights as they are trained, and their way into the release's format."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.kernels import Dense
from kimi_k3.kernels.formats import dequantize
from kimi_k3.kernels.quantize import quantize_mxfp4
from kimi_k3.model import LayerWeights, Weights
from kimi_k3.offload.checkpoint.folder import INDEX
from kimi_k3.offload.checkpoint.shards import DTYPES, save_arrays
from kimi_k3.offload.disk.writing import write_atomically
from kimi_k3.schema import MXFP4_SUFFIXES, Schema
from kimi_k3.tensor_specs import Spec

Parameters = dict[str, Array]  # float32, by tensor name; a layer's experts are stacked under its first one's name


def specs(config: Config) -> Any:
    """A `Weights` with a `Spec` in each place."""
    schema = Schema(config)
    experts = {layer: schema.expert(layer, 0) for layer in config.moe_layers}
    layers = (LayerWeights(schema.attention(n), schema.feed_forward(n), experts.get(n)) for n in range(config.layers))
    return Weights(schema.embedding, tuple(layers), schema.final, schema.head)


def initialize(config: Config, seed: int) -> Parameters:
    rng = np.random.default_rng(seed)

    def values(spec: Spec) -> NDArray[Any]:
        shape = (config.moe.experts, *spec.shape) if spec.role == "expert" else spec.shape
        if spec.role == "gain":
            return np.ones(shape)
        if spec.name.endswith("dt_bias"):  # memories that last from a couple of tokens to a thousand
            return rng.uniform(-8.5, -2, shape)
        if spec.role == "log_rate" or spec.name.endswith(("correction_bias", "res_proj.weight")):
            return np.zeros(shape)
        return rng.standard_normal(shape) / math.sqrt(1 if spec.role == "embedding" else 2 * shape[-1])

    return {spec.name: jnp.asarray(values(spec), jnp.float32) for spec in jax.tree.leaves(specs(config))}


def as_weights(config: Config, parameters: Parameters) -> Weights:
    """What `forward` takes. Experts are rounded to MXFP4, and the gradient passes straight through the rounding."""

    def rounded(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        fixed = jax.lax.stop_gradient(matrix)
        return dequantize(quantize_mxfp4(fixed)) + (matrix - fixed)

    def place(spec: Spec) -> Any:
        values = jax.vmap(rounded)(parameters[spec.name]) if spec.role == "expert" else parameters[spec.name]
        return Dense(values) if spec.is_matrix else values

    return jax.tree.map(place, specs(config))


def export(raw_config: dict[str, Any], parameters: Parameters, folder: Path) -> None:
    """Write the config, the index and the shards: one for each layer, and one for the rest."""
    config = Config.from_dict(raw_config)
    tree = specs(config)
    weight_map: dict[str, str] = {}
    total = 0
    for number, part in enumerate([*tree.layers, replace(tree, layers=())], 1):
        arrays = {
            n: a for spec in jax.tree.leaves(part) for n, a in _stored(config, spec, parameters[spec.name]).items()
        }
        arrays = {name: arrays[name] for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))}
        name = f"model-{number:05}-of-{config.layers + 1:06}.safetensors"
        save_arrays(folder / name, arrays, {"format": "pt"})
        weight_map |= dict.fromkeys(arrays, name)
        total += sum(array.nbytes for array in arrays.values())
    with write_atomically(folder / INDEX) as file:
        file.write(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}).encode())
    with write_atomically(folder / "config.json") as file:
        file.write(json.dumps(raw_config, indent=2).encode())


def _stored(config: Config, spec: Spec, values: Array) -> dict[str, NDArray[Any]]:
    if spec.role == "expert":
        packed = jax.device_get(jax.jit(jax.vmap(quantize_mxfp4))(values))
        return {
            spec.name.replace(".experts.0.", f".experts.{expert}.") + suffix: stack[expert]
            for suffix, stack in zip(MXFP4_SUFFIXES, (packed.codes, packed.scales), strict=True)
            for expert in range(config.moe.experts)
        }
    array = np.asarray(values).astype(DTYPES["F32" if spec.float32 else "BF16"])
    if spec.role == "log_rate":  # padded as in the release
        array = np.pad(array, (0, max(0, config.kda.head_size - len(array))))
    return {spec.name: array}
