"""The model's functions, compiled one by one so that weights can be paged between them.

Weights are arguments, so a stage compiles once for each kind of layer and shape of chunk, whatever the depth.
One that is `hooked` also takes captures and edits, as `sites=`, and compiles again for each kind of those.
"""

import inspect
import sys
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kimi_k3 import attnres, kda, model, moe, router, vision
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.kernels import cpu
from kimi_k3.offload.checkpoint.blocks import Packed
from kimi_k3.ops import widen
from kimi_k3.sites import NO_SITES, At, Sites, hooked

OPTIONS = {
    "xla_allow_excess_precision": False,  # or what is rounded to bf16 would depend on what XLA fuses
    # A GPU's kernels are otherwise chosen by timing them, and another choice rounds differently.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
}
stage = partial(jax.jit, compiler_options=OPTIONS if sys.platform == "linux" else None)

Place = Int[Array, "2"]  # a chunk's first row in its group, and its number of tokens

begin = stage(attnres.begin, static_argnames=("config", "kernels"))
bank_sum = stage(attnres.bank_sum, static_argnames="config", donate_argnames="stream")
init_layer_state = stage(model.init_layer_state, static_argnums=(0, 1, 2, 3))
embedded = stage(hooked(model.embedded), donate_argnames="stream")
after_attention = stage(hooked(model.after_attention), static_argnames="config", donate_argnames="stream")
router_logits = stage(router.router_logits)
prepare = stage(hooked(moe.prepare), static_argnames="config")
visit_experts = stage(hooked(moe.visit_experts))
combine = stage(hooked(moe.combine), static_argnames="config", donate_argnames="stream")
dense = stage(hooked(model.dense), static_argnames="config", donate_argnames="stream")
lens = stage(hooked(model.lens), static_argnames="config")
unembed = stage(model.unembed)
embed_patches = stage(vision.embed)
vision_block = stage(vision.block, static_argnames="config", donate_argnames="x")
project = stage(vision.project, static_argnames="config")
add = stage(jnp.add)
copy = stage(partial(jax.tree.map, jnp.copy))


@partial(stage, static_argnames="dtype")
def look_up(table: Float[Array, "tokens width"], places: Int[Array, "rows"], dtype: Any) -> Float[Array, "rows width"]:
    """A place past the end gives zeros."""
    return table.at[places].get(mode="fill", fill_value=0).astype(dtype)


@partial(stage, static_argnames="config", donate_argnames="stream")
@hooked
def before_attention(
    config: Config, weights: model.AttentionWeights, stream: Stream, sites: Sites = NO_SITES
) -> tuple[Stream, model.Projected, Float[Array, "rows channels"]]:
    """The last result is empty, for `attend` to fill."""
    heads = jnp.zeros((len(stream.total), weights.mixer.output.shape[1]), stream.total.dtype)
    return *model.before_attention(config, weights, stream, sites), widen(heads)


@partial(stage, static_argnames=("config", "rows"), donate_argnames=("heads", "state"))
@hooked
def attend(
    config: Config,
    weights: model.Mixer,
    projected: model.Projected,
    place: Place,
    rows: int,
    heads: Float[Array, "all channels"],
    state: model.LayerState,
    sites: Sites = NO_SITES,
) -> tuple[Float[Array, "all channels"], model.LayerState]:
    """Fill in one chunk's rows of its group's heads."""
    own = jax.tree.map(partial(_rows_of, start=place[0], rows=rows), projected)
    values, state = model.attend(config, weights, own, jnp.arange(rows) < place[1], state, sites)
    return jax.lax.dynamic_update_slice_in_dim(heads, values, place[0], axis=0), state


def _rows_of(stacked: Array, start: Int[Array, ""], rows: int) -> Array:
    """As integers, since XLA's CPU back end would widen the whole of a bf16 array before slicing it."""
    if len(stacked) == rows or stacked.dtype != jnp.bfloat16:
        return jax.lax.dynamic_slice_in_dim(stacked, start, rows)
    return jax.lax.dynamic_slice_in_dim(stacked.view(jnp.uint16), start, rows).view(jnp.bfloat16)


@partial(stage, static_argnames=("config", "policy", "rows"))
@hooked
def choose(
    config: Config,
    policy: router.Policy,
    bias: Float[Array, "experts"],
    logits: Float[Array, "all experts"],
    place: Place,
    rows: int,
    at: At,
    sites: Sites = NO_SITES,
) -> router.Routing:
    """A policy sees one chunk, with all its padding, wherever the chunk lies in its group."""
    order = jnp.arange(rows)
    own = logits.at[jnp.where(order < place[1], place[0] + order, len(logits))].get(mode="fill", fill_value=0)
    routing = router.choose(config, policy, bias, own, at, sites)
    return replace(routing, scores=replace(routing.scores, tokens=None, positions=None))  # so that none need be sent


