"""Running a checkpoint that is larger than memory. Start with `load`."""

from kimi_k3.offload.api.in_memory import load_prompt, load_weights
from kimi_k3.offload.api.loading import load
from kimi_k3.offload.api.model import Model
from kimi_k3.offload.api.results import Activations, Generation, Gradients, Logits, Reply
from kimi_k3.offload.checkpoint.folder import load_tokenizer
from kimi_k3.offload.generation.stats import Stats
from kimi_k3.offload.installer.download import download
from kimi_k3.offload.installer.opening import installed_layers
from kimi_k3.offload.runner.spec import Variant

__all__ = [
    "Activations",
    "Generation",
    "Gradients",
    "Logits",
    "Model",
    "Reply",
    "Stats",
    "Variant",
    "download",
    "installed_layers",
    "load",
    "load_prompt",
    "load_tokenizer",
    "load_weights",
]
