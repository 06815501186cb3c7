"""Which tensors a pruned checkpoint has, and where each comes from."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.config import Config
from kimi_k3.errors import K3Error
from kimi_k3.moe import MoEWeights
from kimi_k3.offload.checkpoint.folder import Checkpoint
from kimi_k3.offload.checkpoint.shards import Form, Tensor
from kimi_k3.offload.installer.parts import EXPERT
from kimi_k3.policies import Ablation

Kept = dict[int, list[int]]  # each layer's experts by their old numbers, in the order of their new ones


class Copy(NamedTuple):
    name: str
    source: Tensor
    rows: list[int] | None = None  # of a router's tensor, those that are kept
    expert: tuple[int, int] | None = None
    values: NDArray[Any] | None = None  # in the place of the source's

    @property
    def form(self) -> Form:
        return self.source.dtype, self.source.shape if self.rows is None else (len(self.rows), *self.source.shape[1:])


def kept_experts(config: Config, mask: Ablation | None) -> Kept:
    """It refuses what would not give the masked arm's logits."""
    if mask is None:
        return {layer: list(range(config.moe.experts_in(layer))) for layer in config.moe_layers}
    if not config.moe_layers:
        raise K3Error("This model has no routed experts.")
    if config.moe.softmax or config.moe.groups > config.moe.top_groups:
        raise K3Error(
            "This model's router has a softmax or groups, so removing an expert would change the others' scores."
        )
    banned = mask.tables(config)[1]
    return {layer: np.flatnonzero(~banned[layer]).tolist() for layer in config.moe_layers}


def copies_by_shard(source: Checkpoint, kept: Kept, new: Mapping[str, NDArray[Any]]) -> dict[str, list[Copy]]:
    """Shards keep their names, and tensors their order. `new` has values for some, by their old names."""
    index, routers = source.index, dict[str, list[int]]()
    for layer, experts in kept.items():
        weights = index.schema.feed_forward(layer)
        assert isinstance(weights, MoEWeights)
        routers |= {name: experts for spec in jax.tree.leaves(weights.router) for name in index.stored_names(spec)}
    numbers = {(layer, old): new for layer, experts in kept.items() for new, old in enumerate(experts)}
    shards = defaultdict(list)
    for name, tensor in sorted(source.tensors.items(), key=lambda item: (item[1].file.name, item[1].offset)):
        if not (found := EXPERT.search(name)) or int(found[1]) not in kept:
            shards[tensor.file.name].append(Copy(name, tensor, routers.get(name), values=new.get(name)))
        elif (expert := (int(found[1]), int(found[2]))) in numbers:
            renamed = f"{name[: found.start(2)]}{numbers[expert]}{name[found.end(2) :]}"
            shards[tensor.file.name].append(Copy(renamed, tensor, expert=expert, values=new.get(name)))
    return dict(shards)