@partial(stage, static_argnames=("config", "policy", "chunks"))
def route(
    config: Config, policy: router.TopK, weights: router.RouterWeights, x: Array, live: Int[Array, "rows"], chunks: int
) -> tuple[Float[Array, "rows experts"], tuple[Int[Array, "rows k"], Float[Array, "rows k"]]]:
    """The router's logits and the choices of a group of equal chunks. Rows that are not `live` get weights of 0.

    Each chunk is weighed by itself, since XLA's sums follow an array's shape.
    """
    apart, at = jax.lax.optimization_barrier, At(0, live, live)
    logits = apart(router.router_logits(weights, x))
    routing = router.choose(config, policy, weights.bias, logits, at)
    each = zip(*(jnp.split(own, chunks) for own in apart((routing.scores.affinity, routing.ids))), strict=True)
    weighed = [apart(router.weigh(config, replace(routing.scores, affinity=own), ids)) for own, ids in each]
    return logits, (routing.ids, jnp.where(live[:, None], jnp.concatenate(weighed), 0))


@stage
@hooked
def visit_shared(output: Float[Array, "rows width"], sites: Sites = NO_SITES) -> Float[Array, "rows width"]:
    return sites("shared_out", output)


@partial(stage, static_argnames="config")
def expert(config: Config, packed: Packed, z: Float[Array, "1 latent"]) -> Float[Array, "1 latent"]:
    return moe.expert(config, packed.unpack(), z)


@partial(stage, static_argnames=("config", "kernels", "dtype"), donate_argnames=("totals", "norms"))
def apply_experts(
    config: Config,
    group: list[Packed],
    spans: Int[Array, "experts 2"],
    z: Float[Array, "sources latent"],
    choices: cpu.Choices,
    totals: Float[Array, "targets latent"],
    norms: Float[Array, "choices"],
    kernels: str,
    dtype: str,
) -> tuple[Float[Array, "targets latent"], Float[Array, "choices"]]:
    """`moe.expert` for each expert on the rows that chose it, weighted and added, in one call of the CPU's kernels."""
    columns: Any = range(len(group[0].offsets))
    layout = replace(group[0], offsets=columns, kernels=kernels).unpack()
    buffers, offsets = [packed.buffer for packed in group], jnp.stack([packed.offsets for packed in group])
    experts = cpu.ExpertGroup((layout.gate, layout.up, layout.down), buffers, offsets, spans)
    return cpu.apply_experts(totals, norms, z, choices, experts, config.situ_caps or (None, None), dtype == "bfloat16")


class Terms(NamedTuple):
    each: Float[Array, "rows*k latent"]
    norms: Float[Array, "choices"]
    total: Float[Array, "rows latent"]


