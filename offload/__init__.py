"""Running a checkpoint that is larger than memory. Start with `load`."""

from kimi_k3.offload.checkpoint import load_tokenizer
from kimi_k3.offload.hub.download import download
from kimi_k3.offload.job import Logits
from kimi_k3.offload.loading import load
from kimi_k3.offload.resident import load_weights
from kimi_k3.offload.results import Generation, Reply
from kimi_k3.offload.runtime import Model
from kimi_k3.offload.stats import Stats
from kimi_k3.offload.variant import Variant

__all__ = [
    "Generation",
    "Logits",
    "Model",
    "Reply",
    "Stats",
    "Variant",
    "download",
    "load",
    "load_tokenizer",
    "load_weights",
]
