"""The bytes of weights that a token needs under each arm, with no cache."""

from collections import Counter

import jax
import numpy as np
import pyarrow as pa

from kimi_k3.experiments.sweep.collector import Collector, Place, Tables
from kimi_k3.experiments.sweep.figures import Row
from kimi_k3.experiments.sweep.study import Study
from kimi_k3.kernels import Matrix
from kimi_k3.kernels.quantize import rounding_for
from kimi_k3.kernels.simulated import format_named
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.runner.captures import Captures
from kimi_k3.offload.runner.spec import RunSpec
from kimi_k3.roundings import formats_in
from kimi_k3.router import TopK
from kimi_k3.weight_names import class_of


class Usage(Collector):
    """Stores how many experts each document used under each arm. One that a token names twice is read once."""

    sites = frozenset({"expert_ids", "expert_weights"})

    def tabulate_layer(self, layer: int, captured: dict[Place, Captures]) -> Tables:
        counts: Counter[tuple[int, int]] = Counter()
        for place, values in captured.items():
            if "expert_ids" in values and not place.is_repeat:
                ids, weights = (place.chunk.unpadded(values[site]) for site in ("expert_ids", "expert_weights"))
                counts[place.arm, place.document] += int(
                    (np.diff(np.sort(np.where(weights, ids, -1)), prepend=-1) > 0).sum()
                )
        rows = [{"arm": arm, "document": d, "experts": count, "layer": layer} for (arm, d), count in counts.items()]
        return {"usage": [pa.Table.from_pylist(rows)]} if rows else {}


def add_bytes(study: Study, rows: list[Row]) -> None:
    """`rows` are in the order in which the arms are stored.

    Where some layers have no count, plain top-k is known without them, and anything else is unknown.
    """
    specs, index = [arm.spec for arm in study.arms], study.index
    sizes = np.array([_expert_bytes(index, spec) for spec in specs])
    used, layers = np.zeros((2, len(specs), len(study.documents)))
    for part in study.store.parts("usage"):
        arm, layer = part["arm"].to_numpy(), part["layer"].to_numpy()
        used[arm, part["document"].to_numpy()] += part["experts"].to_numpy() * sizes[arm, layer]
        layers[arm, part["document"].to_numpy()] += 1
    tokens, routed = np.array([len(document.ids) for document in study.documents]), list(study.config.moe_layers)
    for arm, spec in enumerate(specs):
        each = spec.top_k * sizes[arm, routed].sum() if isinstance(spec.policy, TopK) and not spec.edits else np.nan
        used[arm] = np.where(layers[arm] < len(routed), tokens * each, used[arm])
    domains = np.array([document.domain for document in study.documents], object)
    backbones: dict[object, float] = {}
    for row, spec, own in zip(rows, specs, used, strict=False):
        if (form := (spec.rounded, spec.simulated)) not in backbones:
            backbones[form] = _backbone_bytes(index, spec)
        for domain in (None, *dict.fromkeys(domains)):
            figures = row if domain is None else row.setdefault("domains", {}).setdefault(domain, {})
            chosen = domains == domain if domain else slice(None)
            experts = float(own[chosen].sum() / tokens[chosen].sum())
            both = {"expert_bytes_per_token": experts, "bytes_per_token": experts + backbones[form]}
            figures |= dict.fromkeys(both) if np.isnan(experts) else both


def _simulated_bytes(name: str | None, weights: int, stored: float) -> float:
    form = format_named(name) if name else None
    return weights * form.bits / 8 if form and form.bits else stored


def _expert_bytes(index: WeightIndex, spec: RunSpec) -> list[float]:
    config = index.config
    weights, layers = 3 * config.moe.inner_size * config.expert_width, range(config.layers)
    return [_simulated_bytes(formats_in(spec.simulated, n).get("experts"), weights, index.expert_bytes) for n in layers]


def _backbone_bytes(index: WeightIndex, spec: RunSpec) -> float:
    total, rounded = 0.0, dict(spec.rounded)
    for number, block in enumerate(index.backbone):
        simulated = formats_in(spec.simulated, index.layer_of(number))
        for path, node in jax.tree_util.tree_leaves_with_path(block.tree, lambda node: isinstance(node, Matrix)):
            size, kind = sum(tensor.stored_bytes for tensor in jax.tree.leaves(node)), class_of(block.tree, path)
            if isinstance(node, Matrix) and kind in rounded:
                layouts = rounding_for(rounded[kind], node.shape[1]).layouts(*node.shape)
                size = sum(dtype.itemsize * int(np.prod(shape)) for dtype, shape in layouts)
            total += (
                _simulated_bytes(simulated.get(kind), int(np.prod(node.shape)), size)
                if isinstance(node, Matrix)
                else size
            )
    return total