@partial(stage, static_argnames=("config", "kernels"))
def sum_experts(
    config: Config,
    group: list[Packed],
    spans: Int[Array, "experts 2"],
    z: Float[Array, "rows latent"],
    table: Int[Array, "2 rows*k"],
    earlier: Terms | None,
    kernels: str,
) -> Terms:
    """`apply_experts` and `add_terms` for decoded rows. The table has each choice's cell and its weight's bits."""
    (cells, bits), (rows, latent), k = table, z.shape, table.shape[1] // len(z)
    choices = cpu.Choices(cells // k, cells, bits.view(jnp.float32))
    sums = earlier[:2] if earlier else _empty_sums(len(cells), latent, len(cells))
    each, norms = _apply_experts(config, group, spans, z, choices, *sums, kernels, z.dtype.name)
    return Terms(each, norms, _add_terms(each, 0, rows, k))


@partial(stage, static_argnums=(0, 1, 2))
def empty_sums(
    targets: int, latent: int, choices: int
) -> tuple[Float[Array, "targets latent"], Float[Array, "choices"]]:
    return jnp.zeros((targets, latent), jnp.float32), jnp.zeros(choices, jnp.float32)


@partial(stage, static_argnames=("rows", "k"))
def add_terms(
    terms: Float[Array, "pool*k latent"], start: Int[Array, ""], rows: int, k: int
) -> Float[Array, "rows latent"]:
    """Each token's k terms, one by one, so that further terms of zero change no bit."""
    own = jax.lax.dynamic_slice_in_dim(terms, start * k, rows * k).reshape(rows, k, -1)
    return sum((own[:, n] for n in range(1, k)), own[:, 0])


_apply_experts, _empty_sums, _add_terms = map(inspect.unwrap, (apply_experts, empty_sums, add_terms))


@partial(stage, static_argnames="kernels", donate_argnames="memory")
def repeat_step(memory: kda.Memory, terms: kda.Terms, kernels: str) -> kda.Memory:
    return kda.delta_rule(memory, terms, kernels)[0]


@partial(stage, static_argnames="config")
def replay(config: Config, routing: router.Routing, ids: Int[Array, "rows k"]) -> router.Routing:
    """Another sequence's choice of experts, weighted by this one's scores."""
    return router.Routing(ids, router.weigh(config, routing.scores, ids), routing.scores)


@partial(stage, static_argnames="config")
def reweigh(
    config: Config, routing: router.Routing, weights: Float[Array, "rows k"], affinity: Float[Array, "rows experts"]
) -> router.Routing:
    """After `replay`, for a policy with weights of its own: the other sequence's, changed as the scores have."""
    theirs = replace(routing.scores, affinity=affinity)
    new, old = (router.weigh(config, scores, routing.ids, weights != 0) for scores in (routing.scores, theirs))
    return replace(routing, weights=jnp.where(old != 0, weights * (new / old), 0).astype(routing.weights.dtype))


stack_slots = stage(partial(jnp.stack, axis=1))


@stage
def weighted_sum(
    outputs: list[Float[Array, "1 latent"]], weights: Float[Array, "1 k"]
) -> tuple[Float[Array, "1 latent"], Float[Array, "1 k"]]:
    """The weighted sum of a token's experts, and the norm of each term.

    They are added one by one, so that further terms with a weight of zero change no bit.
    """
    terms = [jnp.where(weight != 0, weight * widen(y), 0) for y, weight in zip(outputs, weights[0], strict=True)]
    return sum(terms[1:], terms[0]), jnp.linalg.norm(jnp.stack(terms, axis=1), axis=-1).astype(jnp.float32)


class Pieces(NamedTuple):
    """For each piece, the rows of the pool that meet an expert, and their weights. Padding lies past the pool's end."""

    rows: Any
    weights: Any


class Sums(NamedTuple):
    totals: Float[Array, "pool latent"]
    norms: Float[Array, "pieces rows"] | None  # of each term, for a trace
    done: Int[Array, ""]  # pieces


@partial(stage, static_argnames=("rows", "with_norms"))
def new_pools(
    first: Float[Array, "chunk latent"], pieces: Pieces, rows: int, with_norms: bool
) -> tuple[Float[Array, "pool latent"], Sums]:
    """A pool of inputs that begins with `first`, and empty sums."""
    inputs = jnp.pad(first, ((0, rows - len(first)), (0, 0)))
    norms = jnp.zeros(pieces.rows.shape, jnp.float32) if with_norms else None
    return inputs, Sums(jnp.zeros_like(widen(inputs)), norms, jnp.int32(0))


@partial(stage, static_argnames="config", donate_argnames="sums")
def add_piece(config: Config, packed: Packed, inputs: Float[Array, "pool latent"], pieces: Pieces, sums: Sums) -> Sums:
    """Put the next piece through its expert."""
    rows, weights = pieces.rows[sums.done], pieces.weights[sums.done]
    terms = weights[:, None] * moe.expert(config, packed.unpack(), inputs.at[rows].get(mode="fill", fill_value=0))
    norms = sums.norms
    if norms is not None:
        lengths = jnp.linalg.norm(terms, axis=-1).astype(norms.dtype)
        norms = jax.lax.dynamic_update_index_in_dim(norms, lengths, sums.done, axis=0)
    return Sums(sums.totals.at[rows].add(terms, mode="drop"), norms, sums.done + 1)


put_rows = stage(partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0)
get_rows = stage(partial(jax.lax.dynamic_slice_in_dim, axis=0), static_argnums=2)


@partial(stage, donate_argnames="pool")
def put_columns(pool: Float[Array, "pool columns"], parts: list[Any], start: Int[Array, ""]) -> Array:
    """Write `parts` side by side into the pool from row `start`, converted to the pool's type."""
    rows = jnp.concatenate([part.astype(pool.dtype) for part in parts], axis=1)
    return jax.lax.dynamic_update_slice_in_dim(pool, rows, start, axis=0)


@partial(stage, static_argnums=(2, 3, 4))
def get_columns(pool: Float[Array, "pool all"], start: Int[Array, ""], rows: int, columns: int, dtype: str) -> Array:
    return jax.lax.dynamic_slice_in_dim(pool, start, rows)[:, :columns].astype(dtype)


@partial(stage, static_argnames="config")
@hooked
def final(
    config: Config, weights: model.TapWeights, stream: Stream, rows: Int[Array, "rows"], sites: Sites = NO_SITES
) -> Float[Array, "rows width"]:
    """Those rows of the head's input. One past the end is zeros, which cost the CPU's kernels nothing."""
    return model.final(config, weights, stream, sites).at[rows].get(mode="fill", fill_value=0)


@stage
def first_non_finite(
    first: Int[Array, "rows"],
    layer: Int[Array, ""],
    values: Float[Array, "rows size"],
    scores: tuple[Array, Array] | None,
) -> Int[Array, "rows"]:
    """For each row, the first layer with a non-finite value, or -1.

    `scores` are the router's logits and bias, since a NaN among them may not reach the stream.
    """
    sound = jnp.isfinite(values).all(axis=-1)
    if scores is not None:
        sound &= ~jnp.isnan(scores[0] + scores[1]).any(axis=-1)
    return jnp.where(sound | (first >= 0), first, layer)
