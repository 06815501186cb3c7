"""Saved state of versions 1 and 2. It is upgraded in memory, and the next save writes the present version."""

from pathlib import Path
from typing import Any

import numpy as np
from absl import logging
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.offload.runner.frozen_policy import FrozenPolicy
from kimi_k3.offload.runner.spec import RunSpec, Variant
from kimi_k3.offload.upgrades import digests

Record = dict[str, Any]

KDA_TERMS = 5  # arrays in version 1, after the memory and the history


def upgrade_record(record: Record, folder: Path, config: Config, spec: RunSpec, variant: Variant) -> Record:
    """`spec` and `variant` are those of the model that loads it. The version stays, for `upgrade_state`."""
    if record["version"] > 2:
        return record
    shapes = [shape for _, shape in record["arrays"]]
    as_prompts = [[(shapes[key][0], False)] for [key], *_ in record["prefixes"]]
    record = {"images": {}, "layouts": as_prompts, "jax": None, "evidence": None} | record
    saved = Variant(**record["variant"])
    if not saved.digest:
        return record
    matching = record | {"variant": record["variant"] | {"digest": variant.digest}}
    if digests.of_variant(config, spec) == saved.digest:
        return matching
    if _may_differ_in_jax_alone(saved, spec, variant) and variant.continues(Variant(**matching["variant"])):
        logging.warning(
            "An earlier release saved %s with other edits or another policy, or under another version of JAX; it did "
            "not record which. The conversation is loaded, and its tokens are computed again.",
            folder,
        )
        return matching | {"arrays": [], "crc32": [], "prefixes": [], "layouts": []}
    return record


def upgrade_state(record: Record, config: Config, layer: int, arrays: list[NDArray[Any]]) -> tuple[NDArray[Any], ...]:
    """A layer's arrays in a prefix. Version 1 kept KDA's history in three, and its terms in five."""
    if record["version"] > 1 or layer not in config.kda_layers:
        return tuple(arrays)
    memory, history, terms = arrays[0], arrays[1:-KDA_TERMS], arrays[-KDA_TERMS:]
    joined_history = [np.stack(history)] if history else []  # a convolution of one tap has none
    return memory, *joined_history, np.concatenate(terms, axis=-1)


def _may_differ_in_jax_alone(saved: Variant, spec: RunSpec, variant: Variant) -> bool:
    has_users_policy = isinstance(spec.policy, FrozenPolicy) and not spec.policy.terms
    return (has_users_policy or bool(spec.edits)) and (saved.policy, saved.edits) == (variant.policy, variant.edits)
