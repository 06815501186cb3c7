"""Whether the hosts of a run have the same model, though each has its own copy and perhaps only a share of it."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.machine.hosts import Hosts

SAMPLE_BYTES = 1 << 16  # of each tensor
EXPERT_TENSORS = 4096  # that are sampled


def require_one_model(hosts: Hosts, checkpoint: Checkpoint, index: WeightIndex) -> None:
    """By samples: hashing 1.56 TB would take a pass. A host that lacks some experts gives no sample of them."""
    if hosts.count == 1:
        return
    source, specs = index.source, index.schema.without_experts()
    backbone = [source[name] for spec in specs for name in index.stored_names(spec)]
    names = sorted(name for name in source if ".experts." in name)
    experts = [source[name] for name in names[:: 1 + len(names) // EXPERT_TENSORS]]
    hosts.agree(
        {
            "the model's config": repr(checkpoint.config),
            "the model's revision": checkpoint.install and checkpoint.install.repository.commit,
            "the model's backbone": _sample(backbone),
            "the model's experts": None if any(tensor.file.connections for tensor in experts) else _sample(experts),
        }
    )


def _sample(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(replace(tensor, dtype=np.dtype(np.uint8), shape=(min(tensor.nbytes, SAMPLE_BYTES),)).read().data)
    return digest.hexdigest()
