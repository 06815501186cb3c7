"""The vision tower and its projector: from an image's patches to vectors that stand in for embeddings.

The stages are `embed`, a `block` for each layer, and `project`. Rows past the grid's patches are padding, so that
images of similar sizes share their compiled programs.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float, Int

from kimi_k3.config import VisionConfig
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.kernels.formats import STATIC
from kimi_k3.ops import einsum, rms_norm

BAND = 128  # patches that attend at once, which keeps memory linear in the image's size
TOWER_EPS = 2.0**-23
ROTATION_BASE = 10_000.0

Grid = Int[Array, "2"]  # rows and columns of patches
Patches = Float[Array, "patches width"]  # row by row; a multiple of BAND of them


@register_dataclass
@dataclass(frozen=True)
class PatchWeights:
    projection: Matrix
    positions: Float[Array, "rows columns width"]


@register_dataclass
@dataclass(frozen=True)
class BlockWeights:
    attention_norm: Float[Array, "width"]
    qkv: Matrix
    output: Matrix
    mlp_norm: Float[Array, "width"]
    up: Matrix
    down: Matrix


@register_dataclass
@dataclass(frozen=True)
class ProjectorWeights:
    tower_norm: Float[Array, "width"]
    first: Matrix
    second: Matrix
    norm: Float[Array, "model"]


@register_dataclass
@dataclass(frozen=True)
class TowerWeights:
    patches: PatchWeights
    blocks: tuple[BlockWeights, ...]
    projector: ProjectorWeights
    config: VisionConfig = field(metadata=STATIC)


@register_dataclass
@dataclass(frozen=True)
class Pixels:
    """An image as `forward` takes it."""

    patches: Float[Array, "patches values"]
    grid: tuple[int, int] = field(metadata=STATIC)
    start: int = field(metadata=STATIC)  # the place of its first token among the ids


def encode(weights: TowerWeights, image: Pixels) -> Float[Array, "tokens model"]:
    config, grid, count = weights.config, jnp.array(image.grid, jnp.int32), len(image.patches)
    x = embed(weights.patches, jnp.pad(image.patches, ((0, -count % BAND), (0, 0))), grid)
    for own in weights.blocks:
        x = block(config, own, x, grid)
    return project(config, weights.projector, x, grid)[: count // config.merge**2]


@jax.named_scope("embed_patches")
def embed(weights: PatchWeights, pixels: Float[Array, "patches values"], grid: Grid) -> Patches:
    """Project each patch, and add the table of positions, stretched bilinearly over the grid."""

    def neighbours(place: Array, count: Array, size: int) -> list[tuple[Array, Array]]:
        source = jnp.clip((place + 0.5) * size / count - 0.5, 0, size - 1)
        low = source.astype(jnp.int32)
        return [(low, 1 - (source - low)), (jnp.minimum(low + 1, size - 1), source - low)]

    rows, columns = map(neighbours, _places(len(pixels), grid), grid, weights.positions.shape)
    corners = [(a * b)[:, None] * weights.positions[row, column] for row, a in rows for column, b in columns]
    return matmul(pixels, weights.projection) + sum(corners)


@jax.named_scope("vision_block")
def block(config: VisionConfig, weights: BlockWeights, x: Patches, grid: Grid) -> Patches:
    """Attention over all of one image's patches, then an MLP."""
    rows, columns = _places(len(x), grid)
    qkv = matmul(rms_norm(x, weights.attention_norm, TOWER_EPS), weights.qkv)
    pattern = "patches (three heads size) -> three heads patches size"
    query, key, value = rearrange(qkv, pattern, three=3, heads=config.heads)
    query, key = _rotate(query, rows, columns) * query.shape[-1] ** -0.5, _rotate(key, rows, columns)

    def band(inputs: tuple[Float[Array, "band width"], Float[Array, "heads band size"]]) -> Float[Array, "band width"]:
        x, query = inputs
        scores = einsum(query, key, "heads band size, heads patches size -> heads band patches")
        shares = jax.nn.softmax(scores, where=rows < grid[0])
        attended = einsum(shares, value, "heads band patches, heads patches size -> band heads size")
        x += matmul(attended.reshape(BAND, -1), weights.output)
        inner = jax.nn.gelu(matmul(rms_norm(x, weights.mlp_norm, TOWER_EPS), weights.up), approximate=True)
        return x + matmul(inner, weights.down)

    queries = rearrange(query, "heads (bands band) size -> bands heads band size", band=BAND)
    return jax.lax.map(band, (x.reshape(-1, BAND, x.shape[-1]), queries)).reshape(x.shape)


@jax.named_scope("project")
def project(config: VisionConfig, weights: ProjectorWeights, x: Patches, grid: Grid) -> Float[Array, "tokens model"]:
    """Join each square of patches into one token. This GELU is the exact one, unlike the tower's."""
    side = config.merge
    rows, columns = _places(len(x) // side**2, grid // side)
    within = jnp.arange(side**2)
    patches = (side * rows[:, None] + within // side) * grid[1] + side * columns[:, None] + within % side
    joined = rms_norm(x, weights.tower_norm, TOWER_EPS).at[patches].get(mode="clip").reshape(len(patches), -1)
    inner = gelu(matmul(joined, weights.first))
    return rms_norm(matmul(inner, weights.second), weights.norm, config.projector_eps)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The exact GELU, by Abramowitz and Stegun's formula 7.1.26: JAX's erfc needs operations that Apple lacks."""
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * jnp.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * jnp.exp(-0.5 * x**2)
    return x * jnp.where(x < 0, tail, 1 - tail)


def _places(count: int, grid: Grid) -> tuple[Int[Array, "count"], Int[Array, "count"]]:
    return jnp.divmod(jnp.arange(count), grid[1])


def _rotate(
    x: Float[Array, "heads patches size"], rows: Int[Array, "patches"], columns: Int[Array, "patches"]
) -> Float[Array, "heads patches size"]:
    """Pairs of channels are complex numbers. Even ones turn with the column, and odd ones with the row."""
    pairs = jnp.arange(x.shape[-1] // 2)
    places = jnp.where(pairs % 2 == 0, columns[:, None], rows[:, None])
    angles = places * ROTATION_BASE ** (-4 * (pairs // 2) / x.shape[-1])
    real, imaginary, cos, sin = x[..., 0::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=-1).reshape(x.shape)
