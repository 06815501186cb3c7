"""The stack. `forward` composes the stages with all weights in memory; the runner pages between the same ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from kimi_k3 import kda, mla, vision
from kimi_k3.attnres import MixWeights, Stream, bank_sum, begin, enter_layer, mix, starts_block
from kimi_k3.captures import CaptureLike
from kimi_k3.config import Config
from kimi_k3.edits import Edits
from kimi_k3.errors import K3Error
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.moe import MoEWeights, combine, end_layer, prepare, weighted_sum
from kimi_k3.ops import MLPWeights, mlp, rms_norm, widen
from kimi_k3.router import Policy, Routing, TopK, choose, router_logits
from kimi_k3.sites import NO_SITES, At, Sites
from kimi_k3.terms import parse_policy
from kimi_k3.vision import Pixels, TowerWeights
from kimi_k3.visits import Visits

Mixer = kda.KDAWeights | mla.MLAWeights
Projected = kda.Projected | mla.Projected
LayerState = kda.KDAState | mla.MLAState


@register_dataclass
@dataclass(frozen=True)
class TapWeights:
    """How a sublayer reads the stream: an AttnRes mix, then a norm."""

    mix: MixWeights | None
    norm: Float[Array, "width"]


@register_dataclass
@dataclass(frozen=True)
class AttentionWeights:
    before: TapWeights
    mixer: Mixer
    after: TapWeights


@register_dataclass
@dataclass(frozen=True)
class LayerWeights:
    attention: AttentionWeights
    feed_forward: MoEWeights | MLPWeights
    experts: MLPWeights | None  # stacked along a leading axis


@register_dataclass
@dataclass(frozen=True)
class Weights:
    embedding: Float[Array, "vocabulary width"]
    layers: tuple[LayerWeights, ...]
    final: TapWeights
    head: Matrix
    vision: TowerWeights | None = None


@register_dataclass
@dataclass(frozen=True)
class Output:
    logits: Float[Array, "tokens vocabulary"]
    state: tuple[LayerState, ...]
    routings: tuple[Routing, ...]  # one for each MoE layer
    hidden: tuple[Float[Array, "tokens width"], ...]  # the running sum after each layer
    final_hidden: Float[Array, "tokens width"]
    captured: dict[str, Array] = field(default_factory=dict)  # by `NAME@LAYER`


def init_state(config: Config, capacity: int, dtype: DTypeLike = jnp.float32) -> tuple[LayerState, ...]:
    """The state of an empty sequence that may grow to `capacity` tokens."""
    return tuple(init_layer_state(config, n in config.kda_layers, capacity, dtype) for n in range(config.layers))


def init_layer_state(config: Config, is_kda: bool, capacity: int, dtype: DTypeLike) -> LayerState:
    return kda.init_state(config, jnp.dtype(dtype)) if is_kda else mla.init_state(config, capacity, jnp.dtype(dtype))


def tap(
    config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES, site: str = ""
) -> Float[Array, "tokens width"]:
    return rms_norm(mix(config, weights.mix, stream, sites, site), weights.norm, config.eps, stream.kernels)


def embedded(stream: Stream, sites: Sites = NO_SITES) -> Stream:
    return replace(stream, total=sites("embedding", stream.total))


@jax.named_scope("before_attention")
def before_attention(
    config: Config, weights: AttentionWeights, stream: Stream, sites: Sites = NO_SITES
) -> tuple[Stream, Projected]:
    x, mixer = sites("attn_in", tap(config, weights.before, stream, sites, "attn_mix")), weights.mixer
    projected = kda.project(mixer, x) if isinstance(mixer, kda.KDAWeights) else mla.project(config, mixer, x)
    return enter_layer(config, stream), projected


@jax.named_scope("attend")
def attend(
    config: Config,
    weights: Mixer,
    projected: Projected,
    valid: Bool[Array, "tokens"],
    state: LayerState,
    sites: Sites = NO_SITES,
) -> tuple[Float[Array, "tokens channels"], LayerState]:
    """The one stage in which tokens meet, so it takes one sequence. The others can take any rows."""
    match weights, projected, state:
        case kda.KDAWeights(), kda.Projected(), kda.KDAState():
            return kda.attend(config, weights, projected, valid, state, sites)
        case mla.MLAWeights(), mla.Projected(), mla.MLAState():
            return mla.attend(config, weights, projected, valid, state, sites)
    raise TypeError("the state belongs to another kind of layer")


def add_attention(
    weights: Mixer, stream: Stream, heads: Float[Array, "tokens channels"], sites: Sites = NO_SITES
) -> Stream:
    return stream.add(sites("attn_out", matmul(heads.astype(stream.total.dtype), weights.output)))


def mlp_input(
    config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES
) -> Float[Array, "tokens width"]:
    return sites("mlp_in", tap(config, weights, stream, sites, "mlp_mix"))


@jax.named_scope("after_attention")
def after_attention(
    config: Config,
    weights: AttentionWeights,
    stream: Stream,
    heads: Float[Array, "tokens channels"],
    sites: Sites = NO_SITES,
) -> tuple[Stream, Float[Array, "tokens width"]]:
    """Returns the stream, and the input of the layer's second half."""
    stream = add_attention(weights.mixer, stream, heads, sites)
    return stream, mlp_input(config, weights.after, stream, sites)


