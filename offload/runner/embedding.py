"""The start of a pass: tokens' rows of the embedding and images' vectors from the vision tower, or saved streams."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from kimi_k3 import vision
from kimi_k3.attnres import Stream, begin
from kimi_k3.images import PlacedImage
from kimi_k3.layer import Carry
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.machine.compiled import Program, compiled
from kimi_k3.offload.machine.compiling import alone
from kimi_k3.offload.memory.footprint import padded_patches, pool_rows
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner.activations import Activations
from kimi_k3.offload.runner.batch import Chunk
from kimi_k3.offload.runner.captures import Captures, Rows
from kimi_k3.offload.runner.groups import Group

MANY_ROWS = 512  # beyond which a GPU looks up the tokens' rows itself

embed_patches = Program(vision.embed)
vision_block = Program(vision.block, static_argnames="config", donate_argnames="x")
project = Program(vision.project, static_argnames="config")


def embed(weights: LayerSource, groups: list[Group], activations: Activations) -> None:
    """Begin each group's stream. A distinct token's row is read once."""
    config, chunks = weights.config, [member.chunk for group in groups for member in group.members]
    tokens = np.unique(np.concatenate([np.zeros(0, np.int32), *(chunk.ids for chunk in chunks)]))
    rows = weights.embedding.read(tokens)
    is_many = (
        weights.settings.runs_ahead
        and len(weights.settings.devices) == 1
        and sum(group.rows for group in groups) > MANY_ROWS
    )
    table = jax.device_put(np.pad(rows, ((0, pool_rows(len(rows)) - len(rows)), (0, 0)))) if is_many else None

    def vectors_of(chunk: Chunk) -> NDArray[Any]:
        embeddings = rows[np.searchsorted(tokens, chunk.ids)]
        for start, vectors in chunk.images.items():
            if (first := max(start, chunk.position)) < (stop := min(start + len(vectors), chunk.stop)):
                embeddings = embeddings.astype(vectors.dtype, copy=False)
                embeddings[first - chunk.position : stop - chunk.position] = vectors[first - start : stop - start]
        return embeddings

    for group in activations.visit(groups):
        if table is None or any(member.chunk.images for member in group.members):
            embeddings: Any = group.stack(vectors_of(member.chunk) for member in group.members)
            embeddings = jax.device_put(embeddings, group.device) if group.device else embeddings
        else:  # the host would take longer to lay out and widen a chunk's rows than the GPU takes for a layer
            places = group.by_row((np.searchsorted(tokens, m.chunk.ids) for m in group.members), padding=len(table))
            embeddings = look_up(table, places, group.spec.dtype)
        activations.put(group, Carry(alone(begin, config, embeddings, group.kernels)))


@compiled(static_argnames="dtype")
def look_up(table: Float[Array, "tokens width"], places: Int[Array, "rows"], dtype: Any) -> Float[Array, "rows width"]:
    """A place past the end gives zeros."""
    return table.at[places].get(mode="fill", fill_value=0).astype(dtype)


def restore(groups: list[Group], activations: Activations, layer: int, saved: Callable[[Chunk], Captures]) -> None:
    """Go on from what the layer before captured of each chunk: `block_sum`, `block_bank` and perhaps `mlp_in`."""
    for group in activations.visit(groups):
        by_member = [saved(member.chunk) for member in group.members]
        with jax.default_device(group.device) if group.device else contextlib.nullcontext():
            arrays = {site: _stacked(group, [values[site] for values in by_member]) for site in by_member[0]}
            stream = Stream(arrays["block_sum"], arrays["block_bank"], jnp.int32(layer), group.kernels)
        activations.put(group, Carry(stream, arrays.get("mlp_in")))


def _stacked(group: Group, parts: list[Any]) -> Array:
    """A new array, so that it can be donated. Rows that are on the device stay there."""
    if not all(isinstance(part, Rows) and isinstance(part.value.array, jax.Array) for part in parts):
        return jnp.array(group.stack(parts))
    stacked = None
    for value in dict.fromkeys(part.value for part in parts):
        sources = (np.r_[part.member.tokens] if part.value is value else -1 for part in parts)
        stacked = copy_rows(stacked, value.array, group.by_row(sources, padding=-1))
    assert stacked is not None
    return stacked


@compiled(donate_argnames="target")
def copy_rows(target: Array | None, source: Array, places: Int[Array, "rows"]) -> Array:
    """Where a place is negative, the target keeps its row."""
    return jnp.where(places[:, None] < 0, 0 if target is None else target, source[..., places, :])


def encode_images(
    source: LayerSource, images: list[PlacedImage], report: Callable[[int], None]
) -> dict[str, NDArray[np.float32]]:
    """Each distinct image's vectors, by its digest, from one read of the tower. It runs in float32."""
    distinct = {placed.image.digest: placed for placed in images}
    sizes = next(iter(distinct.values())).vision
    blocks, grids = source.index.tower(sizes), {key: placed.image.grid(sizes) for key, placed in distinct.items()}
    bind = partial(Block.bind, kernels=source.settings.backend.kernels)
    tower = Backbone(blocks, source.reader, source.traffic, bind, max(block.capacity for block in blocks))
    tower.begin_pass(range(len(blocks)), again=False)
    x: dict[str, jax.Array] = {}
    try:
        for number in range(len(blocks)):
            report(max(0, min(number - 1, sizes.layers - 1)))
            with tower.take(number) as weights:
                for key, placed in distinct.items():
                    grid = np.array(grids[key], np.int32)
                    if number == 0:
                        pixels = placed.image.patches(sizes)
                        padding = padded_patches(len(pixels)) - len(pixels)
                        x[key] = embed_patches(weights, np.pad(pixels, ((0, padding), (0, 0))), grid)
                    else:
                        stage = vision_block if number <= sizes.layers else project
                        x[key] = stage(sizes, weights, x[key], grid)
                    x[key].block_until_ready()
    finally:
        tower.stop()
    return {key: np.asarray(x.pop(key))[: placed.image.tokens(sizes)].copy() for key, placed in distinct.items()}
