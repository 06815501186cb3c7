"""Running a layer's stages in few calls, where they are on the GPU's kernels and none has a capture or an edit."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from jaxtyping import Array

from kimi_k3.config import Config
from kimi_k3.kernels.names import is_cuda
from kimi_k3.mla import MLAState
from kimi_k3.model import AttentionWeights, LayerState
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


def attention(config: Config, layer: int, weights: AttentionWeights, group: Group, states: StateStore) -> None:
    """In one call, or in one for each of its `_batches` and two around them."""
    batches, rows = _batches(group, layer, states), group.members[0].rows
    members, before = next(batches)
    if len(members) == len(group.live):
        arguments = group.stream, _places(members), rows, before
        group.stream, group.mlp_in, after = fused_stages.attention(config, weights, *arguments)
        _put(members, layer, states, after)
        return
    group.stream, projected, heads = stages.before_attention(config, weights, group.stream)
    for own, given in chain([(members, before)], batches):
        heads, after = fused_stages.attend_several(config, weights.mixer, projected, _places(own), rows, heads, given)
        _put(own, layer, states, after)
    group.stream, group.mlp_in = stages.after_attention(config, weights, group.stream, heads)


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


def _batches(group: Group, layer: int, states: StateStore) -> Iterator[tuple[list[Member], list[LayerState]]]:
    """Members that can attend in one call, with their states: different sequences, whose states have one shape."""
    for members in _independent(group.live):
        by_shape: dict[Any, list[tuple[Member, LayerState]]] = {}
        for member in members:
            state = states.take(member.chunk, layer)
            by_shape.setdefault(state.cache.shape if isinstance(state, MLAState) else (), []).append((member, state))
        for left in by_shape.values():
            while count := next((size for size in SEVERAL if size <= len(left)), 0):
                yield [member for member, _ in left[:count]], [state for _, state in left[:count]]
                del left[:count]


def _places(members: list[Member]) -> Array:
    return integers(tuple((member.start, len(member.chunk.ids)) for member in members))


def _put(members: list[Member], layer: int, states: StateStore, after: list[LayerState]) -> None:
    for member, state in zip(members, after, strict=True):
        states.put(member.chunk, layer, state)


def _independent(members: list[Member]) -> Iterator[list[Member]]:
    """Runs in which no sequence comes twice, since a draft's token needs the state that the one before leaves."""
    run: dict[Any, Member] = {}
    for member in members:
        if member.chunk.sequence in run:
            yield list(run.values())
            run = {}
        run[member.chunk.sequence] = member
    yield list(run.values())
