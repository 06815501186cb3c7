"""The start of a pass: tokens' rows of the embedding, and pictures' vectors from the paged vision tower."""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import numpy as np
from numpy.typing import NDArray

from kimi_k3.errors import K3Error
from kimi_k3.offload.checkpoint.blocks import Block
from kimi_k3.offload.checkpoint.index import Inventory
from kimi_k3.offload.generation.prompts import Placed
from kimi_k3.offload.paging.backbone import Backbone
from kimi_k3.offload.paging.reader import Reader
from kimi_k3.offload.paging.traffic import Traffic
from kimi_k3.offload.runner import stages
from kimi_k3.offload.runner.batch import Tile, padded_patches


def embed(inventory: Inventory, tiles: list[Tile], traffic: Traffic) -> None:
    """Begin each tile's stream. A distinct token's row is read once."""
    config, table, tokens = inventory.config, inventory.embedding, np.unique(np.concatenate([t.ids for t in tiles]))
    rows = np.empty((len(tokens), config.width), table.dtype)
    try:
        for place, token in enumerate(tokens.tolist()):
            rows[place] = table.rows(token, token + 1).read()[0]
    except K3Error as error:
        raise K3Error(f"Reading the embedding: {error}") from error
    traffic.embedding_bytes += rows.nbytes
    for tile in tiles:
        embeddings = np.zeros((tile.rows, config.width), tile.sequence.dtype)
        embeddings[: tile.count] = rows[np.searchsorted(tokens, tile.ids)]
        for start, vectors in tile.feed.vectors.items():
            if (first := max(start, tile.position)) < (stop := min(start + len(vectors), tile.stop)):
                embeddings[first - tile.position : stop - tile.position] = vectors[first - start : stop - start]
        tile.stream = stages.begin(config, jax.device_put(embeddings, tile.sequence.form.device), tile.count)


def see(
    inventory: Inventory,
    pictures: Iterable[Placed],
    reader: Reader,
    kernels: str,
    traffic: Traffic,
    report: Callable[[int], None],
) -> dict[str, NDArray[np.float32]]:
    """Each distinct picture's vectors, by its digest, from one read of the tower. It runs in float32."""
    distinct = {placed.picture.digest: placed for placed in pictures}
    vision = next(iter(distinct.values())).vision
    blocks, grids = inventory.tower(vision), {key: placed.picture.grid(vision) for key, placed in distinct.items()}
    tower = Backbone(blocks, reader, traffic, partial(Block.bind, kernels=kernels), max(b.capacity for b in blocks))
    tower.begin_pass(range(len(blocks)), again=False)
    x: dict[str, jax.Array] = {}
    try:
        for index in range(len(blocks)):
            report(max(0, min(index - 1, vision.layers - 1)))
            with tower.take(index) as weights:
                for key, placed in distinct.items():
                    grid = np.array(grids[key], np.int32)
                    if index == 0:
                        pixels = placed.picture.patches(vision)
                        padding = padded_patches(len(pixels)) - len(pixels)
                        x[key] = stages.embed_patches(weights, np.pad(pixels, ((0, padding), (0, 0))), grid)
                    else:
                        stage = stages.vision_block if index <= vision.layers else stages.project
                        x[key] = stage(vision, weights, x[key], grid)
                    x[key].block_until_ready()
    finally:
        tower.stop()
    return {key: np.asarray(x.pop(key))[: placed.picture.tokens(vision)].copy() for key, placed in distinct.items()}
