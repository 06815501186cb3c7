"""A source's tensors, matched to the schema and grouped into the blocks that are paged."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from kimi_k3.config import Config, VisionConfig
from kimi_k3.errors import K3Error
from kimi_k3.kernels import MXFP4, Dense, Int8
from kimi_k3.kernels.formats import GROUP
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.checkpoint.first_layers import needs_more
from kimi_k3.offload.checkpoint.shards import DTYPE_NAMES, DTYPES, Padded, Source, Tensor
from kimi_k3.router import ABSENT_BIAS, RouterWeights
from kimi_k3.schema import (
    INT8_SUFFIXES,
    K3_PREFIX,
    MXFP4_SUFFIXES,
    VISION_PREFIXES,
    Schema,
    Spec,
    tower_schema,
)
from kimi_k3.weight_names import Named, matching, short_name

HEAD_ROWS = 16_384  # the head is paged in slices, so that it needs no buffer of its own size
FLOATS = (DTYPES["BF16"], DTYPES["F32"])


class WeightIndex:
    """Making one checks the backbone against the config; `check` goes on to the experts.

    `backbone` is in the order of a pass: each layer's attention and feed-forward halves, the final mix
    and norm, and the slices of the head.

    With `first_layers` it ends after so many layers. `config` is still the whole model's, so that every stage is the
    whole model's program; `layers` and `moe_layers` are those that are here.
    """

    def __init__(self, config: Config, source: Source, first_layers: int | None = None) -> None:
        self.config, self.source = config, source
        self.first_layers = first_layers
        self.layers = first_layers or config.layers
        self.shortened = config.shortened(self.layers)  # for making and counting a sequence's state
        self.moe_layers = self.shortened.moe_layers
        self.prefix = K3_PREFIX if any(name.startswith(K3_PREFIX) for name in source) else ""
        self.schema = schema = Schema(config, self.prefix)
        self.embedding: Tensor = self.locate(schema.embedding)
        self.backbone = [
            Block(f"layer {layer}", half)
            for layer in range(self.layers)
            for half in (self.locate(schema.attention(layer)), self.feed_forward(layer))
        ]
        self.head_starts = range(0, config.vocabulary, HEAD_ROWS)  # the first token of each slice
        if self.has_head:
            self.backbone += self._head_blocks()
        firsts = [self.expert(layer, 0) for layer in self.moe_layers]
        self.expert_bytes = firsts[0].nbytes if firsts else 0
        self.expert_capacity = max((block.capacity for block in firsts), default=0)
        connections = max((extent.file.connections for block in firsts for extent in block.extents), default=0)
        self.fetch_bytes = connections * self.expert_capacity  # a streaming install's buffers for the network

    @property
    def has_head(self) -> bool:
        return self.first_layers is None

    def require_head(self, work: str) -> None:
        if not self.has_head:
            raise needs_more(work, "every layer and the head", self.layers)

    def require_layer(self, work: str, layer: int) -> None:
        if layer >= self.layers:
            raise needs_more(work, f"layer {layer}", self.layers)

    def without_experts(self) -> list[Spec]:
        return self.schema.without_experts(self.first_layers)

    def layer_of(self, block: int) -> int:
        """The final mix and the head are the layer after the last."""
        return min(block // 2, self.config.layers)

    def feed_forward(self, layer: int) -> Any:
        """A layer's second half. Its router has a row for each expert of the layer that has the most."""
        weights, moe = self.locate(self.schema.feed_forward(layer)), self.config.moe
        if not (moe.experts_by_layer and layer in self.config.moe_layers):
            return weights
        gate = jax.tree.map(lambda tensor: Padded.of(tensor, moe.experts, 0), weights.router.gate)
        bias: Any = Padded.of(weights.router.bias, moe.experts, ABSENT_BIAS)
        return replace(weights, router=RouterWeights(gate, bias))

    def expert(self, layer: int, expert: int) -> Block:
        return Block(f"layer {layer}, expert {expert}", self.locate(self.schema.expert(layer, expert)))

    def tower(self, vision: VisionConfig) -> list[Block]:
        return [Block("the vision tower", self.locate(specs)) for specs in tower_schema(vision, self.config.width)]

    def locate(self, specs: Any) -> Any:
        """A tree of specs as the same tree of weights, with a `Tensor` in the place of each array."""
        return jax.tree.map(self._locate, specs)

    def spec_of(self, matrix: Named) -> Spec:
        if matrix.layer == self.config.layers:
            return self.schema.head
        return Spec(f"{self.prefix}model.{matrix.name}.weight", matrix.shape, "projection")

    def spec_named(self, name: str) -> Spec:
        """Of one of `weight_names`, or of any other tensor of the text model by the same kind of name."""
        if name in self._other_specs:
            return self._other_specs[name]
        matrix, *rest = matching(self.config, name)
        if rest or matrix.name != name:
            raise K3Error(f"{name!r:.80} is a pattern. Give one name, such as {matrix.name}.")
        return self.spec_of(matrix)

    @cached_property
    def _other_specs(self) -> dict[str, Spec]:
        return {short_name(spec.name): spec for spec in self.without_experts() if not spec.is_matrix}

    def read_matrix(self, spec: Spec) -> Any:
        """In its stored format, on the current device."""
        return jax.tree.map(lambda tensor: jnp.array(tensor.read()), self.locate(spec))

    def stored_names(self, spec: Spec) -> list[str]:
        for suffixes in (INT8_SUFFIXES, MXFP4_SUFFIXES) if spec.is_matrix else ():
            if spec.name + suffixes[0] in self.source:
                return [spec.name + suffix for suffix in suffixes]
        return [spec.name]

    def check(self) -> None:
        """Refuse a missing or misshapen expert, and report what the config gives no use for."""
        used = self._check_experts()
        for spec in self.without_experts():
            used += self.stored_names(spec)
            padded = spec.role == "log_rate" and math.prod(self.source[spec.name].shape) > spec.shape[0]
            if padded and np.any(self.source[spec.name].read().ravel()[spec.shape[0] :] != 0):
                logging.warning("%s has non-zero values past one for each head; they are ignored.", spec.name)
        text = [name for name in self.source if not name.startswith(VISION_PREFIXES)]
        if len(text) > len(used):
            unused = set(text).difference(used)
            of_indexers = sorted(name for name in unused if ".self_attn.indexer." in name)
            if of_indexers and self.config.indexer:
                raise K3Error(f"{of_indexers[0]:.120} is no tensor of Kimi K3.1's indexer, so this is another model.")
            if of_indexers:
                raise K3Error(
                    "These weights are Kimi K3.1's, since they have self_attn.indexer, and config.json has no "
                    "dsa_config for them. Do the two belong together?"
                )
            logging.warning("config.json has no use for %d tensors, such as %s.", len(unused), min(unused))

    def _head_blocks(self) -> list[Block]:
        blocks = [Block("the final norm", self.locate(self.schema.final))]
        head = self.locate(self.schema.head)
        for start in self.head_starts:
            rows = jax.tree.map(lambda tensor, start=start: tensor.rows(start, start + HEAD_ROWS), head)
            blocks.append(Block("the head", rows))
        return blocks

    def _check_experts(self) -> list[str]:
        """Compare each expert with its layer's first, which is far quicker than locating it. Returns their names."""
        checked = []
        for layer in self.moe_layers:
            specs = jax.tree.leaves(self.schema.expert(layer, 0))
            for first in (name for spec in specs for name in self.stored_names(spec)):
                model, (before, after) = self.source[first], first.split(".experts.0.")
                names = [f"{before}.experts.{expert}.{after}" for expert in range(self.config.moe.experts_in(layer))]
                for name, tensor in zip(names, map(self.source.get, names), strict=True):
                    if tensor is None or tensor.shape != model.shape or tensor.dtype is not model.dtype:
                        self._tensor(name, model.shape, model.dtype)
                checked += names
        return checked

    def _locate(self, spec: Spec) -> Any:
        if spec.role == "log_rate":  # stored with padding, or with axes of length one
            stored = self._tensor(spec.name, None, *FLOATS)
            if math.prod(stored.shape) < spec.shape[0]:
                raise _contradiction(spec.name, stored, spec.shape)
            return replace(stored, shape=spec.shape)
        if spec.role == "patches":  # stored as a convolution
            stored = self._tensor(spec.name, None, *FLOATS)
            if (*stored.shape[:1], math.prod(stored.shape[1:])) != spec.shape:
                raise _contradiction(spec.name, stored, spec.shape)
            flat: Any = replace(stored, shape=spec.shape)
            return Dense(flat)
        names = self.stored_names(spec)
        if names == [spec.name]:
            tensor: Any = self._tensor(spec.name, spec.shape, *FLOATS)
            return Dense(tensor) if spec.is_matrix else tensor
        (codes, scales), (rows, columns) = names, spec.shape
        if codes.endswith(INT8_SUFFIXES[0]):
            return Int8(self._tensor(codes, spec.shape, DTYPES["I8"]), self._tensor(scales, (rows,), DTYPES["F32"]))
        if columns % GROUP:
            raise K3Error(f"{codes} is MXFP4, but config.json gives it {columns} columns: not a multiple of {GROUP}.")
        byte = DTYPES["U8"]
        packed = self._tensor(codes, (rows, columns // 2), byte)
        return MXFP4(packed, self._tensor(scales, (rows, columns // GROUP), byte))

    def _tensor(self, name: str, shape: tuple[int, ...] | None, *dtypes: np.dtype[Any]) -> Any:
        tensor = self.source.get(name)
        if tensor is None:
            raise K3Error(f"No shard holds {name}, which config.json calls for. Do the two belong together?")
        if shape is not None and tensor.shape != shape:
            raise _contradiction(name, tensor, shape)
        if tensor.dtype not in dtypes:
            found, allowed = DTYPE_NAMES[tensor.dtype], " or ".join(DTYPE_NAMES[dtype] for dtype in dtypes)
            raise K3Error(f"{name} in {tensor.file.path} is {found}; it must be {allowed}.")
        return tensor


def _contradiction(name: str, tensor: Tensor, shape: tuple[int, ...]) -> K3Error:
    return K3Error(
        f"{name} in {tensor.file.path} has the shape {list(tensor.shape)}, but config.json calls for {list(shape)}. "
        "Do the two belong together?"
    )
