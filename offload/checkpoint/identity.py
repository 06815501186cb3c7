"""Whether the hosts of a run have the same model, though each has its own copy and perhaps only a share of it."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.shards import Tensor
from kimi_k3.offload.machine.hosts import Hosts

SAMPLE_BYTES = 1 << 16  # that are read of each tensor
EXPERT_TENSORS = 4096  # the most experts' tensors that are sampled


def require_one_model(hosts: Hosts, checkpoint: Checkpoint) -> None:
    """Compare samples, since hashing 1.56 TB would take too long. A host that lacks some experts samples none."""
    if hosts.count == 1 or checkpoint.synthetic:
        return
    index = checkpoint.index
    source, specs = index.source, index.schema.without_experts()
    backbone = [source[name] for spec in specs for name in index.stored_names(spec)]
    names = sorted(name for name in source if ".experts." in name)
    experts = [source[name] for name in names[:: 1 + len(names) // EXPERT_TENSORS]]
    is_partial = any(tensor.file.connections for tensor in experts)
    facts = {"config": repr(checkpoint.config), "revision": checkpoint.revision, "backbone": _sample(backbone)}
    facts["experts"] = None if is_partial else _sample(experts)
    hosts.agree({f"the model's {name}": value for name, value in facts.items()})


def _sample(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(replace(tensor, dtype=np.dtype(np.uint8), shape=(min(tensor.nbytes, SAMPLE_BYTES),)).read().data)
    return digest.hexdigest()
