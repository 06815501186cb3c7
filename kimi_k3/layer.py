"""A layer: the order of its stages. `forward`, the runner and the reverse pass all run these functions.

They differ only in the `call` that they give. An edit runs inside the stage that has its site, and the comments name
each stage's sites. `@part` lists the stages whose sites a function has, and the arguments whose memory its results may
take; see `stages.py`. The router is not listed, since the caller brings it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from kimi_k3.attention import AttentionWeights, after_attention, attend, before_attention
from kimi_k3.attnres import Stream
from kimi_k3.config import Config
from kimi_k3.mixers.interface import States
from kimi_k3.moe import ExpertOutputs, MoEWeights, add_experts, combine, prepare, show_hidden
from kimi_k3.router import RouterWeights, Routes
from kimi_k3.segments import Segments
from kimi_k3.stages import Call, part

Router = Callable[[Call, Config, RouterWeights, Array], Routes]  # scores the experts, and lets a policy choose
Experts = Callable[[Call, Config, Routes, Array], ExpertOutputs]  # applies the chosen ones, wherever they are


class Carry(NamedTuple):
    """What rows hold between the stages that need their weights at different times."""

    stream: Stream
    mlp_in: Any = None  # [rows, width]: the input of the layer's second half
    shared_out: Any = None  # likewise, while the routed experts work for other rows
    previous_mlp_in: Any = None  # the layer before's, only for a trace's guess of the next experts


@part(before_attention, attend, after_attention, overwrites=["stream", "states"])
def attention_half(
    call: Call, config: Config, weights: AttentionWeights, stream: Stream, segments: Segments, states: States
) -> tuple[Carry, States]:
    """Tokens meet the earlier ones of their sequence. `segments` has each sequence's rows, and `states` its state."""
    stream, projected = call(before_attention, config, weights, stream)  # attn_mix, attn_in
    heads, states = call(attend, config, weights.mixer, projected, segments, states)  # the mixer's sites, attn_heads
    stream, mlp_in = call(after_attention, config, weights, stream, heads)  # attn_out, mlp_mix, mlp_in
    return Carry(stream, mlp_in), states


@part(prepare, show_hidden, add_experts, combine)
def mixture_half(
    call: Call, config: Config, weights: MoEWeights, carry: Carry, route: Router, experts: Experts
) -> tuple[Stream, Routes]:
    """Each token goes through the experts that it chooses. A layer that has none runs `moe.dense` in its place."""
    routes, latent_in, shared_out = call(before_experts, config, weights, carry.mlp_in, route)
    outputs = experts(call, config, routes, latent_in)  # expert_hidden
    return call(after_experts, config, weights, carry.stream, routes, outputs, shared_out), routes


@part(prepare)
def before_experts(
    call: Call, config: Config, weights: MoEWeights, mlp_in: Float[Array, "rows width"], route: Router
) -> tuple[Routes, Float[Array, "rows latent"], Float[Array, "rows width"]]:
    routes = route(call, config, weights.router, mlp_in)  # router_affinity, expert_ids, expert_weights
    latent_in, shared_out = call(prepare, config, weights, mlp_in)  # latent_in, shared_out
    return routes, latent_in, shared_out


@part(add_experts, combine, overwrites=["stream"])
def after_experts(
    call: Call,
    config: Config,
    weights: MoEWeights,
    stream: Stream,
    routes: Routes,
    outputs: ExpertOutputs,
    shared_out: Float[Array, "rows width"],
) -> Stream:
    latent_out = call(add_experts, routes, outputs)  # expert_out
    return call(combine, config, weights, stream, latent_out, shared_out)  # latent_out, mlp_out, block_sum
