"""A shard's tensors under the release's names, whichever program saved them.

transformers saves Kimi-Linear under other names, and may fuse a layer's experts or its convolutions. Each tensor of
the release is one range of the fused one, so it is read in place.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.shards import DTYPE_NAMES, Tensor
from kimi_k3.offload.checkpoint.unread_formats import require_readable_tensors

LAYERS = "model.layers."  # K3's names have a prefix before this, and need no change
RENAMINGS = (
    (re.compile(r"\.self_attn\.forget_gate\."), ".self_attn."),
    (re.compile(r"\.mlp\.(?=(gate|experts|shared_experts)\.)"), ".block_sparse_moe."),
    (re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)"), ".mlp."),
)
# Each is [experts, rows, columns]. An expert's rows are these matrices, one after another.
FUSED_EXPERTS = {".experts.gate_up_proj": ("w1", "w3"), ".experts.down_proj": ("w2",)}
FUSED_CONVOLUTIONS = ".self_attn.conv1d.weight"  # the channels of q, then of k, then of v


def as_released(where: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """It refuses a format that is not read."""
    require_readable_tensors(where, ((name, DTYPE_NAMES[tensor.dtype]) for name, tensor in tensors.items()))
    released = dict(tensors)
    for stored in [name for name in tensors if name.startswith(LAYERS)]:
        for name, tensor in _unfused(_renamed(stored), released.pop(stored)):
            if released.setdefault(name, tensor) is not tensor:
                raise K3Error(f"{where} holds {name:.120} twice, under two names or fused.")
    return released


def _renamed(name: str) -> str:
    for pattern, replacement in RENAMINGS:
        name = pattern.sub(replacement, name)
    return name


def _unfused(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    scope = name.rpartition(".")[0]
    if matrices := next((inner for ending, inner in FUSED_EXPERTS.items() if name.endswith(ending)), None):
        _require_divisible(name, tensor, axis=1, count=len(matrices))
        for expert in range(tensor.shape[0]):
            rows = replace(tensor.rows(expert, expert + 1), shape=tensor.shape[1:])
            names = [f"{scope}.{expert}.{matrix}.weight" for matrix in matrices]
            yield from _split(rows, names)
    elif name.endswith(FUSED_CONVOLUTIONS):
        _require_divisible(name, tensor, axis=0, count=3)
        yield from _split(tensor, [name.replace(".conv1d.", f".{letter}_conv1d.") for letter in "qkv"])
    else:
        yield name, tensor


def _split(tensor: Tensor, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    rows = tensor.shape[0] // len(names)
    return ((name, tensor.rows(place * rows, (place + 1) * rows)) for place, name in enumerate(names))


def _require_divisible(name: str, tensor: Tensor, axis: int, count: int) -> None:
    if len(tensor.shape) != 3 or not tensor.nbytes or tensor.shape[axis] % count:
        raise K3Error(
            f"{name:.120} in {tensor.file.path} has the shape {list(tensor.shape)}. As a fused tensor it must have "
            f"three axes, with a multiple of {count} along axis {axis}."
        )
