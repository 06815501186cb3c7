"""What users' edits and changed weights ask of the memory, beside the plain model."""

import math
from collections.abc import Iterable, Sequence

import jax

from kimi_k3.changes import Map
from kimi_k3.kernels.simulated import grid_named
from kimi_k3.mixers import MIXERS
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.memory import footprint
from kimi_k3.offload.memory.demand import Demand
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.weight_edits import WeightEdits

MAPPING_COPIES = 3  # of a matrix in float32 beside the result, for the work of a user's function


def arrays_demand(specs: Iterable[RunSpec]) -> Demand:
    """Of the arrays that their edits read. Factors are on the device, where every layer needs some."""
    distinct = {id(spec): spec for spec in specs}.values()
    of_weights = sum(edits.nbytes for edits in {spec.weights for spec in distinct})
    return Demand(host_bytes=sum(spec.edits.nbytes for spec in distinct), state_bytes=of_weights)


def policy_bytes(index: WeightIndex, spec: RunSpec) -> int:
    """Of a sequence's states for its policy."""
    return len(index.moe_layers) * sum(array.nbytes for array in jax.tree.leaves(spec.first_state))


def changing_bytes(index: WeightIndex, specs: Sequence[RunSpec], with_packing: bool = True) -> int:
    """The copies of a block that are changed in memory. `with_packing` counts those in the formats of `--backbone`."""
    formats = {name for spec in specs for name in spec.formats} if with_packing else ()
    packed_bytes = len(formats) * (max(block.capacity for block in index.backbone) // 2)  # any may fall back on int8
    mapped_bytes = sum(_mapped_bytes(index, edits) for edits in {spec.weights for spec in specs})
    return packed_bytes + _simulated_bytes(index, specs) + mapped_bytes


def _simulated_bytes(index: WeightIndex, specs: Sequence[RunSpec]) -> int:
    """A copy is float32. A user's is made from two more."""
    simulated = {rounding for spec in specs for rounding in spec.simulated}
    most_bytes = 0
    for number, block in enumerate(index.backbone if simulated else ()):
        layer = index.layer_of(number)
        is_attention = number % 2 == 0 and layer < index.config.layers
        here = [part for part in simulated if layer in part.layers and (part.kind in MIXERS) == is_attention]
        count = len({part.format for part in here if part.kind != "experts"})
        on_host = any(not grid_named(part.format) for part in here)
        held = (count + 1.5 * on_host) * block.count_weights() if count else 0
        copies = max(4 * on_host, *(spec.backend.rounded_copies for spec in specs))
        held += copies * index.expert(layer, 0).count_weights() if any(part.kind == "experts" for part in here) else 0
        most_bytes = max(most_bytes, int(footprint.FLOAT * held))
    return most_bytes


def _mapped_bytes(index: WeightIndex, edits: WeightEdits) -> int:
    """A layer's results are all held, and one expert's. So is the whole head's, beside the head."""
    most = head = 0
    for layer, matrices in edits.by_layer.items() if edits.functions else ():
        steps = [step for matrix in matrices for step in edits.steps[matrix.name] if isinstance(step.change, Map)]
        sizes = [math.prod(step.matrix.shape) for step in steps if step.matrix.expert is None]
        expert = index.expert(layer, 0).count_weights() if len(sizes) < len(steps) and layer < index.layers else 0
        most = max(most, sum(sizes) + 4 * expert + MAPPING_COPIES * max(sizes, default=0))
        head = 2 * max(sizes, default=0) if layer == index.config.layers else head
    return footprint.FLOAT * (most + head)
