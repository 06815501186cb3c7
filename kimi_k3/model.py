"""The stack. `forward` composes the stages with all weights in memory; the runner pages between the same ones."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kimi_k3 import kda, mla
from kimi_k3.attnres import MixWeights, Stream, begin, enter_layer, mix
from kimi_k3.config import Config
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.moe import MoEWeights, combine, prepare, weighted_sum
from kimi_k3.ops import MLPWeights, mlp, rms_norm, widen
from kimi_k3.router import Policy, Routing, TopK, route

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
    mixer: kda.KDAWeights | mla.MLAWeights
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


@register_dataclass
@dataclass(frozen=True)
class Output:
    logits: Float[Array, "tokens vocabulary"]
    state: tuple[LayerState, ...]
    routings: tuple[Routing, ...]  # one for each MoE layer
    hidden: tuple[Float[Array, "tokens width"], ...]  # the running sum after each layer
    final_hidden: Float[Array, "tokens width"]


def init_state(config: Config, capacity: int, dtype: DTypeLike = jnp.float32) -> tuple[LayerState, ...]:
    """The state of an empty sequence that may grow to `capacity` tokens."""
    return tuple(init_layer_state(config, n in config.kda_layers, capacity, dtype) for n in range(config.layers))


def init_layer_state(config: Config, is_kda: bool, capacity: int, dtype: DTypeLike) -> LayerState:
    return kda.init_state(config, jnp.dtype(dtype)) if is_kda else mla.init_state(config, capacity, jnp.dtype(dtype))


def tap(config: Config, weights: TapWeights, stream: Stream) -> Float[Array, "tokens width"]:
    return rms_norm(mix(config, weights.mix, stream), weights.norm, config.eps)


@jax.named_scope("attend")
def attend(
    config: Config, weights: AttentionWeights, stream: Stream, state: LayerState
) -> tuple[Stream, LayerState, Float[Array, "tokens width"]]:
    """The first half of a layer. Returns the stream, the layer's state, and the second half's input."""
    x = tap(config, weights.before, stream)
    stream = enter_layer(config, stream)
    match weights.mixer, state:
        case kda.KDAWeights() as mixer, kda.KDAState() as past:
            update, state = kda.kda(config, mixer, x, stream.valid, past)
        case mla.MLAWeights() as mixer, mla.MLAState() as past:
            update, state = mla.mla(config, mixer, x, stream.valid, past)
        case _:
            raise TypeError("the state belongs to another kind of layer")
    stream = stream.add(update)
    return stream, state, tap(config, weights.after, stream)


@jax.named_scope("dense")
def dense(config: Config, weights: MLPWeights, stream: Stream, x: Float[Array, "tokens width"]) -> Stream:
    """The second half of a layer that has no experts."""
    return stream.add(mlp(config, weights, x))


@jax.named_scope("unembed")
def unembed(head: Matrix, hidden: Float[Array, "tokens width"]) -> Float[Array, "tokens vocabulary"]:
    return matmul(widen(hidden), head)


def mixture(
    config: Config,
    weights: MoEWeights,
    experts: MLPWeights,
    stream: Stream,
    x: Float[Array, "tokens width"],
    routing: Routing,
) -> Stream:
    """The second half of a layer whose experts are all in memory."""
    z, shared = prepare(config, weights, x)
    return combine(config, weights, stream, weighted_sum(config, experts, routing, z), shared)


def forward(
    config: Config,
    weights: Weights,
    ids: Int[Array, "tokens"],
    state: tuple[LayerState, ...] | None = None,
    *,
    policy: Policy = TopK(),  # noqa: B008 (it is immutable)
    dtype: DTypeLike = jnp.float32,
) -> Output:
    """Run tokens of one sequence through the whole model, from `state` or from the beginning.

    `dtype` is the type of the activations: float32 is `exact` numerics and bfloat16 is `approx`.

        output = jax.jit(forward, static_argnums=0)(config, weights, ids)
    """
    embeddings = jnp.take(weights.embedding, jnp.asarray(ids), axis=0).astype(dtype)
    stream = begin(config, embeddings, len(ids))
    jit = partial(jax.jit, static_argnames="config")  # layers of one kind are traced once
    states, routings, hidden = [], [], []
    for layer, past in zip(weights.layers, state or init_state(config, len(ids), dtype), strict=True):
        stream, present, x = jit(attend)(config, layer.attention, stream, past)
        if isinstance(layer.feed_forward, MoEWeights):
            routings.append(route(config, policy, layer.feed_forward.router, x, stream.layer - 1))
            stream = jit(mixture)(config, layer.feed_forward, layer.experts, stream, x, routings[-1])
        else:
            stream = jit(dense)(config, layer.feed_forward, stream, x)
        states.append(present)
        hidden.append(stream.total)
    final = jit(tap)(config, weights.final, stream)
    return Output(jax.jit(unembed)(weights.head, final), tuple(states), tuple(routings), tuple(hidden), final)
