"""A whole checkpoint in memory, for `kimi_k3.forward`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kimi_k3.arguments import checked
from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.kernels import Matrix, with_kernels
from kimi_k3.model import LayerWeights, Weights
from kimi_k3.offload.api.settings import KERNELS
from kimi_k3.offload.backends import choose_backend
from kimi_k3.offload.checkpoint.places import NANO, ModelName
from kimi_k3.offload.disk.sizes import format_size
from kimi_k3.offload.generation.prompts import Images, PromptLike, make_prompt, open_images
from kimi_k3.offload.installer.opening import open_checkpoint
from kimi_k3.offload.machine import limits
from kimi_k3.offload.machine.hosts import ALONE
from kimi_k3.offload.runner.spec import require_choice
from kimi_k3.schema import tower_schema
from kimi_k3.vision import Pixels, TowerWeights


@checked
def load_weights(model: ModelName = NANO, *, kernels: str = "jax", vision: bool = False) -> tuple[Config, Weights]:
    """Matrices stay in their stored formats. With `vision`, the tower comes too, so that `forward` can take images."""
    require_choice("kernels", kernels, KERNELS)
    checkpoint = open_checkpoint(model)
    config, index = checkpoint.config, checkpoint.index
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if size > limits.default_budget():
        raise K3Error(f"{checkpoint.folder} has {format_size(size)} of weights, too many to hold; `load` pages them.")
    checkpoint.warn_of_fetches(ALONE, [config.moe.experts])
    schema = index.schema

    def read_located(tensors: Any) -> Any:
        return jax.tree.map(_read, tensors, is_leaf=lambda node: isinstance(node, Matrix))

    def read(specs: Any) -> Any:
        return read_located(index.locate(specs))

    def layer_weights(layer: int) -> LayerWeights:
        experts = None
        if layer in config.moe_layers:
            each = [index.expert(layer, expert).tree for expert in range(config.moe.experts_in(layer))]
            each += each[:1] * (config.moe.experts - len(each))  # never chosen, but all layers then have one shape
            experts = jax.tree.map(lambda *tensors: jnp.array(np.stack([t.read() for t in tensors])), *each)
        return LayerWeights(read(schema.attention(layer)), read_located(index.feed_forward(layer)), experts)

    layers = tuple(layer_weights(layer) for layer in range(config.layers))
    tower = None
    if vision:
        patches, *blocks, projector = map(read, tower_schema(checkpoint.vision, config.width))
        tower = TowerWeights(patches, tuple(blocks), projector, checkpoint.vision)
    weights = Weights(jnp.array(index.embedding.read()), layers, read(schema.final), read(schema.head), tower)
    return config, weights if kernels == "jax" else with_kernels(weights, choose_backend(jax.default_backend()).kernels)


@checked
def load_prompt(
    model: ModelName, prompt: PromptLike, images: Images | None = ()
) -> tuple[jax.Array, tuple[Pixels, ...]]:
    """The `ids` and the `images` that `forward` takes for a prompt, in which each image has its tokens."""
    checkpoint = open_checkpoint(model)
    made = make_prompt(checkpoint, prompt, open_images(checkpoint, images))
    pixels = (Pixels(jnp.array(p.image.patches(p.vision)), p.image.grid(p.vision), p.start) for p in made.images)
    return jnp.array(made.ids), tuple(pixels)


def _read(node: Any) -> Any:
    if isinstance(node, Matrix):
        return jax.tree.map(lambda tensor: jnp.array(tensor.read()), node)
    return jnp.array(node.read().astype(np.float32))
