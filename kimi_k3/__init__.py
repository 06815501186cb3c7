"""Kimi K3 as pure JAX functions. To run a checkpoint from disk, start with `kimi_k3.offload.load`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kimi_k3.captures import Capture
    from kimi_k3.config import Config
    from kimi_k3.edits import Edit
    from kimi_k3.errors import K3Error
    from kimi_k3.metrics import TokenMetric
    from kimi_k3.model import Output, Weights, forward, init_state
    from kimi_k3.replay import Replay
    from kimi_k3.router import Policy, Routing, Scores, TopK, route, weigh
    from kimi_k3.sampling import sample
    from kimi_k3.stateful import StatefulPolicy
    from kimi_k3.text.tokenizer import Tokenizer
    from kimi_k3.weight_edits import LowRank, WeightEdit

__all__ = [
    "Capture",
    "Config",
    "Edit",
    "K3Error",
    "LowRank",
    "Output",
    "Policy",
    "Replay",
    "Routing",
    "Scores",
    "StatefulPolicy",
    "TokenMetric",
    "Tokenizer",
    "TopK",
    "WeightEdit",
    "Weights",
    "forward",
    "init_state",
    "route",
    "sample",
    "weigh",
]


def __getattr__(name: str) -> Any:
    """Import JAX on first use, so that the command line can handle Ctrl-C before the slow imports begin."""
    modules: tuple[str, ...] = (
        "errors",
        "config",
        "router",
        "sampling",
        "edits",
        "captures",
        "metrics",
        "weight_edits",
        "model",
    )
    modules += ("text.tokenizer",)
    for module in modules if name in __all__ else ():
        if hasattr(found := importlib.import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
