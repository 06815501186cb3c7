"""The stack. `forward` runs the layers of `layer.py` with all weights in memory; the runner pages the same ones."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from kimi_k3 import vision
from kimi_k3.arguments import checked
from kimi_k3.attention import AttentionWeights
from kimi_k3.attnres import Stream, TapWeights, bank_sum, begin, starts_block, tap
from kimi_k3.captures import CaptureLike
from kimi_k3.config import Config
from kimi_k3.edit_lists import ByKind, Edits, by_kind
from kimi_k3.errors import K3Error
from kimi_k3.index_k import AS_RELEASED, IndexK, parse_terms
from kimi_k3.kernels import Matrix, matmul
from kimi_k3.layer import attention_half, mixture_half
from kimi_k3.mixers import State, mixer_of
from kimi_k3.moe import InMemory, MoEWeights, dense
from kimi_k3.ops import MLPWeights, widen
from kimi_k3.replay import Replay
from kimi_k3.roundings import settled
from kimi_k3.router import Chosen, Policy, Routes, Routing, TopK, choose, router_logits
from kimi_k3.segments import Segments
from kimi_k3.sites import NO_SITES, At, Lengths, Sites
from kimi_k3.stages import Inline, stage
from kimi_k3.stateful import PolicyState, Sequences, StatefulPolicy
from kimi_k3.token_ids import as_ids
from kimi_k3.vision import Pixels, TowerWeights
from kimi_k3.visits import Visits
from kimi_k3.weight_changes import WeightChanges, changed_half, changed_stack
from kimi_k3.weight_edits import WeightEdits
from kimi_k3.weight_names import ATTENTION, FEED_FORWARD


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
    state: tuple[State, ...]  # each layer's; and then, under a `StatefulPolicy`, its own in each MoE layer
    routings: tuple[Routing, ...]  # one for each MoE layer
    hidden: tuple[Float[Array, "tokens width"], ...]  # the running sum after each layer
    final_hidden: Float[Array, "tokens width"]
    captured: dict[str, Array] = field(default_factory=dict)  # by `NAME@LAYER`


@checked
def init_state(config: Config, capacity: int, dtype: Any = jnp.float32) -> tuple[State, ...]:
    """The state of an empty sequence that may grow to `capacity` tokens."""
    dtype = _floating(dtype)
    return tuple(mixer_of(config, n).init_state(config, capacity, dtype) for n in range(config.layers))


def _floating(dtype: DTypeLike) -> np.dtype[Any]:
    with contextlib.suppress(TypeError):
        if jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return jnp.dtype(dtype)
    raise K3Error(f"dtype must be a floating type, such as jnp.float32 or jnp.bfloat16, not {dtype!r:.60}.")


@stage(sites=["embedding"], overwrites=["stream"])
def embedded(stream: Stream, sites: Sites = NO_SITES) -> Stream:
    return replace(stream, total=sites("embedding", stream.total))


@stage(sites=["lens"])
def lens(config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES) -> Float[Array, "tokens width"]:
    """What the head would get if the stack ended here, given the final mix and norm."""
    return sites("lens", tap(config, weights, stream))


@stage(sites=["final"])
def final(config: Config, weights: TapWeights, stream: Stream, sites: Sites = NO_SITES) -> Float[Array, "tokens width"]:
    return sites("final", tap(config, weights, stream))


@stage()
@jax.named_scope("unembed")
def unembed(head: Matrix, hidden: Float[Array, "tokens width"]) -> Float[Array, "tokens vocabulary"]:
    return matmul(widen(hidden), head)


def forward(
    config: Config,
    weights: Weights,
    ids: Int[Array, "tokens"],
    state: tuple[State, ...] | None = None,
    *,
    policy: Policy | str | None = TopK(),  # noqa: B008 (it is immutable)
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
    ids = as_ids(ids, config.vocabulary)
    dtype = _floating(dtype)
    past = state or init_state(config, len(ids), dtype)
    policy, index_k = _as_policy(config, policy)
    at = At(0, _first_position(start, past) + jnp.arange(len(ids), dtype=jnp.int32), ids)
    given = by_kind(config, edits)
    visits = Visits(config, policy, index_k, at, dtype, capture, given.of_sites, keys=None if state else len(ids))
    weights = _changed(config, weights, given, dtype)
    segments = Segments(len(ids))
    policies = _by_layer(config, policy, segments, past[config.layers :], is_continued=bool(state))

    embeddings = embed(weights, ids, images).astype(dtype)
    stream = visits.compiled(0, embedded, begin(config, embeddings, weights.head.kernels))
    states, routings, hidden = list[State](), [], []
    for n, layer in enumerate(weights.layers):
        if starts_block(config, n):
            stream = bank_sum(config, stream)
        of_layer = index_k.config_in(config, n)
        carry, present = visits.compiled(n, attention_half, of_layer, layer.attention, stream, segments, [past[n]])
        if isinstance(layer.feed_forward, MoEWeights):
            # The policy runs outside `jit`, so that it may be any Python, and sees its layer as a number.
            router = layer.feed_forward.router
            scored = router_logits(router, carry.mlp_in)
            routing = visits.eager(
                n, choose, config, policies[n], router.bias, scored, at._replace(layer=n), carry.mlp_in
            )
            route = Chosen(Routes(routing.ids, routing.weights, scored))
            experts = InMemory(layer.experts)
            stream, _ = visits.compiled(n, mixture_half, config, layer.feed_forward, carry, route, experts)
            routings.append(routing)
        else:
            stream = visits.compiled(n, dense, config, layer.feed_forward, carry.stream, carry.mlp_in)
        if visits.wants(n, "lens"):
            visits.compiled(n, lens, config, weights.final, stream)
        states += present
        hidden.append(stream.total)
    last = visits.compiled(config.layers - 1, final, config, weights.final, stream)
    logits = visits.compiled(config.layers - 1, unembed, weights.head, last)
    states += (state for routing in routings for state in routing.states or ())
    return Output(logits, tuple(states), tuple(routings), tuple(hidden), last, visits.captured())


def _changed(config: Config, weights: Weights, edits: ByKind, dtype: np.dtype[Any]) -> Weights:
    traced = WeightEdits.of(config, edits.of_weights, jnp.promote_types(dtype, jnp.float32))
    if not (changes := WeightChanges(simulated=settled(edits.roundings, "This call"), edits=traced)):
        return weights

    def of_half(half_weights: Any, layer: int, half: int) -> Any:
        return changed_half(Inline(), half_weights, changes.in_half(config, layer, half))

    layers = [
        LayerWeights(
            of_half(layer.attention, n, ATTENTION),
            of_half(layer.feed_forward, n, FEED_FORWARD),
            layer.experts and changed_stack(config, n, layer.experts, changes),
        )
        for n, layer in enumerate(weights.layers)
    ]
    return replace(weights, layers=tuple(layers), head=of_half(weights.head, config.layers, ATTENTION))


def _by_layer(
    config: Config, policy: Policy, segments: Segments, past: Sequence[Any], is_continued: bool
) -> dict[int, Policy]:
    """`past` has the states of an earlier call's `StatefulPolicy`, if it had one."""
    if isinstance(policy, Replay):
        policy.require_suited(len(config.moe_layers), [Lengths(0 if is_continued else segments.rows, segments.rows)])
    if not isinstance(policy, StatefulPolicy):
        return dict.fromkeys(config.moe_layers, policy)
    first = policy.first_state()
    states: Sequence[PolicyState] = past or [first] * len(config.moe_layers)
    if any(jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, first) for state in states):
        raise K3Error("The state was left by another StatefulPolicy: its shapes are not those of this one's `initial`.")
    pairs = zip(config.moe_layers, states, strict=True)
    return {layer: Sequences(policy.checked_step, segments, [state]) for layer, state in pairs}


