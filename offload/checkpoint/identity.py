"""Whether two checkpoints are one model, though each is its own copy and perhaps only a share of it.

Samples are compared, since hashing 1.56 TB would take too long.
"""

import hashlib
import re
import weakref
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from absl import logging

from kimi_k3.offload.checkpoint.first_layers import the_first
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.machine.hosts import Hosts
from kimi_k3.policies import MaskModel, Origin

SAMPLE_BYTES = 1 << 16  # that are read of each tensor
EXPERT_TENSORS = 4096  # the most experts' tensors that are sampled

_origins: weakref.WeakKeyDictionary[WeightIndex, Origin] = weakref.WeakKeyDictionary()


def origin_of(index: WeightIndex) -> Origin:
    """A checkpoint that lacks some experts samples none. The digests of the first layers begin with their number."""
    if index not in _origins:
        source = index.source
        backbone = [source[name] for spec in index.without_experts() for name in index.stored_names(spec)]
        names = sorted(name for name in source if ".experts." in name)
        experts = [source[name] for name in names[:: 1 + len(names) // EXPERT_TENSORS]]
        is_partial = any(tensor.file.connections for tensor in experts)
        extent = f"{index.first_layers}:" if index.first_layers else ""
        _origins[index] = Origin(extent + _sample(backbone), None if is_partial else extent + _sample(experts))
    return _origins[index]


def require_one_model(hosts: Hosts, checkpoint: Checkpoint) -> None:
    def facts() -> dict[str, object]:
        found = {"config": repr(checkpoint.config), "revision": checkpoint.revision, "layers": checkpoint.first_layers}
        found |= origin_of(checkpoint.index)._asdict()
        return {f"the model's {name}": value for name, value in found.items()}

    if not checkpoint.synthetic:
        hosts.agree(facts)


def require_made_for(checkpoint: Checkpoint, masks: Iterable[MaskModel]) -> None:
    for mask in masks:
        mask.require_shape(checkpoint.config)
        if has_other_weights(checkpoint, mask.origin, f"The mask {mask.path}"):
            raise mask.refusal(f"which has other weights than {checkpoint.folder}")


def has_other_weights(checkpoint: Checkpoint, origin: Origin, title: str) -> bool:
    """Whether `origin` is known to be another model's. `title` names the file that has it."""
    if not any(origin) or checkpoint.synthetic:
        return False
    extent = re.match(r"([1-9]\d{0,8}):", str(origin.backbone))
    sampled_layers = int(extent[1]) if extent else None
    if checkpoint.first_layers and (sampled_layers is None or sampled_layers > checkpoint.first_layers):
        message = "%s was made from more than %s, so whether it is for these weights cannot be checked."
        logging.warning(message, title, the_first(checkpoint.first_layers))
        return False
    pairs = zip(origin, origin_of(checkpoint.cut(sampled_layers).index), strict=True)
    return any(theirs and ours and theirs != ours for theirs, ours in pairs)


def _sample(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(replace(tensor, dtype=np.dtype(np.uint8), shape=(min(tensor.nbytes, SAMPLE_BYTES),)).read().data)
    return digest.hexdigest()
