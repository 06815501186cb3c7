"""Which tensors a model's first layers need, and the refusal of work that needs more."""

import re

from kimi_k3.config import Config
from kimi_k3.errors import K3Error

PAST_THE_LAYERS = 2**30  # in place of a layer's number: the head, the final norm and the vision tower
LAYER = re.compile(r"(?:language_model\.)?model\.layers\.(\d{1,9})\.")
EMBEDDING = re.compile(r"(?:language_model\.)?model\.embed_tokens\.")


def layer_of_tensor(name: str) -> int:
    """The first N layers need a tensor if this is below N. So the embedding counts as layer 0's."""
    if match := LAYER.match(name):
        return int(match[1])
    return 0 if EMBEDDING.match(name) else PAST_THE_LAYERS


def require_layer_count(config: Config, layers: int | None) -> None:
    if layers is not None and not 1 <= layers <= config.layers:
        raise K3Error(f"layers must be from 1 to {config.layers}, which is all that this model has; not {layers}.")


def the_first(layers: int) -> str:
    return "the first layer" if layers == 1 else f"the first {layers} layers"


def needs_more(work: str, needed: str, layers: int) -> K3Error:
    return K3Error(
        f"{work} needs {needed}, and the model is open only as far as {the_first(layers)}. Leave out `layers` "
        "(--layers), after `kimi-k3 download` has fetched the rest if it is not there."
    )
