"""The start of a pass: tokens' rows of the embedding, and images' vectors from the paged vision tower."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.images import PlacedImage
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.memory.footprint import padded_patches
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Activations, Chunk


def embed(weights: LayerSource, chunks: list[Chunk]) -> list[Activations]:
    """Begin each chunk's stream. A distinct token's row is read once."""
    config, table, batch = weights.config, weights.index.embedding, []
    tokens = np.unique(np.concatenate([np.zeros(0, np.int32), *(chunk.ids for chunk in chunks)]))
    rows = np.empty((len(tokens), config.width), table.dtype)
    try:
        for place, token in enumerate(tokens.tolist()):
            rows[place] = table.rows(token, token + 1).read()[0]
    except K3Error as error:
        raise K3Error(f"Reading the embedding: {error}") from error
    weights.traffic.embedding_bytes += rows.nbytes
    weights.traffic.count_drive(table.file.drive, rows.nbytes)
    for chunk in chunks:
        embeddings = np.zeros((chunk.rows, config.width), chunk.sequence.spec.dtype)
        embeddings[: len(chunk.ids)] = rows[np.searchsorted(tokens, chunk.ids)]
        for start, vectors in chunk.images.items():
            if (first := max(start, chunk.position)) < (stop := min(start + len(vectors), chunk.stop)):
                embeddings[first - chunk.position : stop - chunk.position] = vectors[first - start : stop - start]
        stream = stages.begin(config, jax.device_put(embeddings, chunk.sequence.device), len(chunk.ids))
        batch.append(Activations(chunk, stream))
    return batch


def encode_images(
    source: LayerSource, images: list[PlacedImage], report: Callable[[int], None]
) -> dict[str, NDArray[np.float32]]:
    """Each distinct image's vectors, by its digest, from one read of the tower. It runs in float32."""
    distinct = {placed.image.digest: placed for placed in images}
    vision = next(iter(distinct.values())).vision
    blocks, grids = source.index.tower(vision), {key: placed.image.grid(vision) for key, placed in distinct.items()}
    bind = partial(Block.bind, kernels=source.settings.kernels)
    tower = Backbone(blocks, source.reader, source.traffic, bind, max(block.capacity for block in blocks))
    tower.begin_pass(range(len(blocks)), again=False)
    x: dict[str, jax.Array] = {}
    try:
        for number in range(len(blocks)):
            report(max(0, min(number - 1, vision.layers - 1)))
            with tower.take(number) as weights:
                for key, placed in distinct.items():
                    grid = np.array(grids[key], np.int32)
                    if number == 0:
                        pixels = placed.image.patches(vision)
                        padding = padded_patches(len(pixels)) - len(pixels)
                        x[key] = stages.embed_patches(weights, np.pad(pixels, ((0, padding), (0, 0))), grid)
                    else:
                        stage = stages.vision_block if number <= vision.layers else stages.project
                        x[key] = stage(vision, weights, x[key], grid)
                    x[key].block_until_ready()
    finally:
        tower.stop()
    return {key: np.asarray(x.pop(key))[: placed.image.tokens(vision)].copy() for key, placed in distinct.items()}