@jax.named_scope("dense")
def dense(
    config: Config, weights: MLPWeights, stream: Stream, x: Float[Array, "tokens width"], sites: Sites = NO_SITES
) -> Stream:
    """The second half of a layer that has no experts."""
    return end_layer(stream, mlp(config, weights, x), sites)


def lens(config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES) -> Float[Array, "tokens width"]:
    """What the head would get if the stack ended here, given the final mix and norm."""
    return sites("lens", tap(config, weights, stream))


def final(config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES) -> Float[Array, "tokens width"]:
    return sites("final", tap(config, weights, stream))


@jax.named_scope("unembed")
def unembed(head: Matrix, hidden: Float[Array, "tokens width"]) -> Float[Array, "tokens vocabulary"]:
    return matmul(widen(hidden), head)


def attention(
    config: Config, weights: AttentionWeights, stream: Stream, state: LayerState, sites: Sites = NO_SITES
) -> tuple[Stream, Float[Array, "tokens width"], LayerState]:
    """The first half of a layer, for one sequence."""
    stream, projected = before_attention(config, weights, stream, sites)
    heads, state = attend(config, weights.mixer, projected, jnp.ones(len(stream.total), bool), state, sites)
    return *after_attention(config, weights, stream, heads, sites), state


def mixture(
    config: Config,
    weights: MoEWeights,
    experts: MLPWeights,
    stream: Stream,
    x: Float[Array, "tokens width"],
    routing: Routing,
    sites: Sites = NO_SITES,
) -> Stream:
    """The second half of a layer whose experts are all in memory."""
    z, shared = prepare(config, weights, x, sites)
    return combine(config, weights, stream, weighted_sum(config, experts, routing, z, sites), shared, sites)


def forward(
    config: Config,
    weights: Weights,
    ids: Int[Array, "tokens"],
    state: tuple[LayerState, ...] | None = None,
    *,
    policy: Policy | str = TopK(),  # noqa: B008 (it is immutable)
    dtype: DTypeLike = jnp.float32,
    images: Sequence[Pixels] = (),
    capture: CaptureLike = (),
    edits: Edits = (),
    start: Int[Array, ""] | int | None = None,
) -> Output:
    """Run tokens of one sequence through the whole model, from `state` or from the beginning.

    `dtype` is the type of the activations: float32 is `exact` numerics and bfloat16 is `approx`.
    `start` is the first token's position, for policies and edits. A model with an MLA layer has it in its state.

        output = jax.jit(forward, static_argnums=0)(config, weights, ids)
    """
    ids, past = jnp.asarray(ids), state or init_state(config, len(ids), dtype)
    policy = parse_policy(policy, files=False) if isinstance(policy, str) else policy
    if start is None:
        start = next((own.length for own in past if isinstance(own, mla.MLAState)), 0)
    at = At(0, start + jnp.arange(len(ids), dtype=jnp.int32), ids)
    visit = Visits(config, policy, at, dtype, capture, edits, keys=None if state else len(ids))

    stream = visit(0, embedded, begin(config, embed(weights, ids, images).astype(dtype), weights.head.kernels))
    states, routings, hidden = [], [], []
    for n, layer in enumerate(weights.layers):
        if starts_block(config, n):
            stream = bank_sum(config, stream)
        stream, x, present = visit(n, attention, config, layer.attention, stream, past[n])
        if isinstance(layer.feed_forward, MoEWeights):
            router, here = layer.feed_forward.router, at._replace(layer=n)
            logits = router_logits(router, x)
            routings.append(visit(n, choose, config, policy, router.bias, logits, here, compiled=False))
            stream = visit(n, mixture, config, layer.feed_forward, layer.experts, stream, x, routings[-1])
        else:
            stream = visit(n, dense, config, layer.feed_forward, stream, x)
        if visit.wants(n, "lens"):
            visit(n, lens, config, weights.final, stream)
        states.append(present)
        hidden.append(stream.total)
    last = visit(config.layers - 1, final, config, weights.final, stream)
    logits = jax.jit(unembed)(weights.head, last)
    return Output(logits, tuple(states), tuple(routings), tuple(hidden), last, visit.captured())


def embed(weights: Weights, ids: Int[Array, "tokens"], images: Sequence[Pixels]) -> Float[Array, "tokens width"]:
    """Each token's row of the embedding, or for an image's tokens, the vision tower's vectors."""
    embeddings = jnp.take(weights.embedding, ids, axis=0)
    for image in images:
        if weights.vision is None or not isinstance(image, Pixels):
            raise K3Error("For images, take the weights from load_weights(vision=True), and them from load_prompt.")
        vectors = vision.encode(weights.vision, image)
        embeddings = widen(embeddings).at[image.start : image.start + len(vectors)].set(vectors)
    return embeddings
