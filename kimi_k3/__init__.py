"""Kimi K3 as pure JAX functions. To run a checkpoint from disk, start with `kimi_k3.offload.load`."""

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.model import Output, Weights, forward, init_state
from kimi_k3.router import Scores, TopK, weigh
from kimi_k3.sampling import sample
from kimi_k3.text.tokenizer import Tokenizer

__all__ = [
    "Config",
    "K3Error",
    "Output",
    "Scores",
    "Tokenizer",
    "TopK",
    "Weights",
    "forward",
    "init_state",
    "sample",
    "weigh",
]
