"""Running a layer's stages in few calls, where they are on the GPU's kernels and none has a capture or an edit."""

from collections.abc import Iterator
from typing import Any

import jax
from jaxtyping import Array, Float

from kimi_k3.config import Config
from kimi_k3.kernels.names import is_cuda
from kimi_k3.model import AttentionWeights, Mixer, Projected
from kimi_k3.offload.disk.buffers import integers
from kimi_k3.offload.paging.forms import LeasedBlock
from kimi_k3.offload.paging.source import LayerSource
from kimi_k3.offload.runner import fused_stages, stages
from kimi_k3.offload.runner.captures import HELD
from kimi_k3.offload.runner.finite_check import FiniteCheck
from kimi_k3.offload.runner.groups import Group, Member
from kimi_k3.offload.runner.hooks import hooks_for
from kimi_k3.offload.runner.routing import common_policy
from kimi_k3.offload.runner.states import StateStore

SEVERAL = (8, 4, 2, 1)  # sequences that attend in one call; few sizes, so that few programs compile


def allows(layer: int, group: Group, *names: str) -> bool:
    """Whether a group may run the stages of those names in one call."""
    if not is_cuda(group.kernels) or group.kept is not None:
        return False
    return not group.has_hooks or all(hooks_for(name, layer, group, None, HELD) is None for name in names)


def attend_alone(config: Config, layer: int, weights: AttentionWeights, group: Group, states: StateStore) -> None:
    [member] = group.members
    arguments = weights, group.stream, member.place, states.take(member.chunk, layer)
    group.stream, group.mlp_in, state = fused_stages.attention(config, *arguments)
    states.put(member.chunk, layer, state)


def attend_several(
    config: Config, layer: int, mixer: Mixer, group: Group, projected: Projected, heads: Array, states: StateStore
) -> Float[Array, "rows channels"]:
    """As `attend_each`, for decoding."""
    for members in _independent(group.live):
        by_shape: dict[Any, list[tuple[Member, Any]]] = {}
        for member in members:
            state = states.take(member.chunk, layer)
            by_shape.setdefault(jax.tree.leaves(state)[0].shape, []).append((member, state))
        for left in by_shape.values():
            while left:
                count = next(size for size in SEVERAL if size <= len(left))
                (own, before), left = zip(*left[:count], strict=True), left[count:]
                if count == 1:
                    heads, *after = stages.attend(config, mixer, projected, own[0].place, 1, heads, *before)
                else:
                    places = integers(tuple((member.start, 1) for member in own))
                    heads, after = fused_stages.attend_several(config, mixer, projected, places, heads, list(before))
                for member, state in zip(own, after, strict=True):
                    states.put(member.chunk, layer, state)
    return heads


def begin_mixture(
    weights: LayerSource, layer: int, block: LeasedBlock, groups: list[Group], check: FiniteCheck
) -> tuple[list[Group], list[Group]]:
    """Do what one call can of each group's mixture. Returns those that still need their experts, and their routes.

    If the GPU has all the layer's experts, that is the whole of it, and the host never learns the routes.
    """
    config, stack, paged, unrouted = weights.config, weights.stack_of(layer), list[Group](), list[Group]()
    for group in groups:
        policy = group.is_decoding and allows(layer, group, "prepare") and common_policy(config, layer, group)
        if not policy:
            paged.append(group)
            unrouted.append(group)
            continue
        group.forget_routes()
        mixture, rows = group.mixture(block), (group.mlp_in, group.live_rows)
        if stack and allows(layer, group, "combine") and not (group.cpu or group.spec.simulated):
            arguments = mixture, stack, group.stream, *rows, check.so_far(layer, group)
            group.stream, check.found[group], used = fused_stages.resident_mixture(config, policy, *arguments)
            weights.uncounted_hits.append(used)
        else:
            results = fused_stages.route_and_prepare(config, policy, mixture, *rows)
            group.router_logits, group.choice, group.latent_in, group.shared_out = results
            paged.append(group)
    return paged, unrouted


def combine(
    config: Config, layer: int, block: LeasedBlock, group: Group, sums: list[Array], shared: Array, check: FiniteCheck
) -> None:
    arguments = group.stream, sums, shared, group.router_logits, check.so_far(layer, group)
    group.stream, check.found[group] = fused_stages.combine(config, group.weights(block), *arguments)


def _independent(members: list[Member]) -> Iterator[list[Member]]:
    """Runs in which no sequence comes twice, since a draft's token needs the state that the one before leaves."""
    run: dict[Any, Member] = {}
    for member in members:
        if member.chunk.sequence in run:
            yield list(run.values())
            run = {}
        run[member.chunk.sequence] = member
    yield list(run.values())
