"""A whole checkpoint in memory, for `kimi_k3.forward`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.arguments import checked
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels import Matrix, choose_kernels, with_kernels
from kimi_k3.model import LayerWeights, Weights
from kimi_k3.offload.api.settings import KERNELS
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hosts import ALONE
from kimi_k3.offload.runner.spec import require_choice


@checked
def load_weights(model: ModelName = NANO, *, kernels: str = "jax") -> tuple[Config, Weights]:
    """Matrices stay in their stored formats. The default, plain JAX, is the one that can be differentiated."""
    require_choice("kernels", kernels, KERNELS)
    checkpoint = open_checkpoint(model)
    config, index = checkpoint.config, checkpoint.index
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if size > limits.default_budget():
        raise K3Error(f"{checkpoint.folder} has {format_size(size)} of weights, too many to hold; `load` pages them.")
    checkpoint.warn_of_fetches(ALONE, [config.moe.experts])
    schema = index.schema

    def read(specs: Any) -> Any:
        return jax.tree.map(_read, index.locate(specs), is_leaf=lambda node: isinstance(node, Matrix))

    def layer_weights(layer: int) -> LayerWeights:
        experts = None
        if layer in config.moe_layers:
            each = [index.expert(layer, expert).tree for expert in range(config.moe.experts)]
            experts = jax.tree.map(lambda *tensors: jnp.array(np.stack([t.read() for t in tensors])), *each)
        return LayerWeights(read(schema.attention(layer)), read(schema.feed_forward(layer)), experts)

    layers = tuple(layer_weights(layer) for layer in range(config.layers))
    weights = Weights(jnp.array(index.embedding.read()), layers, read(schema.final), read(schema.head))
    return config, weights if kernels == "jax" else with_kernels(weights, choose_kernels(jax.default_backend()))


def _read(node: Any) -> Any:
    if isinstance(node, Matrix):
        return jax.tree.map(lambda tensor: jnp.array(tensor.read()), node)
    return jnp.array(node.read().astype(np.float32))