def _as_policy(config: Config, given: Policy | str | None) -> tuple[Policy, IndexK]:
    if given is None:
        return TopK(), AS_RELEASED
    if isinstance(given, str):
        policy, index_k = parse_terms(config, given, files=False)
        return policy or TopK(), index_k
    if not callable(given):
        raise K3Error(f"policy must be a function, or terms such as 'k=4', not {given!r:.60}.")
    return given, AS_RELEASED


def _first_position(start: Any, past: Sequence[State]) -> Any:
    if start is None:
        return next((known.position for known in past if known.position is not None), 0)
    if np.shape(start) or not jnp.issubdtype(getattr(start, "dtype", type(start)), jnp.integer):
        raise K3Error(f"start must be an integer, not {start!r:.60}.")
    return start


def embed(weights: Weights, ids: Int[Array, "tokens"], images: Sequence[Pixels]) -> Float[Array, "tokens width"]:
    """Each token's row of the embedding, or for an image's tokens, the vision tower's vectors."""
    # Under `jit` a wrong id cannot be refused. It gives NaN, where a negative one would count from the end.
    embeddings = jnp.take(weights.embedding, ids, axis=0)
    embeddings = jnp.where(ids[:, None] < 0, jnp.nan, embeddings)
    for image in images:
        if weights.vision is None or not isinstance(image, Pixels):
            raise K3Error("For images, take the weights from load_weights(vision=True), and them from load_prompt.")
        vectors = vision.encode(weights.vision, image)
        embeddings = widen(embeddings).at[image.start : image.start + len(vectors)].set(vectors)
    return embeddings
