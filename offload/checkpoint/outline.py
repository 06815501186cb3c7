"""A checkpoint known by its config alone: every size, and no weights. It is enough to plan with."""

import json
from pathlib import Path

import jax

from kimi_k3.kernels.quantize import ROUNDINGS
from kimi_k3.offload.checkpoint.first_layers import require_layer_count
from kimi_k3.offload.checkpoint.folder import RANKS, Checkpoint, load_tokenizer, read_config
from kimi_k3.offload.checkpoint.index import WeightIndex
from kimi_k3.offload.checkpoint.shards import DTYPES, Tensor
from kimi_k3.offload.disk.files import File
from kimi_k3.schema import MXFP4_SUFFIXES, Schema

HEADER_BYTES = 300  # of memory for each tensor, once a real checkpoint is open


def outline_checkpoint(folder: Path, layers: int | None = None) -> tuple[Checkpoint, int]:
    """Its types are the release's. Also returns the memory that the real one's headers would take."""
    config, config_bytes = read_config(folder), (folder / "config.json").read_bytes()
    require_layer_count(config, layers)
    schema, file, raw = Schema(config), File(folder / "config.json"), json.loads(config_bytes)
    is_packed = "quantization_config" in {**raw, **raw.get("text_config", {})}
    tensors: dict[str, Tensor] = {}
    moe_layers = config.shortened(layers or config.layers).moe_layers
    experts = jax.tree.leaves([schema.expert(layer, 0) for layer in moe_layers])
    for spec in (*schema.without_experts(layers), *experts):
        if is_packed and spec.role == "expert":
            layouts = zip(MXFP4_SUFFIXES, ROUNDINGS["mxfp4"].layouts(*spec.shape), strict=True)
            tensors |= {spec.name + suffix: Tensor(file, 0, *layout) for suffix, layout in layouts}
        else:
            tensors[spec.name] = Tensor(file, 0, DTYPES["F32" if spec.float32 else "BF16"], spec.shape)
    tokenizer = load_tokenizer(folder) if (folder / RANKS).exists() else None
    checkpoint = Checkpoint(
        folder, config, tensors, tokenizer, frozenset(), (), config_bytes, synthetic=True, first_layers=layers
    )
    vars(checkpoint)["index"] = WeightIndex(config, tensors, layers)  # unchecked: it has one expert of each layer
    return checkpoint, HEADER_BYTES * (1 + is_packed) * len(experts) * config.moe.experts
